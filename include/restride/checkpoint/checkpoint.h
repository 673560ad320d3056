#pragma once

// Reads and compares checkpoints, in any format, layout and store.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "restride/checkpoint/store.h"
#include "restride/runtime/tensor.h"

namespace restride::checkpoint {
struct OpenCheckpoint;
}  // namespace restride::checkpoint

namespace restride {

/// Runs on the calling thread, several times a second. It may throw to cancel.
using Progress =
    std::function<void(std::string_view stage, int64_t done_bytes, int64_t total_bytes)>;

inline constexpr int64_t kDefaultMemoryBytes = int64_t{256} << 20;

struct SourceOptions {
  /// Takes only what is under "`select`.", and without that prefix.
  std::string select{};
  /// A folder with the config and the tokenizer, for a source that has none.
  std::optional<Path> config{};
  /// The user vouches that absent shards of DCP's were never written.
  bool assume_complete = false;
};

/// The indices start, start + step, ... below stop.
struct Slice {
  int64_t start = 0;
  int64_t stop = 0;
  int64_t step = 1;
};

/// A model's own tensors, which are read on demand. Thread-safe.
class RESTRIDE_API Checkpoint {
 public:
  explicit Checkpoint(const Path& source, const SourceOptions& options = {});

  /// For people: "full" or "fsdp=2,tp=2".
  std::string layout() const;
  /// Sorted.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;
  Dims shape(const std::string& name) const;
  DType dtype(const std::string& name) const;
  /// A row-major copy on the CPU. The slices lie within the first dimensions, and have positive
  /// steps.
  Tensor read(const std::string& name, const std::vector<Slice>& slices = {}) const;

  const std::shared_ptr<checkpoint::OpenCheckpoint>& state() const { return state_; }

 private:
  std::shared_ptr<checkpoint::OpenCheckpoint> state_;
};

struct DiffOptions {
  /// As for a source, in one checkpoint or in both, whichever leaves more names in common.
  std::string select{};
  bool assume_complete = false;
  int64_t max_memory_bytes = kDefaultMemoryBytes;
  Progress progress{};
};

struct TensorDiff {
  struct Side {
    DType dtype;
    Dims shape;
  };

  std::string name;
  /// Nothing where that checkpoint lacks it.
  std::optional<Side> a{};
  std::optional<Side> b{};
  /// How many elements differ, if the shapes agree: in their bits, or across dtypes in value.
  int64_t count = 0;
  /// The largest absolute difference. Infinite between a NaN and a number.
  double largest = 0;
};

struct DiffReport {
  /// Every tensor of either, by name.
  std::vector<TensorDiff> tensors;
  std::vector<std::string> notes;
};

/// Reads both once, within the memory limit.
RESTRIDE_API DiffReport diff(const Path& a, const Path& b, const DiffOptions& options = {});

}  // namespace restride
