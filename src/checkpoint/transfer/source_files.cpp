#include "checkpoint/transfer/source_files.h"

#include <sys/resource.h>

#include <cstring>

#include "plan/move/move.h"

namespace restride::checkpoint {
namespace {

/// When one read takes several runs: copying a gap must cost less than another call would.
struct Coalescing {
  int64_t max_gap_bytes;
  int64_t window_bytes;
};

constexpr Coalescing kFromDisk = {2 * kKiB, 128 * kKiB};
constexpr Coalescing kFromNetwork = {kMiB, 2 * kMiB};

}  // namespace

size_t max_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(limit.rlim_cur / 4, 512);
}

File SourceFiles::open(size_t file) const {
  File opened(files_[file].path, File::Mode::kRead);
  const std::string& version = files_[file].version;
  if (!version.empty() && opened.version() != version) refuse_changed(opened.path());
  return opened;
}

void SourceFiles::read(size_t file, int64_t offset, std::span<std::byte> bytes) const {
  if (file >= open_.size()) return open(file).read(offset, bytes);
  std::unique_lock lock(open_[file].mutex);
  if (!open_[file].file) open_[file].file.emplace(open(file));
  lock.unlock();
  open_[file].file->read(offset, bytes);
}

Layout SourceFiles::read(const StoredShard& shard, const Layout& view, int64_t element_bytes,
                         std::span<std::byte> bytes, ByteBuffer& window) const {
  // The nearest dimensions form runs without gaps. `counts` and `steps` are the others'.
  Dims packed = Dims::filled(view.ndim(), 0);
  Dims counts;
  Dims steps;
  int64_t size = 1;
  int64_t run_bytes = element_bytes;
  for (const int d : plan::nearest_first(view.strides())) {
    const int64_t step = view.strides()[d] * element_bytes;
    if (step == 0 && view.shape()[d] > 1) continue;
    packed[d] = size;
    size *= view.shape()[d];
    if (view.shape()[d] == 1 || (counts.empty() && step == run_bytes)) {
      run_bytes *= view.shape()[d];
    } else {
      counts.insert(0, view.shape()[d]);
      steps.insert(0, step);
    }
  }

  const Coalescing limits = files_[shard.file].is_remote ? kFromNetwork : kFromDisk;
  std::vector<int64_t> starts;
  const auto read_runs = [&] {
    if (starts.size() == 1) {
      read(shard.file, starts[0], bytes.first(run_bytes));
    } else {
      const std::span<std::byte> all = window.first(starts.back() + run_bytes - starts[0]);
      read(shard.file, starts[0], all);
      for (size_t i = 0; i < starts.size(); ++i) {
        std::memcpy(&bytes[i * run_bytes], &all[starts[i] - starts[0]], run_bytes);
      }
    }
    bytes = bytes.subspan(starts.size() * run_bytes);
    starts.clear();
  };
  Dims index = Dims::filled(counts.size(), 0);
  do {
    int64_t start = shard.offset_bytes + view.offset() * element_bytes;
    for (int d = 0; d < index.size(); ++d) start += index[d] * steps[d];
    if (!starts.empty() &&
        (start <= starts.back() || start - starts.back() - run_bytes > limits.max_gap_bytes ||
         start + run_bytes - starts[0] > limits.window_bytes)) {
      read_runs();
    }
    starts.push_back(start);
  } while (next_index(index, counts));
  read_runs();
  return {view.shape(), packed};
}

}  // namespace restride::checkpoint
