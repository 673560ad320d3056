#pragma once

// The pieces of C++ that generated bodies are made of.

#include <string>

#include "backends/gpu/formulas/body.h"
#include "core/function_ref.h"

namespace restride::gpu {

std::string type_of(DType dtype);
std::string_view enumerator(Access access);
std::string enumerator(Pointwise op);
/// An unrolled loop over `i`.
std::string for_lanes(std::string_view count, std::string_view statements);
/// Defines `v3` if instruction 3 is a constant, and so on.
std::string load_constants(const Body& body);
/// A cast or a pointwise op.
std::string expression(const plan::Instruction& instruction, FunctionRef<std::string(int)> name_of);

}  // namespace restride::gpu
