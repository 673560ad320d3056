#include "runtime/pinned.h"

#include <map>

#include "core/fork_safe_mutex.h"
#include "core/process_wide.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

struct PinnedRanges {
  ForkSafeMutex mutex;
  std::map<const std::byte*, const std::byte*> begin_by_end;
};

PinnedRanges& ranges() {
  return process_wide([] { return PinnedRanges(); });
}

}  // namespace

std::shared_ptr<Storage> allocate_pinned(int64_t size_bytes) {
  std::shared_ptr<Storage> memory = Runtime::cpu().allocate(0, std::max<int64_t>(size_bytes, 1));
  Storage* const storage = memory.get();
  const std::byte* const end = storage->data + storage->size_bytes;
  storage->kind = Storage::Kind::kPinned;
  if (const std::shared_ptr<Runtime> observer = find_observer()) {
    observer->backend().observe_pinned({storage->data, static_cast<size_t>(size_bytes)});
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

std::shared_ptr<Storage> allocate_staging(int64_t size_bytes) {
  std::shared_ptr<Storage> storage = Runtime::cpu().allocate(0, size_bytes);
  storage->kind = Storage::Kind::kStaging;
  return storage;
}

bool is_pinned(const Storage& storage) {
  if (storage.kind != Storage::Kind::kWrapped || storage.device != Device()) {
    return storage.kind == Storage::Kind::kPinned || storage.kind == Storage::Kind::kStaging;
  }
  const std::scoped_lock lock(ranges().mutex);
  const auto found = ranges().begin_by_end.upper_bound(storage.data);
  return found != ranges().begin_by_end.end() && found->second <= storage.data &&
         storage.data + storage.size_bytes <= found->first;
}

}  // namespace restride
