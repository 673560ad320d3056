#include <restride/restride.h>

#include <array>
#include <iostream>
#include <span>

namespace rs = restride;

int main() {
  std::array<float, 6> values = {0, 1, 2, 3, 4, 5};
  const rs::Tensor x = rs::Tensor::wrap(values.data(), {2, 3}, rs::DType::kFloat32);

  // The transpose is a view, so this is one pass over memory.
  const rs::Tensor padded = rs::pad(x.transpose(0, 1), {0, 1}, {.value = -1});

  const rs::Mesh mesh({rs::Device(), rs::Device()});
  const rs::DistTensor rows =
      rs::distribute(padded, mesh, {rs::Shard{1}}).redistribute({rs::Shard{0}});
  for (int rank = 0; rank < mesh.size(); ++rank) {
    const rs::Tensor& local = rows.local(rank);
    std::cout << "rank " << rank << ":";
    for (const float value : std::span(static_cast<float*>(local.data_ptr()), local.numel())) {
      std::cout << " " << value;
    }
    std::cout << "\n";
  }

  const rs::Fused differences = rs::fuse([](const std::vector<rs::Traced>& in) {
    return std::vector{rs::abs(rs::pad(in[0], {1, -1}) - in[0]) * 2};
  });
  std::cout << "passes: " << differences.explain({x}).passes
            << ", last: " << static_cast<float*>(differences({x})[0].data_ptr())[5] << "\n";

  // Two simulated devices, whose ordering is checked.
  rs::Simulation simulation({.devices = 2});
  const std::vector<rs::Tensor> sums =
      rs::all_reduce({x.to(rs::parse_device("sim:0")), x.flip({1}).to(rs::parse_device("sim:1"))});
  std::cout << "sum: " << *static_cast<float*>(sums[1].to(rs::Device()).data_ptr()) << "\n";
  simulation.finish();

  try {
    rs::cat({});
  } catch (const rs::ValueError& error) {
    std::cout << "refused: " << error.what() << "\n";
  }
}
