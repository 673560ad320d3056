#pragma once

// Machine code for a VectorCode, made at run time, so that a formula's values stay in registers.

#include <memory>

#include "backends/cpu/formulas/vector_code.h"
#include "backends/cpu/kernels/kernels.h"

namespace restride::cpu {

/// Uses `arrays` up, and advances the pipeline by 1 for each element. Touches no byte beyond the
/// rows, of which there is at least one. Totals are combined with what their arrays hold.
using LoopFn = void (*)(Rows* arrays, int64_t rows, int64_t columns, PrefetchPipeline& pipeline);

struct GeneratedLoop {
  LoopFn run = nullptr;
  std::shared_ptr<const void> memory;
};

/// It takes x86's AVX2 or AVX-512, and a system that lets a process run code that it has written.
bool generates_loops(const Kernels& kernels);

/// Takes some tens of microseconds, unless this thread has had the same code lately.
GeneratedLoop generate_loop(const VectorCode& code);

}  // namespace restride::cpu
