#pragma once

#include "trainer/data/array_source.h"
#include "trainer/data/folders.h"

namespace gradwire {

// Data for any model, made on demand: each class has a random pattern, and a row is its class's
// pattern plus stronger noise. 10,240 training rows and 1,024 test rows, whatever the job's seed.
Source NewSyntheticData(SampleSpec spec, Split split);

}  // namespace gradwire
