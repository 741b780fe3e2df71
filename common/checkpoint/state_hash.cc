#include "common/checkpoint/state_hash.h"

#include <vector>

#include "common/base/fingerprint.h"
#include "common/base/random.h"
#include "common/rows/row_page.h"

namespace gradwire {
namespace {

uint64_t HashOfBlock(const v1::TensorPage& page, const Payload& payload) {
  const uint64_t key = RandomAt(page.tensor(), page.plane());
  uint64_t hash = page.offset() == 0 ? RandomAt(~key, page.updates()) : 0;
  PayloadReader reader(payload);
  RawVector<uint32_t> elements;
  FillFrom(reader, payload.size() / sizeof(float), elements);
  uint64_t element = page.offset();
  // A zero adds nothing, so a state that has not been used yet equals one that is all zeros.
  for (const uint64_t bits : elements) {
    hash += bits == 0 ? 0 : RandomAt(key + (bits << 32), element);
    ++element;
  }
  return hash;
}

uint64_t HashOfRows(const v1::RowPage& page, const Payload& payload) {
  const uint64_t key =
      RandomAt(RandomAt(~uint64_t{page.table()}, page.candidates()), page.updates());
  PayloadReader reader(payload);
  RawVector<uint64_t> ids, ages;
  FillFrom(reader, page.count(), ids);
  FillFrom(reader, page.count(), ages);
  std::vector<char> spare(page.count() == 0 ? 0 : reader.remaining() / page.count());
  uint64_t hash = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const char* record = static_cast<const char*>(reader.View(spare.size(), 1, spare.data()));
    hash += Fingerprint({record, spare.size()}, RandomAt(RandomAt(key, ids[i]), ages[i]));
  }
  return hash;
}

}  // namespace

// Every partition has a page for each table's count of updates, so that is hashed with the rows.
uint64_t HashOfPage(const Page& page) {
  if (page.header.has_tensor()) return HashOfBlock(page.header.tensor(), page.payload);
  return page.header.has_rows() ? HashOfRows(page.header.rows(), page.payload) : 0;
}

}  // namespace gradwire
