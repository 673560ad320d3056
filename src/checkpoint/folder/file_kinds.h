#pragma once

// What the names in a model's folder stand for. Everything is part of the model unless it is known
// not to be. Only names decide here, so that nothing is downloaded in vain.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace restride::checkpoint {

/// Why something is left behind.
enum class Omission : uint8_t {
  kOtherCopy,
  kTrainingCheckpoint,
  kTrainerState,
  kVersionControl,
  kCache,
  kNotIndexed,
  kNotNamed,
  kNoFile,
  kOldQuantization,
};
std::string_view to_string(Omission omission);

/// By path, from the model's folder.
using Omissions = std::map<std::string, Omission>;

/// The stems of the safetensors files among a folder's `names`.
std::set<std::string> stems_among(std::span<const std::string> names);

/// `stems` are those beside it, and `contents` the names inside the folder.
std::optional<Omission> omit_file(const std::string& name, const std::set<std::string>& stems);
std::optional<Omission> omit_folder(const std::string& name, std::span<const std::string> contents,
                                    const std::set<std::string>& stems);

/// A pickle, and not one under a name that trainers give to their other state.
bool may_hold_weights(const std::string& name);
/// The data or the index of PyTorch's distributed checkpoints.
bool is_dcp_file(const std::string& name);
/// A config or tokenizer file, under a name that only a model's save gives.
bool is_loader_file(const std::string& name);
/// Those, and the rest that follow a lone file of weights, which may lie among anything.
bool is_companion(const std::string& name);
/// Of those, the tokenizer's.
bool is_tokenizer_file(const std::string& name);

}  // namespace restride::checkpoint
