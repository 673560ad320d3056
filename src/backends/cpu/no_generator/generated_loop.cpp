// For builds without a generator. Formulas then run op by op.

#include "backends/cpu/formulas/generated_loop.h"

#include "core/check.h"

namespace restride::cpu {

bool generates_loops(const Kernels& /*kernels*/) { return false; }

GeneratedLoop generate_loop(const VectorCode& /*code*/) {
  fail<Error>("this build of restride generates no loops");
}

}  // namespace restride::cpu
