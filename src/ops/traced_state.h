#pragma once

// The inside of a Traced, for the files that record ops and views.

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "plan/fusion/graph.h"
#include "restride/ops/traced.h"

namespace restride::ops {

/// When a function used one of its tensors, counted in its writes to any of them.
struct TensorUse {
  int64_t first_write = INT64_MAX;
  int64_t last_use = -1;
};

/// What the values of one call of a traced function share.
struct Tracer {
  Device device;
  int num_inputs = 0;
  /// The tensors that the function used without being given them. They are numbered after the
  /// inputs.
  std::vector<Tensor> captured{};
  std::multimap<const void*, int> captured_at{};
  std::vector<TensorUse> uses{};
  int64_t num_writes = 0;
};

Traced make_traced_input(const std::shared_ptr<Tracer>& tracer, int buffer, const Tensor& tensor);
/// A value of its own.
Traced make_traced(const std::shared_ptr<Tracer>& tracer, plan::NodePtr node);

/// A copy that has those strides as far as its views are concerned. A result stays row-major.
Traced assume_strides(const Traced& x, const Dims& strides);
/// PyTorch's lazy conjugate, or else negation. It cannot be a result.
Traced lazy_view(const Traced& x, bool conjugates);
/// As `to`, but a float below 32 bits keeps float32's precision.
Traced promoted(const Traced& x, DType dtype);

/// Refuses a list with no Traced, or with those of two calls.
std::shared_ptr<Tracer> tracer_of(std::string_view op, const std::vector<Argument>& arguments);
/// For a Traced or a Tensor.
Traced to_traced(std::string_view op, const std::shared_ptr<Tracer>& tracer,
                 const Argument& argument);

}  // namespace restride::ops

/// Writing is functional: it gives the viewed value a new node, from which its views derive theirs.
struct restride::Traced::State {
  std::shared_ptr<ops::Tracer> tracer;
  /// Where PyTorch would have the elements, which decides what shares them.
  Layout layout;
  DType dtype = DType::kFloat32;
  /// The input that it is or views, or -1.
  int input = -1;
  plan::NodePtr node;

  /// For a view: what it views, and that value's node when `node` was derived.
  std::shared_ptr<State> viewed{};
  plan::NodePtr viewed_node{};
  std::function<plan::NodePtr(const plan::NodePtr& whole)> derive{};
  /// The whole with the view's elements replaced. Empty where that is not supported.
  std::function<plan::NodePtr(const plan::NodePtr& whole, const plan::NodePtr& part)> replace{};
  int views_deep = 0;
  /// As a result, it is to have `layout`.
  bool keeps_layout = false;

  const plan::NodePtr& current();
};
