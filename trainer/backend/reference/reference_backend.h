#pragma once

#include <memory>

#include "trainer/backend/backend.h"

namespace gradwire {

// Plain loops that sum in double precision: the definition that other back ends are held to.
std::unique_ptr<Backend> NewReferenceBackend();

}  // namespace gradwire
