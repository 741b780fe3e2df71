// Gradwire's C++ API for collectives: the names in the three headers below. docs/collectives.md has
// an example.

#pragma once

#include "collective/array.h"
#include "collective/communicator.h"
#include "collective/group.h"
