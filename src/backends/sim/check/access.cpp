#include "backends/sim/check/access.h"

#include "plan/move/overlap.h"
#include "runtime/memory/pinned.h"

namespace restride::sim {
namespace {

void add(std::vector<Access>& accesses, const Tensor& tensor, int64_t offset_bytes,
         const Layout& layout, DType dtype, bool writes) {
  const runtime::Storage& storage = *tensor.storage();
  Access& access =
      accesses.emplace_back(Access{reinterpret_cast<int64_t>(tensor.data_ptr()) + offset_bytes,
                                   layout, dtype, writes, storage.device});
  if (storage.kind == runtime::Storage::Kind::kStreamOrdered) {
    const auto& lease = *static_cast<const Lease*>(storage.owner.get());
    access.lease_id = lease.id();
    access.lease_stream = lease.stream();
  } else {
    access.storage = tensor.storage();
    access.is_users_pinned =
        storage.kind != runtime::Storage::Kind::kStaging && runtime::is_pinned(storage);
  }
}

}  // namespace

Interval Access::span() const {
  return {address + layout.min_offset() * itemsize(dtype),
          address + (layout.max_offset() + 1) * itemsize(dtype)};
}

bool overlaps(const Access& a, const Access& b) {
  return plan::overlap({a.address, &a.layout, itemsize(a.dtype)},
                       {b.address, &b.layout, itemsize(b.dtype)}) != plan::Overlap::kNo;
}

std::shared_ptr<Lease> lease_of(const runtime::Storage& storage) {
  if (storage.kind != runtime::Storage::Kind::kStreamOrdered) return nullptr;
  return std::static_pointer_cast<Lease>(storage.owner);
}

std::vector<Access> accesses_of(const runtime::Launch& launch) {
  std::vector<Access> accesses;
  accesses.reserve(2 * launch.compiled->plan.moves().size());
  for (const plan::Move& move : launch.compiled->plan.moves()) {
    const auto add_operand = [&](const plan::Operand& operand, bool writes) {
      Dims strides = operand.strides_bytes;
      for (int64_t& stride : strides) stride /= itemsize(operand.dtype);
      add(accesses, *launch.tensors[operand.buffer], operand.offset_bytes,
          Layout(move.shape, strides), operand.dtype, writes);
    };
    for (const plan::Operand& source : move.sources) add_operand(source, false);
    add_operand(move.dst, true);
  }
  return accesses;
}

std::vector<Access> accesses_of(const LaunchOptions& options) {
  std::vector<Access> accesses;
  for (const bool writes : {false, true}) {
    for (const Tensor& tensor : writes ? options.writes : options.reads) {
      if (tensor.numel() == 0) continue;
      add(accesses, tensor, 0, Layout(tensor.shape(), tensor.strides()), tensor.dtype(), writes);
    }
  }
  return accesses;
}

}  // namespace restride::sim
