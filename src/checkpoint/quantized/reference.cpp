#include "checkpoint/quantized/reference.h"

#include <cmath>
#include <cstring>

#include "core/numbers/typed_elements.h"

namespace restride::checkpoint {
namespace {

float value_of(DType dtype, const std::byte* element) {
  const Scalar scalar = decode_element(dtype, element);
  return load_unaligned<float>(encode_element(DType::kFloat32, scalar).data());
}

void append(std::byte*& out, DType dtype, float value) {
  std::memcpy(out, encode_element(dtype, static_cast<double>(value)).data(), itemsize(dtype));
  out += itemsize(dtype);
}

void for_each_index(const Box& box, FunctionRef<void(const Dims&)> visit) {
  Dims step = Dims::filled(box.shape.size(), 0);
  Dims index = step;
  do {
    for (int d = 0; d < step.size(); ++d) index[d] = box.start[d] + step[d];
    visit(index);
  } while (next_index(step, box.shape));
}

}  // namespace

/// A box of a stored tensor.
struct ScalarCodec::Elements {
  Box box;
  Dims strides_bytes;
  std::vector<std::byte> bytes;

  /// The first of the field's elements that go with this index of the weight.
  const std::byte* at(const QuantizedField& field, const Dims& index) const {
    int64_t offset = 0;
    for (int d = 0; d < index.size(); ++d) {
      const auto [own, values, units] = field.axes[d];
      if (own >= 0) offset += (index[d] / values * units - box.start[own]) * strides_bytes[own];
    }
    return &bytes[offset];
  }

