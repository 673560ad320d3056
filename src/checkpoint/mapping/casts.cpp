#include "checkpoint/mapping/casts.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/models/families.h"
#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/weights.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/element.h"
#include "core/numbers/typed_elements.h"

namespace restride::checkpoint {
namespace {

/// bfloat16 counts only to 256, and float16 to 2,048.
bool is_counter(const std::string& name, const Dims& shape) {
  if (name.find("param_groups.") != std::string::npos || leaf_of(name) == "tokens_per_expert") {
    return true;
  }
  const std::string leaf = to_lower(leaf_of(name));
  return product(shape) == 1 && std::ranges::any_of(split(leaf, '_'), [](std::string_view word) {
           return is_one_of(word, {"step", "steps", "count", "counter", "num", "n", "epoch", "iter",
                                   "iteration", "iterations", "updates", "seen", "consumed"});
         });
}

template <class Bits>
bool has_magnitude(std::span<const std::byte> elements, Bits wanted) {
  constexpr auto kWithoutSign = static_cast<Bits>(static_cast<Bits>(-1) >> 1);
  Bits found = 0;  // no early exit, so that the loop is vectorized
  for (size_t i = 0; i < elements.size() / sizeof(Bits); ++i) {
    const auto magnitude =
        static_cast<Bits>(load_unaligned<Bits>(&elements[i * sizeof(Bits)]) & kWithoutSign);
    found |= static_cast<Bits>(magnitude == wanted);
  }
  return found != 0;
}

}  // namespace

Casts plan_casts(const Catalog& source, const ModelConfig& config, DType dtype,
                 std::vector<std::string>& kept) {
  const std::set<std::string> quantized = stored_names(find_quantized_weights(source, config));
  std::vector<std::string> sensitive = kept_in_float32(config, dtype);
  sensitive.insert(sensitive.end(), {"e_score_correction_bias", "inv_freq"});
  Casts casts;
  for (const auto& [name, tensor] : source.tensors) {
    if (!is_floating(tensor.dtype) || tensor.dtype == dtype || quantized.contains(name) ||
        (tensor.shape.empty() && source.is_computed(tensor))) {
      continue;
    }
    const bool narrows = !is_float8(tensor.dtype) && itemsize(dtype) <= itemsize(tensor.dtype);
    const auto is_in_name = [&own = name](const std::string& part) {
      return own.find(part) != std::string::npos;
    };
    if (narrows && (is_counter(name, tensor.shape) ||
                    (is_minifloat(dtype) && std::ranges::any_of(sensitive, is_in_name)))) {
      kept.push_back(name);
    } else {
      casts.emplace(name, dtype);
    }
  }
  return casts;
}

bool can_overflow(DType from, DType to) {
  return from != to && is_floating(from) && is_floating(to) && !is_float8(to) &&
         (itemsize(to) <= itemsize(from) || from == DType::kFloat8E8M0FNU);
}

bool has_infinity(std::span<const std::byte> elements, DType dtype) {
  const ElementBytes bits = encode_element(dtype, Scalar(HUGE_VAL));
  if (itemsize(dtype) == 2) return has_magnitude(elements, load_unaligned<uint16_t>(bits.data()));
  if (itemsize(dtype) == 4) return has_magnitude(elements, load_unaligned<uint32_t>(bits.data()));
  return has_magnitude(elements, load_unaligned<uint64_t>(bits.data()));
}

void refuse_overflow(const std::string& tensor, std::span<const std::byte> elements, DType from,
                     DType to) {
  for (size_t at = 0; at < elements.size(); at += itemsize(from)) {
    const Scalar before = decode_element(from, &elements[at]);
    const Scalar after = decode_element(to, encode_element(to, before).data());
    const double value = std::get<double>(before.value);
    RESTRIDE_CHECK(!std::isfinite(value) || std::isfinite(std::get<double>(after.value)),
                   "tensor {} holds {}, which would become inf as {}; choose a dtype with a wider "
                   "range",
                   quote(tensor), value, to_string(to));
  }
}

}  // namespace restride::checkpoint
