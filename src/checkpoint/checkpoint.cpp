#include "restride/checkpoint/checkpoint.h"

#include "checkpoint/folder/model_folder.h"
#include "checkpoint/open_checkpoint.h"
#include "checkpoint/transfer/device_buffers.h"
#include "checkpoint/transfer/transfer.h"
#include "checkpoint/transfer/verify.h"
#include "restride/ops/ops.h"
#include "runtime/device/interrupt.h"

namespace restride {
namespace checkpoint {
namespace {

/// Fills `out` from a box's start on, with these steps.
void read_stepped(OpenCheckpoint& source, const std::string& name, const Dims& start,
                  const Dims& steps, const Tensor& out) {
  Box box{start, out.shape()};
  for (int d = 0; d < start.size(); ++d) box.shape[d] = (out.shape()[d] - 1) * steps[d] + 1;
  const bool is_dense = box.shape == out.shape();
  // The box around what is wanted is read whole if it is small, and else in halves.
  if (!is_dense && product(box.shape) * itemsize(out.dtype()) > kMiB) {
    int d = 0;
    while (out.shape()[d] == 1) ++d;
    const int64_t half = out.shape()[d] / 2;
    Dims later = start;
    later[d] += half * steps[d];
    read_stepped(source, name, start, steps, out.slice(d, 0, half));
    read_stepped(source, name, later, steps, out.slice(d, half, std::nullopt));
    return;
  }
  Catalog target;
  Tensor around = target.live.emplace_back(is_dense ? out : empty(box.shape, out.dtype()));
  target.tensors[name] = {out.dtype(),
                          source.weights.catalog.tensors.at(name).shape,
                          {{target.intern(plan::to_region(box)), 0, 0}}};
  {
    const std::scoped_lock lock(source.mutex);
    fill_from(source.weights.catalog, target,
              [](int64_t, int64_t) { runtime::interrupt_check.load()(); });
  }
  if (is_dense) return;
  for (int d = 0; d < start.size(); ++d) around = around.slice(d, 0, std::nullopt, steps[d]);
  copy(out, around);
}

}  // namespace

std::string describe_absent(const Path& source, const Catalog& catalog, const std::string& name,
                            bool searches) {
  std::string hint;
  for (const auto& [other, ignored] : catalog.tensors) {
    if (!searches || !hint.empty()) break;
    if (other.ends_with("." + name) || name.ends_with("." + other))
      hint = "; it has " + quote(other);
  }
  if (catalog.items.contains(name)) hint = " as a tensor";
  if (catalog.tensors.contains(name)) hint = ", except as a tensor";
  if (catalog.left_out.contains(name)) {
    hint = fmt::format("; that value is not read ({})", escape(catalog.left_out.at(name)));
  }
  return fmt::format("{} lacks {}{}", quote(source.native()), quote(name), hint);
}

const CatalogTensor& OpenCheckpoint::tensor(std::string_view op, const std::string& name) const {
  RESTRIDE_CHECK(weights.catalog.tensors.contains(name), "{}: {}", op,
                 describe_absent(path, weights.catalog, name));
  return weights.catalog.tensors.at(name);
}

const CatalogItem& OpenCheckpoint::item(std::string_view op, const std::string& name) const {
  RESTRIDE_CHECK(weights.catalog.items.contains(name), "{}: {}", op,
                 describe_absent(path, weights.catalog, name));
  return weights.catalog.items.at(name);
}

void fill_from(const Catalog& source, Catalog& target, const ProgressFn& progress) {
  const WorkBudget budget = WorkBudget::within(kDefaultMemoryBytes);
  check_replicas(source, target, budget, progress);
  prepare_for_threads(target.live);
  fill_tensors(source, target, budget, progress);
}

}  // namespace checkpoint

Checkpoint::Checkpoint(const Path& source, const SourceOptions& options)
    : state_(std::make_shared<checkpoint::OpenCheckpoint>(
          source, checkpoint::open_weights(source, options))) {}

std::string Checkpoint::layout() const { return state_->weights.catalog.layout; }

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : state_->weights.catalog.tensors) all.push_back(name);
  return all;
}

bool Checkpoint::contains(const std::string& name) const {
  return state_->weights.catalog.tensors.contains(name);
}

Dims Checkpoint::shape(const std::string& name) const {
  return state_->tensor("Checkpoint", name).shape;
}

DType Checkpoint::dtype(const std::string& name) const {
  return state_->tensor("Checkpoint", name).dtype;
}

Tensor Checkpoint::read(const std::string& name, const std::vector<Slice>& slices) const {
  const Dims whole = shape(name);
  Box box = Box::whole(whole);
  Dims steps = Dims::filled(whole.size(), 1);
  for (int d = 0; d < std::ssize(slices); ++d) {
    const auto [start, stop, step] = slices[d];
    if (d >= whole.size() || start < 0 || stop < start || stop > whole[d] || step < 1) {
      fail<IndexError>("Checkpoint: {}:{}:{} is no slice of dimension {} of {}, of shape {}", start,
                       stop, step, d, quote(name), to_string(whole));
    }
    box.start[d] = start;
    steps[d] = std::clamp<int64_t>(stop - start, 1, step);
    box.shape[d] = ceil_div(stop - start, steps[d]);
  }
  Tensor out = empty(box.shape, dtype(name));
  if (out.numel() > 0) checkpoint::read_stepped(*state_, name, box.start, steps, out);
  return out;
}

}  // namespace restride
