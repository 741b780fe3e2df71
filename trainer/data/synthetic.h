#pragma once

#include <memory>

#include "trainer/data/open.h"

namespace gradwire {

// Data for any model, made on demand: each class has a random pattern, and a row is its label's
// pattern plus stronger noise. 10,240 training rows and 1,024 test rows, whatever the job's seed.
std::shared_ptr<DataSource> NewSyntheticData(int64_t classes, Split split);

}  // namespace gradwire
