#include "plan/schedule/chunks.h"

#include <algorithm>

namespace restride::plan {
namespace {

class ChunkBuilder {
 public:
  ChunkBuilder(std::span<const Place> places, int64_t chunk_bytes)
      : places_(places), chunk_bytes_(chunk_bytes) {}

  void add(const Move& move) {
    const Operand* largest = nullptr;
    int64_t bytes = 0;
    const auto count = [&](const Operand& operand) {
      if (places_[operand.buffer] != kPageableHost) return;
      const int64_t own = distinct_bytes(move.shape, operand);
      if (largest == nullptr || own > distinct_bytes(move.shape, *largest)) largest = &operand;
      bytes += own;
    };
    count(move.dst);
    for (const Operand& source : move.sources) count(source);
    if (bytes > chunk_bytes_ && distinct_bytes(move.shape, *largest) > itemsize(largest->dtype)) {
      cut(move, *largest, ceil_div(bytes, chunk_bytes_));
      return;
    }
    if (bytes_ > 0 && bytes_ + bytes > chunk_bytes_) close();
    moves_.push_back(move);
    bytes_ += bytes;
  }

  std::vector<Plan> finish() {
    close();
    return std::move(chunks_);
  }

 private:
  /// Along the dimension whose steps are furthest apart on the host.
  void cut(const Move& move, const Operand& on_host, int64_t pieces) {
    const auto distance = [&](int d) {
      return move.shape[d] > 1 ? std::abs(on_host.strides_bytes[d]) : 0;
    };
    int far = 0;
    for (int d = 1; d < move.shape.size(); ++d) far = distance(d) > distance(far) ? d : far;
    int64_t step = std::max<int64_t>(move.shape[far] / pieces, 1);
    if (step > kAlignedSteps) step -= step % kAlignedSteps;
    for (int64_t begin = 0; begin < move.shape[far]; begin += step) {
      add(sliced(move, far, {begin, std::min(begin + step, move.shape[far])}));
    }
  }

  void close() {
    chunks_.emplace_back(std::move(moves_));
    moves_.clear();
    bytes_ = 0;
  }

  /// A multiple of this keeps the pieces as aligned as the whole.
  static constexpr int64_t kAlignedSteps = 32;

  std::span<const Place> places_;
  int64_t chunk_bytes_;
  std::vector<Plan> chunks_;
  std::vector<Move> moves_;
  int64_t bytes_ = 0;
};

}  // namespace

std::vector<Plan> split_into_chunks(const Plan& plan, std::span<const Place> places,
                                    int64_t chunk_bytes) {
  ChunkBuilder builder(places, chunk_bytes);
  for (const Move& move : plan.moves()) builder.add(move);
  return builder.finish();
}

}  // namespace restride::plan
