#include "trainer/client/whole_state.h"

#include <map>
#include <numeric>

#include "common/base/fingerprint.h"
#include "common/plan/codec.h"
#include "common/plan/page.h"
#include "common/rows/buckets.h"

namespace gradwire {
namespace {

template <typename T>
void Extend(RawVector<T>& all, absl::Span<const T> more) {
  all.insert(all.end(), more.begin(), more.end());
}

absl::StatusOr<uint64_t> ReadBlock(ParameterStore& store, const v1::Block& block, uint32_t plane,
                                   absl::Span<float> values) {
  v1::StatePage page = PageOf(block, plane);
  GW_ASSIGN_OR_RETURN(const Payload payload, store.ReadState(page));
  if (payload.size() != (page.tensor().zeros() ? 0 : AsBytes(values).size())) {
    return Invalid("pserver ", block.pserver(), " sent ", payload.size(), " bytes as a block");
  }
  if (page.tensor().zeros()) std::fill(values.begin(), values.end(), 0);
  PayloadReader(payload).CopyTo(values.data(), payload.size());
  return page.tensor().updates();
}

// `edited` began as the block's compressed weights. What is still as it came gets its exact value.
absl::StatusOr<std::vector<float>> Unrounded(ParameterStore& store, const v1::Block& block,
                                             const BlockCodec& codec,
                                             absl::Span<const float> edited) {
  std::vector<float> exact(edited.size()), rounded(edited.size());
  GW_RETURN_IF_ERROR(ReadBlock(store, block, 0, absl::MakeSpan(exact)).status());
  Payload sent;
  sent.Append(codec.Encode(exact.data()));
  PayloadReader reader(sent);
  codec.Decode(reader, rounded.data());
  for (size_t i = 0; i < exact.size(); ++i) {
    if (edited[i] != rounded[i]) exact[i] = edited[i];
  }
  return exact;
}

}  // namespace

absl::StatusOr<uint64_t> ReadPlane(ParameterStore& store, const v1::Plan& plan,
                                   const Plane& plane) {
  uint64_t updates = 0;
  for (const v1::Block* block : BlocksOf(plan.trainer().blocks(), plane.tensor)) {
    GW_ASSIGN_OR_RETURN(updates, ReadBlock(store, *block, plane.plane,
                                           plane.values.subspan(block->offset(), block->size())));
  }
  return updates;
}

absl::Status WritePlane(ParameterStore& store, const v1::Plan& plan, const Plane& plane,
                        std::optional<uint64_t> updates) {
  for (const v1::Block* block : BlocksOf(plan.trainer().blocks(), plane.tensor)) {
    v1::StatePage page = PageOf(*block, plane.plane);
    if (updates) page.mutable_tensor()->set_updates(*updates);
    Payload payload;
    if (plane.values.empty()) {
      page.mutable_tensor()->set_zeros(true);
    } else if (const BlockCodec codec(plan.pservers(0), *block);
               plane.plane == 0 && !codec.is_exact()) {
      GW_ASSIGN_OR_RETURN(
          const std::vector<float> values,
          Unrounded(store, *block, codec, plane.values.subspan(block->offset(), block->size())));
      payload.AppendCopy(AsBytes(absl::MakeSpan(values)));
    } else {
      payload.AppendCopy(AsBytes(plane.values.subspan(block->offset(), block->size())));
    }
    GW_RETURN_IF_ERROR(store.WriteState(page, std::move(payload)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint32_t>> ReadExactWeights(ParameterStore& store,
                                                       const StoreContents& contents) {
  const v1::Plan& plan = contents.plan;
  // By tensor.
  std::map<uint32_t, size_t> sizes;
  for (const v1::Block& block : plan.trainer().blocks()) {
    if (!BlockCodec(plan.pservers(0), block).is_exact()) sizes[block.tensor()] += block.size();
  }
  std::vector<uint32_t> tensors;
  for (const auto& [tensor, size] : sizes) {
    GW_RETURN_IF_ERROR(
        ReadPlane(store, plan, {tensor, 0, {contents.tensors[tensor], size}}).status());
    tensors.push_back(tensor);
  }
  return tensors;
}

absl::StatusOr<RowPage> ReadTable(ParameterStore& store, const v1::Plan& plan, v1::RowPage header) {
  const v1::TableSpec& spec = plan.trainer().tables(header.table());
  RowPage whole{header};
  header.set_count(RowPage::Capacity(header, spec));
  while (header.bucket() < kBuckets) {
    v1::StatePage asked;
    *asked.mutable_rows() = header;
    GW_ASSIGN_OR_RETURN(const Payload payload, store.ReadState(asked));
    v1::RowPage got = header;
    got.set_count(asked.rows().count());
    got.set_last(std::max(header.first(), asked.rows().last()));
    GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Parse(got, payload, spec));
    Extend<uint64_t>(whole.ids, page.ids);
    Extend<uint64_t>(whole.ages, page.ages);
    Extend<float>(whole.records, page.records);
    whole.header.set_updates(asked.rows().updates());
    header.set_first(got.last() + 1);
    if (header.first() == 0) header.set_bucket(header.bucket() + 1);
  }
  return whole;
}

absl::Status WriteTable(ParameterStore& store, const v1::Plan& plan, const RowPage& whole) {
  const v1::TableSpec& spec = plan.trainer().tables(whole.header.table());
  const size_t size = RowPage::RecordSize(whole.header, spec);
  std::vector<size_t> order(whole.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return InSavedOrder(whole.ids[a], whole.ids[b]); });
  auto next = order.begin();
  for (RowPage page{whole.header}; page.header.bucket() < kBuckets;) {
    v1::RowPage& header = page.header;
    const auto goes_on = [&] {
      return next != order.end() && BucketOf(whole.ids[*next]) == header.bucket();
    };
    for (size_t room = RowPage::Capacity(header, spec); room > 0 && goes_on(); --room, ++next) {
      page.ids.push_back(whole.ids[*next]);
      if (header.training()) page.ages.push_back(whole.ages[*next]);
      Extend<float>(page.records, {whole.records.data() + *next * size, size});
    }
    header.set_count(page.ids.size());
    header.set_last(goes_on() ? page.ids.back() : UINT64_MAX);
    v1::StatePage given;
    *given.mutable_rows() = header;
    GW_RETURN_IF_ERROR(store.WriteState(given, page.TakePayload()));
    header.set_first(header.last() + 1);
    if (header.first() == 0) header.set_bucket(header.bucket() + 1);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
