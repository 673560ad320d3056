#include "runtime/memory/pinned.h"

#include <map>

#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"
#include "runtime/device/runtime.h"

namespace restride::runtime {
namespace {

struct PinnedRanges {
  ForkSafeMutex mutex;
  std::map<const std::byte*, const std::byte*> begin_by_end;
};

PinnedRanges& ranges() {
  return process_wide([] { return PinnedRanges(); });
}

/// The runtime that locks pages, or the CPU's.
std::shared_ptr<Runtime> locking_runtime(bool may_start) {
  for (const BackendEntry& entry : backend_table()) {
    std::shared_ptr<Runtime> runtime =
        may_start ? Runtime::find(entry.type) : Runtime::find_started(entry.type);
    if (runtime && runtime->is_usable() && runtime->backend().is_discrete()) return runtime;
  }
  return Runtime::find(DeviceType::kCpu);
}

std::shared_ptr<Storage> allocate_for(Runtime& runtime, int64_t size_bytes) {
  return runtime.backend().is_discrete() ? runtime.backend().allocate_locked(size_bytes)
                                         : Runtime::cpu().allocate(0, size_bytes);
}

}  // namespace

std::shared_ptr<Storage> allocate_pinned(int64_t size_bytes) {
  // A program under simulation has no use for a GPU.
  std::shared_ptr<Storage> memory = allocate_for(*locking_runtime(!Runtime::find(DeviceType::kSim)),
                                                 std::max<int64_t>(size_bytes, 1));
  Storage* const storage = memory.get();
  const std::byte* const end = storage->data + storage->size_bytes;
  storage->kind = Storage::Kind::kPinned;
  if (const std::shared_ptr<Runtime> observer = find_observer()) {
    observer->backend().observer()->observe_pinned(
        {storage->data, static_cast<size_t>(size_bytes)});
  }
  // Weak pointers keep a deleter alive, so it lets go of the memory itself.
  std::shared_ptr<Storage> pinned(storage, [memory = std::move(memory), end](Storage*) mutable {
    {
      const std::scoped_lock lock(ranges().mutex);
      ranges().begin_by_end.erase(end);
    }
    memory.reset();
  });
  const std::scoped_lock lock(ranges().mutex);
  ranges().begin_by_end.emplace(end, storage->data);
  return pinned;
}

std::shared_ptr<Storage> allocate_staging(Runtime& runtime, int64_t size_bytes) {
  std::shared_ptr<Storage> storage = allocate_for(runtime, size_bytes);
  storage->kind = Storage::Kind::kStaging;
  return storage;
}

bool is_pinned(const Storage& storage) {
  if (storage.kind != Storage::Kind::kWrapped || storage.device != Device()) {
    return storage.kind == Storage::Kind::kPinned || storage.kind == Storage::Kind::kStaging;
  }
  if (locking_runtime(/*may_start=*/false)->backend().is_locked(storage)) return true;
  const std::scoped_lock lock(ranges().mutex);
  const auto found = ranges().begin_by_end.upper_bound(storage.data);
  return found != ranges().begin_by_end.end() && found->second <= storage.data &&
         storage.data + storage.size_bytes <= found->first;
}

}  // namespace restride::runtime
