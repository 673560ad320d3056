#pragma once

// Row-wise quantization, for the public ops and for loading tables.

#include "sparse/task_call.h"

namespace restride::sparse {

/// Each row of the last dimension, whose codes fill whole bytes. `parts` cut the rows further.
Tensor quantize_rows(TaskCall& call, const Tensor& in, tasks::QuantizedFormat format,
                     const Tensor* parts = nullptr);

}  // namespace restride::sparse
