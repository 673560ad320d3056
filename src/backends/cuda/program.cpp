#include "backends/cuda/program.h"

#include <algorithm>

#include "backends/gpu/body_source.h"

namespace restride::cuda {
namespace {

/// Of each kind. A caching allocator makes a loop's addresses recur.
constexpr size_t kMostKept = 8;
constexpr int64_t kUsualBytesPerMove = 1 * kKiB;

template <class Entry, class Matches>
Entry find_recent(std::mutex& mutex, std::list<Entry>& entries, const Matches& matches) {
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find_if(entries, [&](const Entry& e) { return matches(*e); });
  if (found == entries.end()) return nullptr;
  entries.splice(entries.begin(), entries, found);
  return *found;
}

template <class Entry>
void remember(std::mutex& mutex, std::list<Entry>& entries, const Entry& entry) {
  const std::scoped_lock lock(mutex);
  entries.push_front(entry);
  if (entries.size() > kMostKept) entries.pop_back();
}

}  // namespace

std::string CudaProgram::describe() const {
  int buffers = 0;
  for (const Move& move : plan_.moves()) {
    buffers = std::max(buffers, move.dst.buffer + 1);
    for (const Operand& source : move.sources) buffers = std::max(buffers, source.buffer + 1);
  }
  if (buffers == 0) return "";
  return gpu::make_schedule(plan_, {std::vector<uint8_t>(buffers)}, options_).description;
}

int64_t CudaProgram::size_bytes() const {
  return (std::ssize(plan_.moves()) + 4) * kUsualBytesPerMove;
}

std::shared_ptr<const CudaProgram::Prepared> CudaProgram::prepare(
    LaunchSite site, std::span<std::byte* const> addresses) const {
  gpu::Placing placing = gpu::Placing::of(plan_, addresses);
  auto prepared = find_recent(mutex_, prepared_, [&](const Prepared& known) {
    return known.gpu == &site.gpu && known.placing == placing;
  });
  if (prepared) return prepared;
  gpu::Schedule schedule = gpu::make_schedule(plan_, placing, options_);
  Handle function = site.kernels.function(
      site.gpu,
      with_entry_point(gpu::kernel_source(schedule.bodies), inline_size(schedule.table_bytes())),
      kKernelName);
  schedule.bodies = {};
  schedule.description = {};
  prepared = std::make_shared<const Prepared>(
      Prepared{std::move(placing), &site.gpu, std::move(schedule), function});
  remember(mutex_, prepared_, prepared);
  return prepared;
}

void CudaProgram::launch(LaunchSite site, Handle stream,
                         std::span<std::byte* const> addresses) const {
  const auto start = [&](const Prepared& prepared, void* argument) {
    const Driver& driver = site.gpu.driver();
    driver.check(
        driver.launch(prepared.function, prepared.schedule.blocks, 1, 1, gpu::kBlockThreads, 1, 1,
                      prepared.schedule.shared_bytes, stream, &argument, nullptr),
        "launch a kernel");
  };
  auto bound = find_recent(mutex_, bound_, [&](const Bound& known) {
    return known.prepared->gpu == &site.gpu && std::ranges::equal(known.addresses, addresses);
  });
  if (!bound) {
    const std::shared_ptr<const Prepared> prepared = prepare(site, addresses);
    const gpu::Schedule& schedule = prepared->schedule;
    if (inline_size(schedule.table_bytes()) > 0) {
      thread_local std::vector<int64_t> table(kLargeTableBytes / 8);
      schedule.bind(addresses, table.data());
      start(*prepared, table.data());
      return;
    }
    bound = std::make_shared<const Bound>(Bound{
        {addresses.begin(), addresses.end()}, prepared, site.tables.take(schedule.table_bytes())});
    schedule.bind(addresses, reinterpret_cast<int64_t*>(bound->table->memory.on_host));
    remember(mutex_, bound_, bound);
  }
  site.tables.use(bound->table, stream, [&] {
    start(*bound->prepared, static_cast<void*>(&bound->table->memory.on_device));
  });
}

}  // namespace restride::cuda
