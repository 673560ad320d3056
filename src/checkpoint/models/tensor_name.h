#pragma once

// Finds the parameter behind the wrappers and suffixes that trainers add to its name.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace restride::checkpoint {

/// A tensor's name as a trainer saves it, taken apart.
/// "optim.state._orig_mod.layers.0.q_proj.lora_A.default.weight.exp_avg" is the state "exp_avg" of
/// the adapter's input side, for the parameter "optim.state.layers.0.q_proj.weight".
struct TensorName {
  /// The last two are the factors of an embedding.
  enum class Adapter : uint8_t { kNone, kInput, kOutput, kTokens, kChannels };

  explicit TensorName(std::string_view name);

  /// Without what torch.compile, FSDP and PEFT put into names.
  std::string parameter;
  /// Empty unless it is an optimizer's.
  std::string state;
  Adapter adapter = Adapter::kNone;
};

/// Drops one of the keys under which trainers nest a model, such as "model." or "optim.".
std::optional<std::string_view> without_prefix(std::string_view name);
std::string_view without_prefixes(std::string_view name);

/// "a.b" and "c" for "a.b.c".
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);

/// Up to its first number: "model.layers.3" for "model.layers.3.mlp.up_proj.weight". Else empty.
std::string_view layer_of(std::string_view name);
/// "layers.*.mlp.up_proj.weight".
std::string without_numbers(std::string_view name);

}  // namespace restride::checkpoint
