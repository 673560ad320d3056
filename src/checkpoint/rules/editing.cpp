#include "checkpoint/rules/editing.h"

#include <algorithm>

#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/computed.h"
#include "checkpoint/rules/name_pattern.h"
#include "checkpoint/views.h"
#include "core/shape.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

/// A tensor on its way through an edit, with its scales if it has any.
struct Edited {
  std::string name;
  CatalogTensor values;
  std::optional<CatalogTensor> scales{};
  std::string suffix{};
  /// The values that share a scale along each dimension, or 0 for all of them.
  Dims block{};
  bool is_rearranged = false;
};

class Editor {
 public:
  Editor(Catalog& catalog, const Rules& rules, const Counts& counts, const Edit& edit,
         EditResult& result)
      : catalog_(catalog), rules_(rules), counts_(counts), edit_(edit), result_(result) {}

  void run() && {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : catalog_.tensors) {
      if (matches(name)) names.push_back(name);
    }
    if (!names.empty() && edit_.kind != Kind::kAdd) find_companions(names);
    if (edit_.kind == Kind::kFuse || edit_.kind == Kind::kStack) {
      gather(names);
    } else {
      for (const std::string& name : names) apply_to(name);
    }
    // Only now, so that one rule can pass names on from tensor to tensor.
    std::vector<std::string> made;
    for (Edited& own : made_) put(std::move(own), made);
    const std::string what = fmt::format("{} ({})", edit_.label, edit_.verb());
    if (names.empty()) {
      if (!rules_.is_built_in()) result_.notes.push_back(what + ": matched nothing");
      return;
    }
    note_tensors(result_.notes, what, names);
    if (!edit_.to.empty() && !made.empty()) note_tensors(result_.notes, "  it made", made);
  }

 private:
  using Kind = Edit::Kind;

  template <class... Args>
  [[noreturn]] void refuse(const Edited& own, fmt::format_string<Args...> format,
                           Args&&... args) const {
    rules_.refuse(fmt::format("{} cannot {} tensor {} of shape {}: {}", edit_.label, edit_.verb(),
                              quote(own.name), to_string(own.values.shape),
                              fmt::format(format, std::forward<Args>(args)...)));
  }

  bool matches(const std::string& name) const {
    return std::ranges::any_of(edit_.from, [&](const std::string& pattern) {
      return edit_.to.empty() ? matches_any(name, {pattern.c_str()})
                              : capture(pattern, name).has_value();
    });
  }

  bool changes_shapes() const { return edit_.kind != Kind::kRename && edit_.kind != Kind::kDrop; }

  /// Leaves in `names` no scales that will follow their weights.
  void find_companions(std::vector<std::string>& names) {
    if (changes_shapes()) catalog_.locate(catalog_.names(), {});
    const std::set<std::string> matched(names.begin(), names.end());
    std::set<std::string> following;
    for (QuantizedWeight& weight : find_quantized_weights(catalog_, counts_.config())) {
      const bool is_matched = matched.contains(weight.codes.name);
      const std::vector<std::string> all = weight.stored_names();
      const auto some = std::ranges::find_if(all, [&](auto& own) { return matched.contains(own); });
      if (changes_shapes() && some != all.end() && (!is_matched || !weight.has_plain_blocks())) {
        refuse({*some, catalog_.tensors.at(*some)},
               "it is part of a quantized weight, which this would tear apart; add --dtype bf16 to "
               "dequantize it first");
      }
      if (!is_matched) continue;
      if (changes_shapes()) following.insert(weight.scales.name);
      for (const std::string& own : all) {
        if (!matched.contains(own)) companions_.emplace(weight.codes.name, own);
      }
      weights_.emplace(weight.codes.name, std::move(weight));
    }
    std::erase_if(names, [&](const std::string& name) { return following.contains(name); });
  }

  Edited take(const std::string& name) {
    Edited own{name, std::move(catalog_.tensors.at(name))};
    catalog_.erase(name);
    own.is_rearranged = result_.rearranged.erase(name) > 0;
    if (const auto found = weights_.find(name); found != weights_.end() && changes_shapes()) {
      const QuantizedField& scales = found->second.scales;
      own.scales = scales.tensor;
      own.suffix = scales.name.substr(name.size());
      for (const FieldAxis axis : scales.axes) own.block.push_back(axis.dim < 0 ? 0 : axis.values);
      catalog_.erase(scales.name);
    }
    return own;
  }

  void put(Edited own, std::vector<std::string>& made) {
    if (own.scales) put({own.name + own.suffix, std::move(*own.scales)}, made);
    if (own.values.pieces.size() > 1 && changes_shapes() &&
        seen_.insert(own.values.regions()).second &&
        plan::find_cover(own.values.shape, own.values.regions()).too_fragmented) {
      refuse(own, "it would be in more than {} boxes; merge the shards first",
             plan::Cover::kMaxCells);
    }
    if (own.name.empty() || catalog_.tensors.contains(own.name)) {
      rules_.refuse(
          fmt::format("{} gives the name {} to a second tensor", edit_.label, quote(own.name)));
    }
    if (own.is_rearranged) result_.rearranged.insert(own.name);
    made.push_back(own.name);
    catalog_.tensors.emplace(std::move(own.name), std::move(own.values));
  }

  int dim_of(const Edited& own, int64_t dim, int more = 0) const {
    const int ndim = own.values.shape.size() + more;
    if (dim < -ndim || dim >= ndim) refuse(own, "it has no dimension {}", dim);
    return wrap_dim("rule", dim, ndim);
  }

  int64_t count(const Json& json, const Edited& own) const {
    return counts_.get(json, own.name, rules_.is_built_in());
  }

  /// The scales' index at which the values' `index` is a boundary between blocks.
  int64_t boundary(const Edited& own, int dim, int64_t index) const {
    if (index == 0) return 0;
    if (own.block[dim] == 0 || index % own.block[dim] != 0) {
      refuse(own, "index {} of dimension {} lies within a block{} that has one scale", index, dim,
             own.block[dim] == 0 ? "" : fmt::format(" of {}", own.block[dim]));
    }
    return index / own.block[dim];
  }

  Edited slice(const Edited& own, int dim, Interval range) const {
    Edited part{own.name,  sliced(catalog_, own.values, dim, range),
                {},        own.suffix,
                own.block, own.is_rearranged};
    if (!own.scales) return part;
    if (own.block[dim] == 0) {
      part.scales = own.scales;
      return part;
    }
    // A short last block is the only one that a part may end in.
    const bool is_last = range.end == own.values.shape[dim];
    part.scales = sliced(catalog_, *own.scales, dim,
                         {boundary(own, dim, range.begin),
                          is_last ? own.scales->shape[dim] : boundary(own, dim, range.end)});
    return part;
  }

  Edited join(std::vector<Edited> parts, int dim) const {
    Edited whole = parts[0];
    std::vector<CatalogTensor> values;
    std::vector<CatalogTensor> scales;
    int64_t extent = 0;
    for (Edited& part : parts) {
      check_alike(whole, part, dim);
      extent += part.values.shape[dim];
      if (extent > kMaxElements / std::max<int64_t>(product(part.values.shape), 1) *
                       std::max<int64_t>(part.values.shape[dim], 1)) {
        refuse(part, "the result would have 2^58 elements");
      }
      whole.is_rearranged = whole.is_rearranged || part.is_rearranged;
      if (part.scales && &part != &parts.back()) boundary(part, dim, part.values.shape[dim]);
      if (part.scales) scales.push_back(std::move(*part.scales));
      values.push_back(std::move(part.values));
    }
    whole.values = joined(catalog_, values, dim);
    if (whole.scales) whole.scales = joined(catalog_, scales, dim);
    return whole;
  }

  void check_alike(const Edited& first, const Edited& part, int dim) const {
    Dims shape = part.values.shape;
    if (shape.size() == first.values.shape.size()) shape[dim] = first.values.shape[dim];
    if (shape != first.values.shape || part.values.dtype != first.values.dtype) {
      refuse(part, "it is {}, and {} is {} of shape {}", to_string(part.values.dtype),
             quote(first.name), to_string(first.values.dtype), to_string(first.values.shape));
    }
    if (part.block != first.block || part.suffix != first.suffix ||
        (part.scales && part.scales->dtype != first.scales->dtype)) {
      refuse(part, "it is not quantized as {} is", quote(first.name));
    }
  }

  int64_t groups_of(const Edited& own) const {
    return edit_.groups.is_null() ? 1 : count(edit_.groups, own);
  }

  /// How long each part of a fused dimension is.
  std::vector<int64_t> part_sizes(const Edited& own, int64_t extent, size_t parts) const {
    std::vector<int64_t> sizes(parts, 1);
    int64_t total = 0;
    for (size_t i = 0; i < parts; ++i) {
      if (!edit_.sizes.empty()) sizes[i] = count(edit_.sizes[i], own);
      total = std::min(total + sizes[i], kMaxElements);
    }
    if (extent % total != 0) refuse(own, "{} does not divide into {} shares", extent, total);
    for (int64_t& size : sizes) size *= extent / total;
    return sizes;
  }

  void check_groups(const Edited& own, int64_t size, int64_t groups) const {
    constexpr int64_t kMaxGroups = 4096;
    if (groups > kMaxGroups) refuse(own, "it has {} groups; the limit is {}", groups, kMaxGroups);
    if (size % groups != 0)
      refuse(own, "a part of {} does not divide into {} groups", size, groups);
  }

  Edited fuse(std::vector<Edited> parts) const {
    const int dim = dim_of(parts[0], edit_.dim);
    int64_t extent = 0;
    for (const Edited& part : parts) {
      check_alike(parts[0], part, dim);
      extent += part.values.shape[dim];
    }
    if (!edit_.sizes.empty()) {
      const std::vector<int64_t> sizes = part_sizes(parts[0], extent, parts.size());
      for (size_t i = 0; i < parts.size(); ++i) {
        if (parts[i].values.shape[dim] == sizes[i]) continue;
        refuse(parts[i], R"(by "sizes", its share of {} is {})", extent, sizes[i]);
      }
    }
    const int64_t groups = groups_of(parts[0]);
    if (groups == 1) return join(std::move(parts), dim);
    std::vector<Edited> turns;
    for (int64_t group = 0; group < groups; ++group) {
      for (const Edited& part : parts) {
        check_groups(part, part.values.shape[dim], groups);
        turns.push_back(slice(part, dim, chunk(part.values.shape[dim], groups, group)));
      }
    }
    turns[0].is_rearranged = true;
    return join(std::move(turns), dim);
  }

  void split(const Edited& own, const Captures& captures) {
    const int dim = dim_of(own, edit_.dim);
    const int64_t extent = own.values.shape[dim];
    const int64_t groups = groups_of(own);
    const std::vector<int64_t> sizes = part_sizes(own, extent, edit_.to.size());
    int64_t first = 0;
    for (size_t i = 0; i < sizes.size(); ++i) {
      check_groups(own, sizes[i], groups);
      std::vector<Edited> turns;
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t begin = group * (extent / groups) + first;
        turns.push_back(slice(own, dim, {begin, begin + sizes[i] / groups}));
      }
      made_.push_back(join(std::move(turns), dim));
      made_.back().name = fill(edit_.to[i], captures);
      first += sizes[i] / groups;
    }
  }

  Edited stack(std::vector<Edited> parts) const {
    const int dim = dim_of(parts[0], edit_.dim, 1);
    if (parts[0].scales && dim > parts[0].block.size() - 2) {
      refuse(parts[0], "its blocks must stay in the last two dimensions");
    }
    const Dims shape = parts[0].values.shape;
    for (Edited& part : parts) {
      if (part.values.shape != shape) {
        refuse(part, "{} has shape {}", quote(parts[0].name), to_string(shape));
      }
      part.values = unsqueezed(catalog_, part.values, dim);
      if (!part.scales) continue;
      part.scales = unsqueezed(catalog_, *part.scales, dim);
      part.block.insert(dim, 1);
    }
    parts[0].is_rearranged = parts[0].is_rearranged || dim != 0;
    return join(std::move(parts), dim);
  }

  void unstack(const Edited& own, Captures captures) {
    constexpr int64_t kMaxParts = 1 << 16;
    const int dim = dim_of(own, edit_.dim);
    const int64_t count = own.values.shape[dim];
    if (count == 0 || count > kMaxParts) refuse(own, "it must have 1 to {} parts", kMaxParts);
    if (own.scales && dim >= own.block.size() - 2) {
      refuse(own, "its blocks must stay in the last two dimensions");
    }
    std::vector<CatalogTensor> values = unstacked(catalog_, own.values, dim);
    std::vector<CatalogTensor> scales;
    if (own.scales) scales = unstacked(catalog_, *own.scales, dim);
    captures.numbers.emplace_back();
    for (int64_t i = 0; i < count; ++i) {
      captures.numbers.back() = std::to_string(i);
      Edited& part = made_.emplace_back(fill(edit_.to[0], captures), std::move(values[i]));
      part.is_rearranged = own.is_rearranged;
      part.suffix = own.suffix;
      if (own.scales) part.scales = scales[own.block[dim] == 0 ? 0 : i];
    }
  }

  Edited transpose(Edited own) const {
    const int dim = dim_of(own, edit_.dim);
    const int other = dim_of(own, edit_.other_dim);
    own.values = transposed(catalog_, own.values, dim, other);
    own.is_rearranged = true;
    if (!own.scales) return own;
    if (own.block[dim] != own.block[other]) refuse(own, "its blocks are not square");
    own.scales = transposed(catalog_, *own.scales, dim, other);
    return own;
  }

  Edited resize(Edited own) const {
    const int dim = dim_of(own, edit_.dim);
    const int64_t extent = own.values.shape[dim];
    const int64_t size = edit_.size.is_null() ? 0 : count(edit_.size, own);
    if (extent < size) refuse(own, "it is shorter than {}", size);
    // Rows beyond `size` are an earlier padding.
    if (0 < size && size < extent) own = slice(own, dim, {0, size});
    Dims shape = own.values.shape;
    if (edit_.kind == Kind::kTrim || shape[dim] % edit_.multiple == 0) return own;
    if (own.scales) refuse(own, "it is quantized; add --dtype bf16 to dequantize it first");
    shape[dim] = round_up(shape[dim], edit_.multiple) - shape[dim];
    if (!try_numel(shape)) refuse(own, "the result would have 2^58 elements");
    Edited zeros{own.name,
                 add_computed(catalog_, {own.values.dtype, shape, ElementBytes()}, own.values)};
    return join({std::move(own), std::move(zeros)}, dim);
  }

  /// A quantized weight's other tensors follow it, unless the rule has names for them too.
  void rename_or_drop(const std::string& name) {
    const bool drops = edit_.kind == Kind::kDrop;
    const std::string other = drops ? "" : fill(edit_.to[0], *capture(edit_.from[0], name));
    const auto move = [&](const std::string& from, std::string to) {
      Edited own = take(from);
      own.name = std::move(to);
      drops ? result_.dropped.push_back(from) : made_.push_back(std::move(own));
    };
    move(name, other);
    for (auto [entry, end] = companions_.equal_range(name); entry != end; ++entry) {
      const std::string& own = entry->second;
      move(own, own.starts_with(name) ? other + own.substr(name.size())
                                      : fmt::format("{}.{}", parent_of(other), leaf_of(own)));
    }
  }

  void add_beside(const std::string& name) {
    const Computed constant{DType::kFloat32, {}, encode_element(DType::kFloat32, edit_.value)};
    const CatalogTensor tensor = add_computed(catalog_, constant, catalog_.tensors.at(name));
    for (const std::string& pattern : edit_.to) {
      made_.push_back({fill(pattern, *capture(edit_.from[0], name)), tensor});
    }
  }

  void apply_to(const std::string& name) {
    switch (edit_.kind) {
      case Kind::kAdd:
        return add_beside(name);
      case Kind::kSplit:
        return split(take(name), *capture(edit_.from[0], name));
      case Kind::kUnstack:
        return unstack(take(name), *capture(edit_.from[0], name));
      case Kind::kTranspose:
        return made_.push_back(transpose(take(name)));
      case Kind::kPad:
      case Kind::kTrim:
        return made_.push_back(resize(take(name)));
      default:
        return rename_or_drop(name);
    }
  }

  /// For the edits that make one tensor of several.
  void gather(const std::vector<std::string>& names) {
    std::map<Captures, std::map<int64_t, std::string>> wholes;
    for (const std::string& name : names) {
      int64_t place = 0;
      std::optional<Captures> captures;
      while (!(captures = capture(edit_.from[place], name))) ++place;
      if (edit_.kind == Kind::kStack) {
        place = parse_int(captures->numbers.back()).value_or(INT64_MAX);
        captures->numbers.pop_back();
      }
      if (!wholes[*captures].emplace(place, name).second) {
        refuse({name, catalog_.tensors.at(name)}, "another tensor has its number");
      }
    }
    for (const auto& [captures, members] : wholes) {
      const bool fuses = edit_.kind == Kind::kFuse;
      std::vector<Edited> parts;
      for (const auto& [place, name] : members) parts.push_back(take(name));
      for (int64_t i = 0; i < (fuses ? std::ssize(edit_.from) : std::ssize(members)); ++i) {
        if (members.contains(i)) continue;
        Captures numbered = captures;
        numbered.numbers.push_back(std::to_string(i));
        refuse(parts[0], "there is no {}", quote(fill(edit_.from[fuses ? i : 0], numbered)));
      }
      made_.push_back(fuses ? fuse(std::move(parts)) : stack(std::move(parts)));
      made_.back().name = fill(edit_.to[0], captures);
    }
  }

  Catalog& catalog_;
  const Rules& rules_;
  const Counts& counts_;
  const Edit& edit_;
  EditResult& result_;
  /// These two are by the name of the codes.
  std::map<std::string, QuantizedWeight> weights_;
  std::multimap<std::string, std::string> companions_;
  std::vector<Edited> made_;
  std::set<std::vector<const plan::Region*>> seen_;
};

}  // namespace

EditResult apply_edits(Catalog& catalog, const Rules& rules, const ModelConfig& config,
                       bool invert) {
  const Counts counts(config);
  EditResult result;
  for (const Edit& edit : invert ? rules.inverse_edits() : rules.edits()) {
    if (!edit.condition.is_null() && !counts.find(edit.condition, "")) continue;
    Editor(catalog, rules, counts, edit, result).run();
  }
  return result;
}

}  // namespace restride::checkpoint
