#include "runtime/exec/host_copies.h"

#include <algorithm>

#include "runtime/exec/hazards.h"
#include "runtime/memory/pinned.h"
#include "runtime/memory/storage.h"

namespace restride::runtime {
namespace {

struct StandIn {
  Tensor* tensor;
  bool is_written;
  std::byte* begin;
  std::byte* end;
};

std::vector<StandIn> by_address(LaunchOptions& options) {
  std::vector<StandIn> all;
  for (std::vector<Tensor>* tensors : {&options.reads, &options.writes}) {
    for (Tensor& tensor : *tensors) {
      if (tensor.device() == Device()) continue;
      const int64_t size = itemsize(tensor.dtype());
      std::byte* const data = tensor.storage()->data;
      const bool is_empty = tensor.numel() == 0;
      all.push_back({&tensor, tensors == &options.writes,
                     is_empty ? nullptr : data + tensor.layout().min_offset() * size,
                     is_empty ? nullptr : data + (tensor.layout().max_offset() + 1) * size});
    }
  }
  std::ranges::sort(all, {}, &StandIn::begin);
  return all;
}

bool has_alias(std::span<const StandIn> neighbours) {
  return std::ranges::any_of(neighbours, [&](const StandIn& own) {
    return own.is_written && std::ranges::any_of(neighbours, [&](const StandIn& other) {
             return &other != &own && may_overlap(*own.tensor, *other.tensor);
           });
  });
}

}  // namespace

HostCopies::HostCopies(Runtime& runtime, const LaunchOptions& options) : on_host(options) {
  const auto pinned = [&](const Dims& shape, DType dtype) {
    return Tensor(allocate_staging(runtime, product(shape) * itemsize(dtype)),
                  Layout::contiguous(shape), dtype);
  };
  const auto replace = [&](const StandIn& own, const Tensor& copy) {
    if (own.is_written && copy.numel() > 0) after.emplace_back(*own.tensor, copy);
    copy.storage()->read_only = !own.is_written;
    *own.tensor = copy;
  };
  const std::vector<StandIn> all = by_address(on_host);
  for (auto first = all.begin(), last = first; first != all.end(); first = last) {
    std::byte* end = first->end;
    for (++last; last != all.end() && last->begin < end; ++last) end = std::max(end, last->end);
    const std::span neighbours(first, last);
    if (!has_alias(neighbours)) {
      for (const StandIn& own : neighbours) {
        const Tensor copy = pinned(own.tensor->shape(), own.tensor->dtype());
        if (copy.numel() > 0) before.emplace_back(copy, *own.tensor);
        replace(own, copy);
      }
      continue;
    }
    // All the bytes from the first to the last, in which each keeps its place.
    const Tensor stretch = pinned({end - first->begin}, DType::kUInt8);
    before.emplace_back(stretch, Tensor::wrap(first->begin, stretch.shape(), DType::kUInt8,
                                              {.owner = std::make_shared<LaunchOptions>(options),
                                               .device = first->tensor->device()}));
    for (const StandIn& own : neighbours) {
      const Tensor& tensor = *own.tensor;
      const int64_t offset = static_cast<std::byte*>(tensor.data_ptr()) - first->begin;
      replace(own, Tensor::wrap(stretch.storage()->data + offset, tensor.shape(), tensor.dtype(),
                                {.strides = tensor.strides(), .owner = stretch.storage()}));
    }
  }
}

}  // namespace restride::runtime
