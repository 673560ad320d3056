#pragma once

// The part of a model's state that one process holds in memory.

#include <set>

#include "checkpoint/catalog.h"
#include "restride/distributed/dist_tensor.h"

namespace restride::checkpoint {

struct LiveState {
  /// `op` names the caller in errors.
  explicit LiveState(std::string_view caller) : op(caller) {}

  /// A part of a tensor of this shape. A tensor may have several.
  void add(const std::string& name, const Tensor& local, const Dims& shape, const TensorPart& part);
  /// What this process holds of it.
  void add(const std::string& name, const DistTensor& tensor);
  /// A tensor that does not say which part it is.
  void add_plain(const std::string& name, const Tensor& tensor);

  std::string op;
  Catalog catalog;
  std::set<std::string> plain;
  /// All the names of a tensor that has several. It has been added under one of them.
  std::map<std::string, std::vector<std::string>> ties;

 private:
  void add_region(const std::string& name, const Tensor& local, const Dims& shape,
                  plan::Region region);
};

}  // namespace restride::checkpoint
