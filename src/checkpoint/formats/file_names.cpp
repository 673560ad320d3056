#include "checkpoint/formats/file_names.h"

#include <algorithm>

namespace restride::checkpoint {
namespace {

constexpr std::string_view kExtension = ".safetensors";
constexpr std::string_view kDigits = "0123456789";

/// Consumes `prefix` and the number after it.
std::optional<int64_t> take_number(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  const size_t end = std::min(text.find_first_not_of(kDigits, prefix.size()), text.size());
  const std::optional<int64_t> number = parse_int(text.substr(prefix.size(), end - prefix.size()));
  if (number) text.remove_prefix(end);
  return number;
}

}  // namespace

std::string to_string(const WeightFileName& name) {
  return (name.shard > 0 ? fmt::format("shard-{:05}-", name.shard) : "") + name.stem +
         (name.parts > 0 ? fmt::format("-{:05}-of-{:05}", name.part, name.parts) : "") +
         std::string(kExtension);
}

std::string to_string(const VllmFileName& name) {
  const std::string worker = name.has_stages ? fmt::format("pp-{}-tp", name.stage) : "rank";
  return fmt::format("model-{}-{}-part-{}{}", worker, name.rank, name.part, kExtension);
}

std::optional<VllmFileName> parse_vllm_name(const Path& path) {
  constexpr int64_t kLimit = 100'000;
  const std::string whole = path.filename();
  std::string_view rest = whole;
  const std::optional<int64_t> stage = take_number(rest, "model-pp-");
  const int64_t rank = take_number(rest, stage ? "-tp-" : "model-rank-").value_or(kLimit);
  const int64_t part = take_number(rest, "-part-").value_or(kLimit);
  if (rest != kExtension || std::max({stage.value_or(0), rank, part}) >= kLimit)
    return std::nullopt;
  return VllmFileName{stage.has_value(), stage.value_or(0), rank, part};
}

std::string index_name(std::string_view stem) {
  const std::string_view base = without_variant(stem);
  // transformers and diffusers put a variant last.
  if (base.ends_with(kDefaultStem)) {
    return fmt::format("{}{}.index{}.json", base, kExtension, stem.substr(base.size()));
  }
  return fmt::format("{}{}.index.json", stem, kExtension);
}

std::optional<WeightFileName> parse_weight_name(const Path& path) {
  if (to_lower(path.extension().native()) != kExtension) return std::nullopt;
  if (const std::optional<VllmFileName> name = parse_vllm_name(path)) {
    return WeightFileName{kDefaultStem, name->rank + 1, 1, 1};
  }
  const std::string whole = path.stem();
  const size_t of = whole.rfind("-of-");
  const size_t dash = of == 0 || of == std::string::npos ? of : whole.rfind('-', of - 1);
  if (dash == of || dash == std::string::npos) return WeightFileName{whole};
  std::string_view rest = std::string_view(whole).substr(dash);
  const std::optional<int64_t> part = take_number(rest, "-");
  const int64_t parts = take_number(rest, "-of-").value_or(0);
  if (!part || parts == 0) return WeightFileName{whole};

  std::string_view stem = std::string_view(whole).substr(0, dash);
  std::string_view after_shard = stem;
  int64_t shard = take_number(after_shard, "shard-").value_or(0);
  if (!after_shard.starts_with('-')) shard = 0;
  if (shard > 0) stem = after_shard.substr(1);
  if (stem.ends_with(kExtension)) stem.remove_suffix(kExtension.size());
  // Older diffusers put the variant after the numbers.
  const std::string_view variant = rest.starts_with('.') ? rest : "";
  return WeightFileName{fmt::format("{}{}", stem, variant), shard, *part, parts};
}

std::optional<std::string> parse_index_name(const Path& path) {
  constexpr std::string_view kMiddle = ".safetensors.index";
  const std::string whole = path.stem();
  const size_t middle = whole.rfind(kMiddle);
  if (path.extension() != ".json" || middle == std::string::npos) return std::nullopt;
  const std::string variant = whole.substr(middle + kMiddle.size());
  if (!variant.empty() && !variant.starts_with('.')) return std::nullopt;
  return whole.substr(0, middle) + variant;
}

std::optional<std::string> stem_of(const Path& path) {
  const std::optional<WeightFileName> name = parse_weight_name(path);
  return name ? name->stem : parse_index_name(path);
}

}  // namespace restride::checkpoint
