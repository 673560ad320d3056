#include "backends/sycl/program.h"

namespace restride::xpu {

std::string SyclProgram::describe() const {
  if (plan().moves().empty()) return "";
  const gpu::FixedLaunchTable fixed =
      gpu::make_fixed_launch_table(plan(), aligned_placing(), options());
  return fixed.launch_table.description + (fixed.kernel.plain_bytes == 0 ? "interpreted\n" : "");
}

std::shared_ptr<const SyclProgram::Prepared> SyclProgram::prepare(
    std::span<std::byte* const> addresses) const {
  const gpu::Placing placing = gpu::Placing::of(plan(), addresses);
  auto prepared = prepared_.find([&](const Prepared& known) { return known.placing == placing; });
  if (prepared) return prepared;
  prepared = std::make_shared<const Prepared>(
      Prepared{placing, gpu::make_fixed_launch_table(plan(), placing, options())});
  prepared_.add(prepared);
  return prepared;
}

}  // namespace restride::xpu
