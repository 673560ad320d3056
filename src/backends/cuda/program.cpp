#include "backends/cuda/program.h"

#include <algorithm>

#include "backends/gpu/formulas/body_source.h"

namespace restride::cuda {

std::string CudaProgram::describe() const {
  return plan().moves().empty()
             ? ""
             : gpu::make_launch_table(plan(), aligned_placing(), options()).description;
}

std::shared_ptr<const CudaProgram::Prepared> CudaProgram::prepare(
    LaunchSite site, std::span<std::byte* const> addresses) const {
  gpu::Placing placing = gpu::Placing::of(plan(), addresses);
  auto prepared = prepared_.find(
      [&](const Prepared& known) { return known.gpu == &site.gpu && known.placing == placing; });
  if (prepared) return prepared;
  gpu::LaunchTable launch_table = gpu::make_launch_table(plan(), placing, options());
  Handle function = site.kernels.function(site.gpu,
                                          with_entry_point(gpu::kernel_source(launch_table.bodies),
                                                           inline_size(launch_table.table_bytes())),
                                          kKernelName);
  launch_table.bodies = {};
  launch_table.description = {};
  prepared = std::make_shared<const Prepared>(
      Prepared{std::move(placing), &site.gpu, std::move(launch_table), function});
  prepared_.add(prepared);
  return prepared;
}

void CudaProgram::launch(LaunchSite site, Handle stream,
                         std::span<std::byte* const> addresses) const {
  const auto start = [&](const Prepared& prepared, void* argument) {
    const Driver& driver = site.gpu.driver();
    driver.check(
        driver.launch(prepared.function, prepared.launch_table.blocks, 1, 1, gpu::kBlockThreads, 1,
                      1, prepared.launch_table.shared_bytes, stream, &argument, nullptr),
        "launch a kernel");
  };
  auto bound = bound_.find([&](const Bound& known) {
    return known.prepared->gpu == &site.gpu && std::ranges::equal(known.addresses, addresses);
  });
  if (!bound) {
    const std::shared_ptr<const Prepared> prepared = prepare(site, addresses);
    const gpu::LaunchTable& launch_table = prepared->launch_table;
    if (inline_size(launch_table.table_bytes()) > 0) {
      thread_local std::vector<int64_t> table(kLargeTableBytes / 8);
      launch_table.bind(addresses, table.data());
      start(*prepared, table.data());
      return;
    }
    bound = std::make_shared<const Bound>(Bound{{addresses.begin(), addresses.end()},
                                                prepared,
                                                site.tables.take(launch_table.table_bytes())});
    launch_table.bind(addresses, reinterpret_cast<int64_t*>(bound->table->memory.on_host));
    bound_.add(bound);
  }
  site.tables.use(bound->table, stream, [&] {
    start(*bound->prepared, static_cast<void*>(&bound->table->memory.on_device));
  });
}

}  // namespace restride::cuda
