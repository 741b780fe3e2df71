#include "trainer/backend/cuda/updater.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace gradwire::cuda {
namespace {

// One block of threads updates so many elements.
constexpr size_t kPieceSize = 32 << 10;

void SetKind(const Sgd& sgd, Piece& piece) {
  piece.kind = Piece::kSgd;
  piece.sgd = sgd;
}
void SetKind(const Adam& adam, Piece& piece) {
  piece.kind = Piece::kAdam;
  piece.adam = adam;
}
void SetKind(const Adagrad& adagrad, Piece& piece) {
  piece.kind = Piece::kAdagrad;
  piece.adagrad = adagrad;
}
void SetKind(const Ftrl& ftrl, Piece& piece) {
  piece.kind = Piece::kFtrl;
  piece.ftrl = ftrl;
}
// CheckDenseOptimizer keeps this optimizer from tensors.
void SetKind(const RowwiseAdagrad&, Piece&) {
  CheckFailed("the optimizer is a dense one", __FILE__, __LINE__);
}

// Up to `limit` of a block's elements, from `first` on.
Piece PieceOf(const Updater::Block& block, size_t first, size_t limit) {
  const UpdateBuffers& buffers = block.buffers;
  const auto from = [&](float* values) { return values == nullptr ? nullptr : values + first; };
  Piece piece{{block.gradient.values + first, block.gradient.weight},
              from(buffers.new_weights),
              {from(buffers.slots[0]), from(buffers.slots[1])},
              static_cast<int64_t>(std::min(limit, buffers.size - first))};
  // All of a tensor's arrays begin aligned, so the weights' address tells for the rest.
  if (reinterpret_cast<uintptr_t>(piece.weights) % 16 == 0) piece.packed = piece.size / 4 * 4;
  if (block.rule == nullptr) return piece;
  piece.lr = block.rule->lr;
  piece.weight_decay = block.rule->weight_decay;
  piece.scale = block.rule->scale;
  std::visit([&](const auto& kind) { SetKind(kind, piece); }, block.rule->kind);
  return piece;
}

class CudaUpdater : public Updater {
 public:
  CudaUpdater(Device& device, Backend& backend) : device_(device), backend_(backend) {}

  absl::StatusOr<Floats> AllocateZeros(size_t count) override {
    GW_ASSIGN_OR_RETURN(Floats memory, backend_.Allocate(count));
    device_.Zero(memory.get(), count * sizeof(float));
    return memory;
  }

  absl::StatusOr<absl::Span<const float>> Read(const float* values, size_t count) override {
    GW_RETURN_IF_ERROR(Reserve(staged_, count, &Backend::AllocateStaging));
    backend_.Download(staged_.memory.get(), values, count);
    GW_RETURN_IF_ERROR(backend_.Wait());
    return absl::MakeSpan(staged_.memory.get(), count);
  }

  absl::Status Write(float* values, size_t count,
                     const std::function<void(float*)>& fill) override {
    GW_RETURN_IF_ERROR(Reserve(staged_, count, &Backend::AllocateStaging));
    fill(staged_.memory.get());
    backend_.Upload(values, staged_.memory.get(), count);
    return backend_.Wait();
  }

  absl::StatusOr<std::vector<double>> SumsOfSquares(absl::Span<const Block> blocks) override {
    constexpr int kSums = SumSquares::kSums;
    std::vector<double> sums;
    if (blocks.empty()) return sums;
    std::vector<Piece> pieces;
    size_t bytes = 0;
    for (const Block& block : blocks) {
      pieces.push_back(PieceOf(block, 0, SIZE_MAX));
      bytes += block.buffers.size * sizeof(float);
    }
    const Contents results(pieces.size() * kSums, DType::kFloat64);
    GW_ASSIGN_OR_RETURN(const Piece* on_device, Begin(pieces, results));
    device_.Run(Each<SumSquares>{results.count,
                                 {on_device, reinterpret_cast<double*>(results_.memory.get())}},
                bytes);
    GW_ASSIGN_OR_RETURN(const auto floats, Read(results_.memory.get(), results.floats()));
    const auto* parts = reinterpret_cast<const double*>(floats.data());
    for (size_t i = 0; i < blocks.size(); ++i, parts += kSums)
      sums.push_back(std::accumulate(parts, parts + kSums, 0.0));
    return sums;
  }

  absl::StatusOr<std::optional<size_t>> Apply(absl::Span<const Block> blocks) override {
    if (blocks.empty()) {
      GW_RETURN_IF_ERROR(backend_.Wait());
      return std::nullopt;
    }
    std::vector<Piece> pieces;
    size_t bytes = 0;
    for (size_t i = 0; i < blocks.size(); ++i) {
      const UpdateBuffers& buffers = blocks[i].buffers;
      for (size_t first = 0; first < buffers.size; first += kPieceSize)
        pieces.emplace_back(PieceOf(blocks[i], first, kPieceSize)).block = i;
      const size_t written = 1 + (buffers.slots[0] != nullptr) + (buffers.slots[1] != nullptr);
      bytes += (1 + 2 * written) * buffers.size * sizeof(float);
    }
    const Contents flags(blocks.size());
    GW_ASSIGN_OR_RETURN(const Piece* on_device, Begin(pieces, flags));
    device_.Zero(results_.memory.get(), flags.bytes());
    device_.Run(Each<UpdatePieces>{static_cast<int64_t>(pieces.size() * kThreads),
                                   {on_device, reinterpret_cast<int32_t*>(results_.memory.get())}},
                bytes);
    GW_ASSIGN_OR_RETURN(const auto floats, Read(results_.memory.get(), flags.count));
    const auto* spoiled = reinterpret_cast<const int32_t*>(floats.data());
    const size_t first = std::find(spoiled, spoiled + flags.count, 1) - spoiled;
    return first < blocks.size() ? std::optional(first) : std::nullopt;
  }

 private:
  // Memory that only ever grows. No work uses it between two calls.
  struct Buffer {
    Floats memory;
    size_t capacity = 0;
  };

  absl::Status Reserve(Buffer& buffer, size_t count,
                       absl::StatusOr<Floats> (Backend::*allocate)(size_t)) {
    if (count <= buffer.capacity) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(buffer.memory, (backend_.*allocate)(count));
    buffer.capacity = count;
    return absl::OkStatus();
  }

  // Uploads the pieces, and makes room for the results.
  absl::StatusOr<const Piece*> Begin(const std::vector<Piece>& pieces, Contents results) {
    const size_t floats = pieces.size() * sizeof(Piece) / sizeof(float);
    GW_RETURN_IF_ERROR(Reserve(staged_pieces_, floats, &Backend::AllocateStaging));
    GW_RETURN_IF_ERROR(Reserve(pieces_, floats, &Backend::Allocate));
    GW_RETURN_IF_ERROR(Reserve(results_, results.floats(), &Backend::Allocate));
    std::memcpy(staged_pieces_.memory.get(), pieces.data(), floats * sizeof(float));
    backend_.Upload(pieces_.memory.get(), staged_pieces_.memory.get(), floats);
    return reinterpret_cast<const Piece*>(pieces_.memory.get());
  }

  Device& device_;
  Backend& backend_;
  // The first two are pinned host memory.
  Buffer staged_, staged_pieces_, pieces_, results_;
};

}  // namespace

std::unique_ptr<Updater> NewUpdater(Device& device, Backend& backend) {
  return std::make_unique<CudaUpdater>(device, backend);
}

}  // namespace gradwire::cuda
