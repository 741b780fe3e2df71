// The headers that every test starts from, compiled once as gradwire_prefix.h is.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "gradwire_prefix.h"
