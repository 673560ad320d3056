#pragma once

#include <cstdint>
#include <string_view>

namespace restride::test {

/// How much data the headers in seeds/ describe.
inline constexpr int64_t kFuzzDataBytes = 28;

/// Feeds a header to the safetensors parser and the shard metadata parser, and returns whether they
/// accept it. Aborts if they refuse with anything but one line, or accept what is unsafe to read
/// by.
bool fuzz_header(std::string_view json, int64_t data_bytes);

}  // namespace restride::test
