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
/// Puts a value into lane `i` of `r3`, for output 3.
std::string set_lane(size_t output, std::string_view value);
/// Whether the value is a cast to a 16-bit float that is best made for two lanes at once.
bool is_paired(const Body& body, int value);
/// As `set_lane`, for such a cast.
std::string set_paired_lane(size_t output, const plan::Instruction& cast, std::string_view operand);

}  // namespace restride::gpu
