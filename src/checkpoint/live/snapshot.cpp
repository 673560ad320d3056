#include "checkpoint/live/snapshot.h"

#include <algorithm>

#include "checkpoint/transfer/slab_reader.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint {
namespace {

constexpr int64_t kStagedAlignment = 256;

/// Locking pages takes several times as long as filling them, and so does faulting them in.
Tensor staging_memory(int64_t size_bytes, bool pinned) {
  struct Kept {
    ForkSafeMutex mutex;
    std::optional<Tensor> memory;
  };
  Kept& kept = process_wide([] { return Kept(); });
  const std::scoped_lock lock(kept.mutex);
  std::optional<Tensor>& memory = kept.memory;
  if (!memory || memory->storage().use_count() > 1 || memory->nbytes() < size_bytes ||
      (pinned && !memory->is_pinned())) {
    memory.reset();
    memory = empty({size_bytes}, DType::kUInt8, {}, pinned);
  }
  return *memory;
}

}  // namespace

Catalog take_snapshot(const Catalog& state, const Catalog& wanted) {
  Catalog staged;
  std::vector<Tensor> views;
  int64_t size_bytes = 0;
  for (const auto& [name, tensor] : wanted.tensors) {
    CatalogTensor& own = staged.tensors[name] = {tensor.dtype, tensor.shape, {}};
    for (size_t i = 0; i < tensor.pieces.size() && tensor.size_bytes() > 0; ++i) {
      const plan::Region& region = *tensor.pieces[i].region;
      own.pieces.push_back({staged.intern(region), views.size(), 0});
      views.push_back(live_view(state, state.tensors.at(name), bounds(region)));
      size_bytes += round_up(views.back().nbytes(), kStagedAlignment);
    }
  }
  const Tensor memory = staging_memory(size_bytes, std::ranges::any_of(views, is_on_gpu));
  int64_t offset = 0;
  for (const Tensor& view : views) {
    const Layout packed = Layout::contiguous(view.shape());
    const Layout placed(packed.shape(), packed.strides(), offset / itemsize(view.dtype()));
    copy(staged.live.emplace_back(memory.storage(), placed, view.dtype()), view, is_on_gpu(view));
    offset += round_up(view.nbytes(), kStagedAlignment);
  }
  prepare_for_threads(views);  // which waits for the copies
  return staged;
}

}  // namespace restride::checkpoint
