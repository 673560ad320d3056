#include "backends/sim/check/upload_watch.h"

#include <string_view>
#include <utility>

namespace restride::sim {
namespace {

constexpr size_t kMaxWatches = 256;
constexpr int64_t kMaxBytes = 1 * kMiB;

uint64_t digest_of(const Access& access) {
  Dims shape = access.layout.shape();
  const Dims& strides = access.layout.strides();
  int64_t run_bytes = itemsize(access.dtype);
  if (!shape.empty() && strides.back() == 1) run_bytes *= std::exchange(shape.back(), 1);
  uint64_t digest = 0;
  int64_t left = kMaxBytes;
  Dims index = Dims::filled(shape.size(), 0);
  do {
    const int64_t address = access.address + dot(index, strides) * itemsize(access.dtype);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const std::string_view run(reinterpret_cast<const char*>(address), std::min(run_bytes, left));
    digest = digest * 0x9E3779B97F4A7C15ULL + std::hash<std::string_view>()(run);
    left -= run_bytes;
  } while (left > 0 && next_index(index, shape));
  return digest;
}

}  // namespace

void UploadWatch::begin(int stream, const Record& read) {
  if (watches_.size() == kMaxWatches) watches_.pop_front();
  watches_.push_back({stream, read, digest_of(read.access)});
}

void UploadWatch::cancel_under(const Access& write) {
  const Interval span = write.span();
  watches_.remove_if([&](const Watch& watch) {
    return !intersect(watch.read.access.span(), span).empty() && overlaps(watch.read.access, write);
  });
}

void UploadWatch::end(FunctionRef<bool(int, const Record&)> is_over,
                      FunctionRef<void(int, const Record&)> changed, Storages& borrowed) {
  watches_.remove_if([&](const Watch& watch) {
    if (!is_over(watch.stream, watch.read)) return false;
    if (borrowed.emplace_back(watch.read.access.storage.lock()) &&
        digest_of(watch.read.access) != watch.digest) {
      changed(watch.stream, watch.read);
    }
    return true;
  });
}

}  // namespace restride::sim
