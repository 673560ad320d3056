#include "checkpoint/folder/config_edits.h"

#include "checkpoint/quantized/declaration.h"
#include "checkpoint/quantized/weights.h"

namespace restride::checkpoint {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

/// One past the brace that closes the object at `open`.
size_t end_of_object(std::string_view text, size_t open) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = open; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (!in_string && text[at] == '{') {
      ++depth;
    } else if (!in_string && text[at] == '}' && --depth == 0) {
      return at + 1;
    }
  }
  return text.size();
}

/// Where the value of the member with this name starts, if it is a member's name.
size_t value_after(std::string_view text, size_t end_of_name) {
  const size_t colon = text.find_first_not_of(kJsonSpace, end_of_name);
  if (colon == std::string::npos || text[colon] != ':') return std::string::npos;
  return text.find_first_not_of(kJsonSpace, colon + 1);
}

}  // namespace

std::string with_dtype(std::string config, DType dtype) {
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"}) {
    for (size_t at = config.find(key); at != std::string::npos; at = config.find(key, at + 1)) {
      const size_t open = value_after(config, at + key.size());
      if (open == std::string::npos || config[open] != '"') continue;
      const size_t size = config.find('"', open + 1) - open - 1;
      if (is_one_of(config.substr(open + 1, size), {"float16", "bfloat16", "float32", "float64"})) {
        config.replace(open + 1, size, to_string(dtype));
      }
    }
  }
  return config;
}

std::string without_quantization(std::string config) {
  for (const char* name : kQuantizationKeys) {
    const std::string key = fmt::format("\"{}\"", name);
    for (size_t at = config.find(key); at != std::string::npos; at = config.find(key, at + 1)) {
      const size_t open = value_after(config, at + key.size());
      if (open == std::string::npos || (config[open] != '{' && config[open] != 'n')) continue;
      size_t end = config[open] == '{' ? end_of_object(config, open) : open + 4;  // null
      // One comma goes with it: the one before, or else the one after.
      at = config.find_last_not_of(kJsonSpace, at - 1);
      if (config[at] != ',') {
        const size_t next = config.find_first_not_of(kJsonSpace, end);
        if (next != std::string::npos && config[next] == ',') end = next + 1;
        ++at;
      }
      config.erase(at, end - at);
      --at;
    }
  }
  return config;
}

std::string with_block_fp8(std::string config, const std::vector<std::string>& other_modules) {
  const Json declaration = {{"quant_method", "fp8"},
                            {"fmt", "e4m3"},
                            {"activation_scheme", "dynamic"},
                            {"weight_block_size", {kFp8Block, kFp8Block}},
                            {"modules_to_not_convert", other_modules}};
  const size_t last = config.find_last_not_of(kJsonSpace, config.rfind('}') - 1);
  return config.insert(last + 1, fmt::format("{}\n  \"quantization_config\": {}",
                                             config[last] == '{' ? "" : ",", declaration.dump()));
}

}  // namespace restride::checkpoint
