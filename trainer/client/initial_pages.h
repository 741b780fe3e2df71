#pragma once

#include "trainer/client/parameter_store.h"

namespace gradwire {

// A partition's share of the initial values, as pages that borrow the contents' memory. A local run
// needs none for the tensors, which are its weights.
PageSource InitialPages(const StoreContents& contents, bool with_tensors,
                        const v1::PserverProgram& partition);

}  // namespace gradwire
