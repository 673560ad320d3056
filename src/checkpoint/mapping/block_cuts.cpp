#include "checkpoint/mapping/block_cuts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {
namespace {

class BlockAligner {
 public:
  BlockAligner(std::span<const WeightCut> cuts, const TpRequest& request)
      : cuts_(cuts), request_(request) {
    for (const WeightCut& cut : cuts) blocks_.push_back(cut.quantized ? block_of(cut) : 1);
  }

  TpSplits run() && {
    keep_blocks_together();
    for (size_t i = 0; i < cuts_.size(); ++i) {
      if (blocks_[i] > 1 || request_.is_even) {
        distinct_.try_emplace({*cuts_[i].split, blocks_[i]}, cuts_[i].name);
      }
    }
    for (const auto& [cut, name] : distinct_) {
      if (!works(cut.first, cut.second, request_.tp)) refuse(*name, cut.first, cut.second);
    }
    return fields_splits();
  }

 private:
  /// With reordered groups, any input may be in any group, so each rank needs all the scales.
  std::vector<const QuantizedField*> cut_fields(const WeightCut& cut) {
    const QuantizedWeight& weight = *cut.quantized;
    const int dim = weight.swapped(cut.split->dim);
    if (dim == weight.group_dim && !read_reordered_groups(request_.catalog, weight).empty()) {
      return {&weight.codes, &*weight.groups};
    }
    std::vector<const QuantizedField*> fields = weight.fields();
    std::erase_if(fields, [&](const QuantizedField* field) { return field->axes[dim].dim < 0; });
    return fields;
  }

  int64_t block_of(const WeightCut& cut) {
    int64_t block = 1;
    for (const QuantizedField* field : fields_[&cut] = cut_fields(cut)) {
      block = std::lcm(block, field->axes[cut.quantized->swapped(cut.split->dim)].values);
    }
    return block;
  }

  /// Tensors of one layer that divide as many units must divide them alike, as the rows of up_proj
  /// and the columns of down_proj do.
  void keep_blocks_together() {
    if (fields_.empty()) return;
    using Key = std::pair<std::string, int64_t>;
    const auto key_of = [](const WeightCut& cut, const TpSplit::Segment& segment) {
      const std::string parameter = TensorName(*cut.name).parameter;
      return Key(layer_of(without_prefixes(parameter)), segment.units());
    };
    std::map<Key, int64_t> together;
    for (size_t i = 0; i < cuts_.size(); ++i) {
      for (const TpSplit::Segment& segment : cuts_[i].split->segments) {
        const int64_t unit = segment.heads / segment.units() * cuts_[i].split->head_size;
        int64_t& count = together.try_emplace(key_of(cuts_[i], segment), 1).first->second;
        count = std::lcm(count, blocks_[i] / std::gcd(blocks_[i], unit));
      }
    }
    for (const WeightCut& cut : cuts_) {
      for (TpSplit::Segment& segment : cut.split->segments) {
        segment.together = together.at(key_of(cut, segment));
      }
    }
  }

  bool works(const TpSplit& split, int64_t block, int64_t tp) const {
    if (tp == 1) return true;
    if (request_.is_even && !split.is_even(tp)) return false;
    // Keeping blocks whole must not leave fewer of them than ranks.
    return split.is_aligned(tp, block, request_.is_even) &&
           std::ranges::all_of(split.segments, [&](const TpSplit::Segment& segment) {
             return segment.together == 1 || ceil_div(segment.units(), segment.together) >= tp;
           });
  }

  [[noreturn]] void refuse(const std::string& name, const TpSplit& split, int64_t block) const {
    constexpr int64_t kLargestOffered = 64;
    std::vector<int64_t> sizes;
    for (int64_t tp = 1; tp <= kLargestOffered; ++tp) {
      if (std::ranges::all_of(distinct_, [&](const auto& entry) {
            return works(entry.first.first, entry.first.second, tp);
          })) {
        sizes.push_back(tp);
      }
    }
    const std::string heads =
        split.head_size > 1 ? fmt::format(" in {} heads", split.heads()) : std::string();
    fail("tp={} cannot cut tensor {}, with {} indices{} in dimension {}, into {}; tp can be {}{}",
         request_.tp, quote(name), split.extent(), heads, split.dim,
         block == 1 ? "equal parts"
                    : fmt::format("{}whole blocks of {}", request_.is_even ? "equal parts of " : "",
                                  block),
         fmt::join(sizes, ", "), block == 1 ? "" : ", or any size without quantization");
  }

  TpSplits fields_splits() const {
    TpSplits splits;
    for (const auto& [cut, fields] : fields_) {
      for (const QuantizedField* field : fields) {
        const FieldAxis axis = field->axes[cut->quantized->swapped(cut->split->dim)];
        TpSplit& split = splits[field->name] = *cut->split;
        split.dim = axis.dim;
        split.ratio = {axis.values, axis.units, field->tensor.shape[axis.dim]};
      }
    }
    return splits;
  }

  std::span<const WeightCut> cuts_;
  const TpRequest& request_;
  /// What each cut must be a multiple of.
  std::vector<int64_t> blocks_;
  std::map<const WeightCut*, std::vector<const QuantizedField*>> fields_;
  std::map<std::pair<TpSplit, int64_t>, const std::string*> distinct_;
};

}  // namespace

TpSplits align_to_blocks(std::span<const WeightCut> cuts, const TpRequest& request) {
  return BlockAligner(cuts, request).run();
}

}  // namespace restride::checkpoint
