#include "binding/runtime/interop/sim_blocks.h"

#include <map>

#include "core/check.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"
#include "runtime/device/thread_pool.h"
#include "runtime/memory/storage.h"

namespace restride::python {
namespace {

struct Blocks {
  ForkSafeMutex mutex;
  std::multimap<const void*, std::shared_ptr<runtime::Storage>> by_end;
};

Blocks& blocks() {
  return process_wide([] { return Blocks(); });
}

}  // namespace

std::shared_ptr<void> list_block(std::shared_ptr<runtime::Storage> storage) {
  if (storage->size_bytes == 0) return storage;
  std::byte* const data = storage->data;
  std::unique_lock lock(blocks().mutex);
  const auto entry = blocks().by_end.emplace(data + storage->size_bytes, storage);
  lock.unlock();
  return {data, [entry](void*) {
            const runtime::OpenMpScope for_the_poison;
            decltype(Blocks::by_end)::node_type freed;  // after the lock
            const std::scoped_lock erasing(blocks().mutex);
            freed = blocks().by_end.extract(entry);
          }};
}

std::shared_ptr<runtime::Storage> find_block(const void* address) {
  const std::scoped_lock lock(blocks().mutex);
  const auto found = blocks().by_end.upper_bound(address);
  return found != blocks().by_end.end() && found->second->data <= address ? found->second : nullptr;
}

Tensor view_of_block(std::string_view op, const void* data, const Layout& layout, DType dtype,
                     int device) {
  if (layout.numel() == 0) return empty(layout.shape(), dtype, {DeviceType::kSim, device});
  std::shared_ptr<runtime::Storage> storage = find_block(data);
  const int64_t size = itemsize(dtype);
  const int64_t offset_bytes = storage ? static_cast<const std::byte*>(data) - storage->data : 0;
  RESTRIDE_CHECK(storage && offset_bytes % size == 0 &&
                     offset_bytes + layout.min_offset() * size >= 0 &&
                     offset_bytes + (layout.max_offset() + 1) * size <= storage->size_bytes,
                 "{}: a tensor of shape {} on sim:{} does not lie in allocated memory; was its "
                 "storage resized?",
                 op, to_string(layout.shape()), device);
  return {std::move(storage), Layout(layout.shape(), layout.strides(), offset_bytes / size), dtype};
}

}  // namespace restride::python
