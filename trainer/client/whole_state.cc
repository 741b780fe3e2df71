#include "trainer/client/whole_state.h"

#include "common/base/fingerprint.h"
#include "common/plan/codec.h"
#include "common/rows/buckets.h"

namespace gradwire {

absl::StatusOr<Response> WholeState::Ask(Request request) const {
  GW_ASSIGN_OR_RETURN(std::vector<Response> responses, store_.Send({std::move(request)}));
  return std::move(responses[0]);
}

absl::StatusOr<std::vector<Response>> WholeState::AskAll(const wire::Request& request) const {
  std::vector<Request> requests(plan_.pservers_size(), {0, request});
  for (size_t i = 0; i < requests.size(); ++i) requests[i].partition = i;
  return store_.Send(std::move(requests));
}

absl::StatusOr<uint64_t> WholeState::ReadBlock(const v1::Block& block, uint32_t plane,
                                               float* values) const {
  Request request{block.pserver()};
  *request.body.mutable_read_state() = PageOf(block, plane);
  GW_ASSIGN_OR_RETURN(const Response response, Ask(std::move(request)));
  const v1::TensorPage& page = response.body.page().tensor();
  const size_t bytes = response.payload.size();
  if (bytes != (page.zeros() ? 0 : block.size() * sizeof(float)))
    return Invalid("pserver ", block.pserver(), " sent ", bytes, " bytes as a block");
  if (page.zeros()) std::fill_n(values, block.size(), 0);
  PayloadReader(response.payload).CopyTo(values, bytes);
  return page.updates();
}

absl::StatusOr<uint64_t> WholeState::ReadPlane(const Plane& plane) const {
  uint64_t updates = 0;
  for (const v1::Block* block : BlocksOf(plan_.trainer().blocks(), plane.tensor)) {
    GW_ASSIGN_OR_RETURN(updates, ReadBlock(*block, plane.plane, &plane.values[block->offset()]));
  }
  return updates;
}

absl::StatusOr<bool> WholeState::ReadGradient(uint32_t tensor, absl::Span<float> values) const {
  for (const v1::Block* block : BlocksOf(plan_.trainer().blocks(), tensor)) {
    Request request{block->pserver()};
    request.body.set_read_gradient(block->id());
    GW_ASSIGN_OR_RETURN(const Response response, Ask(std::move(request)));
    if (response.payload.size() != block->size() * sizeof(float)) return false;
    PayloadReader(response.payload).CopyTo(&values[block->offset()], response.payload.size());
  }
  return true;
}

// `edited` began as the block's compressed weights. What is still as it came gets its exact value.
absl::StatusOr<std::vector<float>> WholeState::Unrounded(const v1::Block& block,
                                                         absl::Span<const float> edited) const {
  std::vector<float> exact(edited.size()), rounded(edited.size());
  GW_RETURN_IF_ERROR(ReadBlock(block, 0, exact.data()).status());
  const BlockCodec codec = BlockCodec::ForWeights(plan_.pservers(0), block);
  codec.Decode(codec.Encode(exact.data()), rounded.data());
  for (size_t i = 0; i < exact.size(); ++i) {
    if (edited[i] != rounded[i]) exact[i] = edited[i];
  }
  return exact;
}

absl::Status WholeState::WritePlane(const Plane& plane, std::optional<uint64_t> updates) const {
  for (const v1::Block* block : BlocksOf(plan_.trainer().blocks(), plane.tensor)) {
    Request request{block->pserver()};
    v1::StatePage& page = *request.body.mutable_write_state() = PageOf(*block, plane.plane);
    if (updates) page.mutable_tensor()->set_updates(*updates);
    if (plane.values.empty()) {
      page.mutable_tensor()->set_zeros(true);
    } else if (const auto values = plane.values.subspan(block->offset(), block->size());
               plane.plane > 0 || BlockCodec::ForWeights(plan_.pservers(0), *block).is_exact()) {
      request.payload.AppendCopy(AsBytes(values));
    } else {
      GW_ASSIGN_OR_RETURN(const std::vector<float> exact, Unrounded(*block, values));
      request.payload.AppendCopy(AsBytes(absl::MakeSpan(exact)));
    }
    GW_RETURN_IF_ERROR(Ask(std::move(request)).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::vector<v1::TableCount>>> WholeState::CountRows() const {
  wire::Request request;
  request.mutable_count_rows();
  GW_ASSIGN_OR_RETURN(const std::vector<Response> responses, AskAll(request));
  std::vector<std::vector<v1::TableCount>> counts;
  for (const auto& [body, payload] : responses) {
    if (body.counts_size() != plan_.trainer().tables_size())
      return Invalid("pserver ", counts.size(), " counted ", body.counts_size(), " tables");
    counts.emplace_back(body.counts().begin(), body.counts().end());
  }
  return counts;
}

absl::StatusOr<RowPage> WholeState::ReadTable(v1::RowPage next, uint64_t most) const {
  const v1::TableSpec& spec = plan_.trainer().tables(next.table());
  RowPage all{next};
  while (next.bucket() < kBuckets && all.ids.size() < most) {
    const uint32_t wanted =
        std::min<uint64_t>(most - all.ids.size(), RowPage::Capacity(next, spec));
    const uint32_t partition = PartitionOfBucket(plan_, next.table(), next.bucket());
    Request request{partition};
    next.set_count(wanted);
    *request.body.mutable_read_state()->mutable_rows() = next;
    GW_ASSIGN_OR_RETURN(const Response response, Ask(std::move(request)));
    next.set_count(std::min(wanted, response.body.page().rows().count()));
    GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Decode(next, response.payload, spec));
    all.Append(page);
    all.header.set_updates(response.body.page().rows().updates());
    if (page.ids.size() < wanted) {
      // Another partition's buckets begin where this range ends.
      next.set_bucket(RangeFrom(plan_.pservers(partition), next.table(), next.bucket()).end);
      next.set_first(0);
    } else if (std::pair(BucketOf(page.ids.back()), page.ids.back()) <
               std::pair(next.bucket(), next.first())) {
      return Invalid("pserver ", partition, " sent rows out of order");
    } else {
      next.set_first(page.ids.back() + 1);
      next.set_bucket(BucketOf(page.ids.back()) + (next.first() == 0));
    }
  }
  return all;
}

absl::StatusOr<OwnedRows> WholeState::ScanRows(const RowScan& scan) const {
  v1::RowPage first;
  first.set_table(scan.table);
  first.set_bucket(scan.bucket);
  first.set_first(scan.first);
  first.set_weights(!scan.ids_only);
  GW_ASSIGN_OR_RETURN(RowPage page, ReadTable(first, scan.count));
  return OwnedRows{scan.table, std::move(page.ids), std::move(page.records)};
}

absl::Status WholeState::WriteTable(const TableContents& table) const {
  const RowPage all = SortRows(table, plan_.trainer().tables(table.header.table()));
  for (int i = 0; i < plan_.pservers_size(); ++i) {
    for (Page& page :
         CutIntoPages({all.header, all.ids, all.records, all.ages}, plan_.pservers(i))) {
      Request request{uint32_t(i), {}, page.payload.Copy()};
      *request.body.mutable_write_state() = std::move(page.header);
      GW_RETURN_IF_ERROR(Ask(std::move(request)).status());
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire
