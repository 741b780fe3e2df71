// Gradwire's C++ API for collectives: the names in the three headers below. docs/collectives.md has
// an example.

#pragma once

#include "common/collective/array.h"
#include "common/collective/communicator.h"
#include "common/collective/group.h"
