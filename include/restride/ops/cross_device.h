#pragma once

// FBGEMM's ops that gather onto one device. The inputs are on devices of one type, and stay
// unchanged. Each op comes after the work on the current streams of all its devices and before
// their later work, and blocks the host only if the CPU is on one side.

#include <vector>

#include "restride/runtime/tensor.h"
#include "restride/runtime/where.h"

namespace restride {

/// Inputs on `device` come back as they are, and the others as row-major copies. The device needs
/// an index, and the inputs' type.
RESTRIDE_API std::vector<Tensor> all_to_one_device(const std::vector<Tensor>& xs, Device device,
                                                   Where where = Where::current());

/// `cat` onto `device`. If any input is elsewhere, all must have two dimensions, of which the one
/// that is not `cat_dim` has `uncat_dim_size` elements.
RESTRIDE_API Tensor merge_pooled_embeddings(const std::vector<Tensor>& xs, int64_t uncat_dim_size,
                                            Device device, int64_t cat_dim = 1,
                                            Where where = Where::current());

/// The sum, in order, as a new tensor on `device`.
RESTRIDE_API Tensor sum_reduce_to_one(const std::vector<Tensor>& xs, Device device,
                                      Where where = Where::current());

}  // namespace restride
