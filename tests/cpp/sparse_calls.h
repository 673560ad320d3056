#pragma once

// Random calls of every sparse op.

#include <deque>

#include "guarded_buffer.h"
#include "support.h"

namespace restride::test {

class SparseCalls {
 public:
  struct Options {
    Device device{};
    /// The device can use the host's memory, so each input ends at a page that faults.
    bool guards = true;
    /// Some of the integers are replaced by others, small or huge.
    bool damages = false;
  };

  static constexpr int kNumKinds = 10;

  /// The same seed gives the same inputs.
  SparseCalls(uint64_t seed, const Options& options)
      : random_(seed), damage_(seed), options_(options) {}

  /// The results, which may be the inputs and so last as long as this object.
  std::vector<Tensor> run(int kind);

 private:
  using Counts = std::vector<int64_t>;

  Tensor place(const Tensor& host);
  Tensor ints(Counts values, std::optional<DType> dtype = std::nullopt);
  Tensor floats(const Dims& shape, DType dtype);
  Counts between(int64_t count, int64_t low, int64_t high);
  Counts shuffled(int64_t count);
  Tensor table(sparse::SparseType type, int64_t rows, int64_t width, int64_t alignment);

  std::vector<Tensor> bucketize();
  std::vector<Tensor> permute();
  std::vector<Tensor> expand();
  std::vector<Tensor> scan();
  std::vector<Tensor> permute_columns();
  std::vector<Tensor> select();
  std::vector<Tensor> pad();
  std::vector<Tensor> check_bounds();
  std::vector<Tensor> quantize();
  std::vector<Tensor> look_up();

  Random random_;
  Random damage_;
  Options options_;
  DType index_type_ = random_.one_in(2) ? DType::kInt32 : DType::kInt64;
  std::deque<GuardedBuffer> buffers_;
};

}  // namespace restride::test
