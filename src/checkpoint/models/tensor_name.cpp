#include "checkpoint/models/tensor_name.h"

#include <vector>

#include "core/text.h"

namespace restride::checkpoint {
namespace {

bool is_state(std::string_view word, std::string_view before) {
  return (is_one_of(before, {"weight", "bias"}) && !is_one_of(word, {"weight", "bias"})) ||
         word.starts_with("exp_avg") ||
         is_one_of(word, {"step", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg",
                          "acc_delta", "exp_inf", "row_var", "col_var"});
}

}  // namespace

TensorName::TensorName(std::string_view name) {
  std::vector<std::string_view> words = split(name, '.');
  if (words.size() > 1 && is_state(words.back(), words[words.size() - 2])) {
    state = words.back();
    words.pop_back();
  }
  const auto append = [&](std::string_view word) {
    parameter.append(parameter.empty() ? "" : ".").append(word);
  };
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (is_one_of(word, {"lora_A", "lora_B", "lora_magnitude_vector"})) {
      adapter = word == "lora_A" ? Adapter::kInput : Adapter::kOutput;
      append("weight");
      return;
    }
    if (is_one_of(word, {"lora_embedding_A", "lora_embedding_B"})) {
      adapter = word.ends_with('A') ? Adapter::kTokens : Adapter::kChannels;
      append("weight");
      return;
    }
    if (word == "modules_to_save") {
      i += i + 2 < words.size() ? 1 : 0;  // the adapter's name
    } else if (!is_one_of(word, {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module",
                                 "base_layer", "original_module"})) {
      append(word);
    }
  }
}

std::optional<std::string_view> without_prefix(std::string_view name) {
  const size_t dot = name.find('.');
  if (dot == std::string_view::npos ||
      !is_one_of(name.substr(0, dot), {"model", "module", "base_model", "app", "state_dict", "ema",
                                       "optim", "optimizer", "state"})) {
    return std::nullopt;
  }
  return name.substr(dot + 1);
}

std::string_view without_prefixes(std::string_view name) {
  while (const std::optional<std::string_view> rest = without_prefix(name)) name = *rest;
  return name;
}

std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string_view layer_of(std::string_view name) {
  for (const std::string_view word : split(name, '.')) {
    if (parse_int(word)) return {name.begin(), word.end()};
  }
  return {};
}

std::string without_numbers(std::string_view name) {
  std::string result;
  for (const std::string_view word : split(name, '.')) {
    result.append(word.begin() == name.begin() ? "" : ".").append(parse_int(word) ? "*" : word);
  }
  return result;
}

}  // namespace restride::checkpoint
