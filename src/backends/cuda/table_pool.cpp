#include "backends/cuda/table_pool.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace restride::cuda {
namespace {

/// Pinning memory takes long, so small tables share an allocation.
constexpr int64_t kLeastAllocationBytes = 1 * kMiB;

}  // namespace

void TablePool::add_memory(int64_t class_bytes) {
  const Driver& driver = gpu_.driver();
  const int64_t bytes = std::max(class_bytes, kLeastAllocationBytes);
  void* on_device = nullptr;
  void* on_host = nullptr;
  driver.check(driver.allocate(&on_device, bytes), "allocate a table of moves");
  const Status status = driver.allocate_host(&on_host, bytes, kPortableAndMapped);
  if (status != kSuccess) driver.free(on_device);
  driver.check(status, "pin a table of moves");
  for (int64_t at = 0; at < bytes; at += class_bytes) {
    spare_[class_bytes].push_back(
        {static_cast<std::byte*>(on_host) + at, static_cast<std::byte*>(on_device) + at});
  }
}

std::shared_ptr<TablePool::Table> TablePool::take(int64_t size_bytes) {
  {
    const std::scoped_lock lock(uses_mutex_);
    captured_uses_.remove_if([](const Use& use) { return use.first->poll(); });
    release_finished();
  }
  const auto class_bytes = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size_bytes)));
  std::unique_lock lock(spare_mutex_);
  if (spare_[class_bytes].empty()) add_memory(class_bytes);
  const Memory memory = spare_[class_bytes].back();
  spare_[class_bytes].pop_back();
  lock.unlock();
  return {new Table{memory, size_bytes}, [this, class_bytes](Table* table) {
            const std::unique_ptr<Table> owned(table);
            const std::scoped_lock relock(spare_mutex_);
            spare_[class_bytes].push_back(table->memory);
          }};
}

void TablePool::release_finished() {
  while (!uses_.empty() && uses_.front().first->poll()) uses_.pop_front();
}

void TablePool::use(const std::shared_ptr<Table>& table, Handle stream,
                    FunctionRef<void()> launch) {
  const Driver& driver = gpu_.driver();
  std::unique_lock lock(uses_mutex_);
  release_finished();
  table->has_arrived = table->has_arrived || (table->uploaded && table->uploaded->poll());
  const bool uploads = !table->has_arrived;
  lock.unlock();
  // Writing the same bytes again is harmless, and spares a wait for the stream that wrote them
  // first.
  if (uploads) {
    driver.check(
        driver.copy(table->memory.on_device, table->memory.on_host, table->size_bytes, stream),
        "upload a table of moves");
  }
  // Also after a failed launch, the upload may still be running.
  std::exception_ptr failure;
  try {
    launch();
  } catch (...) {
    failure = std::current_exception();
  }
  auto done = std::make_shared<CudaEvent>(gpu_, stream, /*timed=*/false);
  lock.lock();
  if (!table->uploaded && !done->is_captured()) table->uploaded = done;
  (done->is_captured() ? captured_uses_ : uses_).emplace_back(std::move(done), table);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace restride::cuda
