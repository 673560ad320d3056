#pragma once

// How loaders name a checkpoint's files. The files of one checkpoint share a *stem*, such as
// "model", "adapter_model" or "diffusion_pytorch_model.fp16".

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/stores/file.h"

namespace restride::checkpoint {

inline constexpr const char* kDefaultStem = "model";
inline constexpr const char* kHeadName = "lm_head.weight";
inline constexpr const char* kConfigFileName = "config.json";

/// "shard-00002-model-00001-of-00003.safetensors" is {"model", 2, 1, 3}. `shard` and `parts` are 0
/// in a name without them.
struct WeightFileName {
  std::string stem;
  int64_t shard = 0;
  int64_t part = 1;
  int64_t parts = 0;
};

std::string to_string(const WeightFileName& name);

/// "model-rank-1-part-0.safetensors", or "model-pp-0-tp-1-part-0.safetensors" in a pipeline.
struct VllmFileName {
  bool has_stages = false;
  int64_t stage = 0;
  int64_t rank = 0;
  int64_t part = 0;
};

std::string to_string(const VllmFileName& name);
std::optional<VllmFileName> parse_vllm_name(const Path& path);

std::string index_name(std::string_view stem);

/// Nothing unless it is a safetensors file. It also takes what file managers make of a copy, such
/// as "...-of-00003 (1).safetensors". vLLM's files are shards of "model".
std::optional<WeightFileName> parse_weight_name(const Path& path);
/// Nothing unless it is the index of safetensors files.
std::optional<std::string> parse_index_name(const Path& path);
/// That of either.
std::optional<std::string> stem_of(const Path& path);

/// "model" for "model.fp16".
inline std::string_view without_variant(std::string_view stem) {
  return stem.substr(0, stem.find('.'));
}

}  // namespace restride::checkpoint
