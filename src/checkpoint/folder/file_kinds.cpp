#include "checkpoint/folder/file_kinds.h"

#include <algorithm>
#include <array>
#include <vector>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/stores/output.h"

namespace restride::checkpoint {
namespace {

std::optional<Omission> omit_anywhere(const std::string& name) {
  if (matches_any(name, {".git", ".gitattributes", ".gitignore", ".gitmodules", ".gitkeep", ".hg",
                         ".hgignore", ".svn", ".dvc", ".dvcignore"})) {
    return Omission::kVersionControl;
  }
  if (matches_any(name, {".cache", ".huggingface", ".locks", "__pycache__", ".*_cache", "._*",
                         ".ipynb_checkpoints", ".DS_Store", "__MACOSX", "Thumbs.db", ".nfs*",
                         ".*.restride-??????"})) {
    return Omission::kCache;
  }
  return std::nullopt;
}

bool is_pickle(const std::string& name) {
  return matches_any(name, {"*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.distcp"});
}

/// "model" for "model.fp16", but "model.non_ema" as it is: those are other weights.
std::string without_dtype(const std::string& stem) {
  const bool has_dtype = matches_any(stem, {"*.fp16", "*.bf16", "*.fp32", "*.fp8", "*.[0-9][0-9]"});
  return has_dtype ? stem.substr(0, stem.rfind('.')) : stem;
}

/// The stem of the safetensors that a file of another format would repeat.
std::optional<std::string> stem_repeated_by(const std::string& name) {
  if (matches_any(name, {"*.tflite", "*.gguf", "tf_model*.h5*", "flax_model*.msgpack*",
                         "rust_model.ot", "model*.onnx*", "[de][en]coder*_model*.onnx*",
                         "openvino_model*.bin", "openvino_model*.xml"})) {
    return kDefaultStem;
  }
  if (matches_any(name, {"diffusion_flax_model*.msgpack*"})) return "diffusion_pytorch_model";
  std::string renamed = name;
  if (const size_t at = name.find(".bin.index"); at != std::string::npos) {
    renamed.replace(at, 4, ".safetensors");
  } else if (is_pickle(name) || matches_any(name, {"*.onnx", "*.npz", "*.h5", "*.msgpack"})) {
    renamed = Path(name).replace_extension(".safetensors");
  } else {
    return std::nullopt;
  }
  const std::string stem = without_dtype(stem_of(renamed).value_or(""));
  if (stem == "open_clip_pytorch_model") return "open_clip_model";
  return stem == "pytorch_model" ? kDefaultStem : stem;
}

}  // namespace

std::string_view to_string(Omission omission) {
  constexpr std::array kTexts = {"other copies of the weights",
                                 "training checkpoints",
                                 "the trainer's other state",
                                 "version control",
                                 "caches",
                                 "not in the index",
                                 "beside the file that was named",
                                 "neither files nor folders",
                                 "about the source's quantization"};
  return kTexts.at(static_cast<size_t>(omission));
}

std::set<std::string> stems_among(std::span<const std::string> names) {
  std::set<std::string> stems;
  for (const std::string& name : names) {
    const std::optional<WeightFileName> weights = parse_weight_name(name);
    if (weights && !omit_anywhere(name)) stems.insert(weights->stem);
  }
  return stems;
}

std::optional<Omission> omit_file(const std::string& name, const std::set<std::string>& stems) {
  if (const std::optional<Omission> omission = omit_anywhere(name)) return omission;
  const std::optional<std::string> own = stem_of(name);
  const std::optional<std::string> stem = own ? without_dtype(*own) : stem_repeated_by(name);
  if (!stem) return std::nullopt;
  // Mistral and Meta publish their weights under this name too, for their own code.
  if (*stem == "consolidated" && stems.contains(kDefaultStem)) return Omission::kOtherCopy;
  // Numbered safetensors, such as weights.00 and weights.01, are parts rather than copies.
  const bool repeats = stem != own && !(own && matches_any(*own, {"*.[0-9][0-9]"}));
  return repeats && stems.contains(*stem) ? std::optional(Omission::kOtherCopy) : std::nullopt;
}

std::optional<Omission> omit_folder(const std::string& name, std::span<const std::string> contents,
                                    const std::set<std::string>& stems) {
  if (const std::optional<Omission> omission = omit_anywhere(name)) return omission;
  const auto holds = [&](std::initializer_list<const char*> patterns) {
    return std::ranges::any_of(contents,
                               [&](const auto& own) { return matches_any(own, patterns); });
  };
  if (holds({kIncompleteName})) return Omission::kCache;
  if (matches_any(name, {"checkpoint[-_][0-9]*", "tmp-checkpoint-*", "last-checkpoint",
                         "global_step*", "step[-_][0-9]*", "epoch[-_=][0-9]*", "iter_[0-9]*"}) ||
      (name == "checkpoints" && !stems.empty()) || holds({"trainer_state.json", "*.distcp"})) {
    return Omission::kTrainingCheckpoint;
  }
  const bool is_export =
      matches_any(name, {"onnx", "openvino", "coreml", "tflite", "gguf", "*.mlpackage"}) ||
      (is_one_of(name, {"original", "metal"}) && holds({"*.pth", "*.bin", "*.safetensors"}));
  return is_export && stems.contains(kDefaultStem) ? std::optional(Omission::kOtherCopy)
                                                   : std::nullopt;
}

bool may_hold_weights(const std::string& name) {
  return is_pickle(name) && !omit_anywhere(name) &&
         !matches_any(name, {"training_args.bin", "optim*", "scheduler*", "scaler.pt", "rng_state*",
                             "random_states*", "*.pkl"});
}

bool is_dcp_file(const std::string& name) {
  return matches_any(name, {".metadata", "__[0-9]*.metadata", "*.distcp"});
}

bool is_loader_file(const std::string& name) {
  return matches_any(name, {"config.json",
                            "generation_config.json",
                            "adapter_config.json",
                            "*processor_config.json",
                            "hf_quant_config.json",
                            "quantize_config.json",
                            "quant_config.json",
                            "tokenizer.json",
                            "tokenizer_config.json",
                            "tokenizer.model",
                            "tokenizer.model.v[0-9]",
                            "special_tokens_map.json",
                            "added_tokens.json",
                            "vocab.json",
                            "vocab.txt",
                            "merges.txt",
                            "spiece.model",
                            "sentencepiece.bpe.model",
                            "tekken.json",
                            "bpe.codes",
                            "chat_template.jinja",
                            "chat_template.json"});
}

bool is_companion(const std::string& name) {
  return is_loader_file(name) ||
         matches_any(name, {"tokenizer*.json", "tokenizer*.model", "vocab.*", "*.tiktoken", "*.spm",
                            "additional_chat_templates", "modeling_*.py", "configuration_*.py",
                            "tokenization_*.py", "*processing_*.py"});
}

bool is_tokenizer_file(const std::string& name) {
  return matches_any(name, {"*token*", "vocab.*", "merges.txt", "*.model", "*.spm", "tekken.json",
                            "bpe.codes", "*chat_template*"});
}

}  // namespace restride::checkpoint