  float number(const QuantizedWeight& weight, const QuantizedField& field, const Dims& index,
               bool adds_one) const {
    const std::byte* const first = at(field, index);
    if (field.packed_dim < 0) return value_of(field.tensor.dtype, first);
    const FieldAxis axis = field.axes[field.packed_dim];
    int64_t place = index[field.packed_dim] % axis.values;
    if (weight.kind == QuantizedWeight::Codes::kE2M1) {
      constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
      const int code = static_cast<int>(first[place / 2]) >> (place % 2 * 4);
      return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
    }
    if (weight.kind == QuantizedWeight::Codes::kAwq) place = place / 2 + place % 2 * 4;
    const uint32_t mask = (1U << weight.bits) - 1;
    const bool adds_to_word = adds_one && axis.units == 1;
    uint32_t code = 0;
    for (int64_t i = 0; i < weight.bits; ++i) {
      const int64_t bit = place * weight.bits + i;
      auto word = load_unaligned<uint32_t>(first + bit / 32 * strides_bytes[axis.dim]);
      if (adds_to_word) word += UINT32_MAX / mask;
      code |= (word >> bit % 32 & 1) << i;
    }
    return static_cast<float>((code + (adds_one && !adds_to_word ? 1 : 0)) & mask);
  }
};

ScalarCodec::Elements ScalarCodec::fetch(const CatalogTensor& tensor, const Box& box) const {
  const int64_t size = itemsize(tensor.dtype);
  Elements elements{box, Layout::contiguous(box.shape).strides(),
                    std::vector<std::byte>(product(box.shape) * size)};
  for (int64_t& stride : elements.strides_bytes) stride *= size;
  Box runs = box;
  int64_t length = 1;
  for (int d = box.shape.size() - 1; d >= 0; --d) {
    length *= std::exchange(runs.shape[d], 1);
    if (box.shape[d] < tensor.shape[d]) break;
  }
  const Dims strides = Layout::contiguous(tensor.shape).strides();
  std::byte* next = elements.bytes.data();
  for_each_index(runs, [&](const Dims& index) {
    read_(tensor, {dot(index, strides), dot(index, strides) + length}, next);
    next += length * size;
  });
  return elements;
}

void ScalarCodec::decode(const DecodedWeight& recipe, const Box& box, DType dtype,
                         std::byte* out) const {
  const QuantizedWeight& weight = recipe.weight;
  Box of_blocks = box;
  if (recipe.has_reordered_groups) {
    of_blocks.start[weight.group_dim] = 0;
    of_blocks.shape[weight.group_dim] = weight.shape[weight.group_dim];
  }
  const auto read = [&](const std::optional<QuantizedField>& field, const Box& values) {
    return field ? fetch(field->tensor, field->box_for(values)) : Elements();
  };
  const Elements codes = read(weight.codes, box);
  const Elements groups = read(weight.groups, box);
  const Elements global = read(weight.global_scale, box);
  const Elements scales = read(weight.scales, of_blocks);
  const Elements zeros = read(weight.zeros, of_blocks);
  const DType stored = weight.scales.tensor.dtype;
  for_each_index(box, [&](const Dims& index) {
    Dims in_block = index;
    if (recipe.has_reordered_groups) {
      const auto group = static_cast<int64_t>(groups.number(weight, *weight.groups, index, false));
      in_block[weight.group_dim] = group * weight.scales.axes[weight.group_dim].values;
    }
    float scale = value_of(stored == DType::kUInt8 ? DType::kFloat8E8M0FNU : stored,
                           scales.at(weight.scales, in_block));
    if (weight.global_scale) {
      const float all = global.number(weight, *weight.global_scale, index, false);
      scale = weight.divides ? scale / all : scale * all;
    }
    float value =
        codes.number(weight, weight.codes, index, false) - static_cast<float>(weight.implied_zero);
    if (weight.zeros) {
      value -= zeros.number(weight, *weight.zeros, in_block,
                            weight.zero_kind == QuantizedWeight::Zeros::kLessOne);
    }
    append(out, dtype, value * scale);
  });
}

const std::vector<float>& ScalarCodec::factors_of_row(const EncodedWeight& recipe, Dims index) {
  constexpr size_t kMostRows = 256;
  const CatalogTensor& input = recipe.input;
  const int rows = index.size() - 2;
  index[rows] -= index[rows] % kFp8Block;
  index.back() = 0;
  const int64_t first = dot(index, Layout::contiguous(input.shape).strides());
  const std::pair key(recipe.found.get(), first);
  if (const auto known = factors_.find(key); known != factors_.end()) return known->second;
  if (factors_.size() == kMostRows) factors_.clear();
  const int64_t width = input.shape.back();
  std::vector<float> most(ceil_div(width, kFp8Block));
  std::vector<std::byte> row(width * itemsize(input.dtype));
  for (int64_t r = 0; r < std::min(kFp8Block, input.shape[rows] - index[rows]); ++r) {
    read_(input, {first + r * width, first + (r + 1) * width}, row.data());
    for (int64_t i = 0; i < width; ++i) {
      const float value = value_of(input.dtype, &row[i * itemsize(input.dtype)]);
      most[i / kFp8Block] = std::max(most[i / kFp8Block], std::abs(value));
    }
  }
  for (float& own : most) own = own == 0 ? 1 : 1 / std::max(own, kLeastMagnitude) * kLargestCode;
  return factors_[key] = std::move(most);
}

void ScalarCodec::encode(const EncodedWeight& recipe, const Box& box, std::byte* out) {
  Box rows = box;
  rows.shape.back() = 1;
  const DType dtype = recipe.input.dtype;
  for_each_index(rows, [&](Dims index) {
    const Interval columns{index.back(), index.back() + box.shape.back()};
    if (recipe.gives_scales) {
      index[index.size() - 2] *= kFp8Block;
      const std::vector<float>& factors = factors_of_row(recipe, index);
      for (int64_t i = columns.begin; i < columns.end; ++i) {
        append(out, DType::kFloat32, 1 / factors[i]);
      }
      return;
    }
    const std::vector<float>& factors = factors_of_row(recipe, index);
    Box row{index, Dims::filled(index.size(), 1)};
    row.shape.back() = columns.size();
    const Elements values = fetch(recipe.input, row);
    for (int64_t i = 0; i < columns.size(); ++i) {
      append(out, DType::kFloat8E4M3FN,
             value_of(dtype, &values.bytes[i * itemsize(dtype)]) *
                 factors[(columns.begin + i) / kFp8Block]);
    }
  });
}

void ScalarCodec::compute(const Computed& computed, const Box& box, std::byte* out) {
  if (const auto* const decoded = std::get_if<DecodedWeight>(&computed.recipe)) {
    return decode(*decoded, box, computed.dtype, out);
  }
  if (const auto* const encoded = std::get_if<EncodedWeight>(&computed.recipe)) {
    return encode(*encoded, box, out);
  }
  const int64_t size = itemsize(computed.dtype);
  for (int64_t i = 0; i < product(box.shape); ++i) {
    std::memcpy(out + i * size, std::get<ElementBytes>(computed.recipe).data(), size);
  }
}

}  // namespace restride::checkpoint
