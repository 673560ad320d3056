#include "checkpoint/mapping/tp_plan.h"

#include <algorithm>
#include <bit>

#include "checkpoint/models/families.h"
#include "checkpoint/models/quantized.h"
#include "checkpoint/models/tensor_name.h"
#include "core/arithmetic.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

using Adapter = TensorName::Adapter;

struct RuledTensor {
  const std::string& stored;
  const CatalogTensor& tensor;
  TensorName name;
  std::optional<size_t> rule{};
  std::optional<TpSplit> split{};

  /// It belongs to another tensor, whose cut it takes.
  bool follows() const { return !name.state.empty() || name.adapter != Adapter::kNone; }
  bool is_scalar() const { return tensor.shape.size() <= 1 && product(tensor.shape) == 1; }
};

/// The attention or the MLP that a parameter is in, or "" outside the numbered layers.
std::string_view block_of(std::string_view parameter) {
  std::string_view block = parent_of(parameter);
  if (leaf_of(block) != "experts") block = parent_of(block);  // stacked experts are no modules
  // BERT spreads each block over two modules.
  if (is_one_of(leaf_of(block), {"self", "output", "intermediate"})) block = parent_of(block);
  return layer_of(block).empty() ? "" : block;
}

class SplitPlanner {
 public:
  /// Nobody has chosen rules that are `built_in` for this model, so they must explain all of a
  /// layer. A user's may leave its attention or its MLP whole.
  SplitPlanner(const Catalog& source, const ModelConfig& config, const TpRules& rules, int64_t tp,
               bool built_in)
      : config_(config), rules_(rules), tp_(tp), built_in_(built_in) {
    tensors_.reserve(source.tensors.size());
    for (const auto& [stored, tensor] : source.tensors) {
      RuledTensor& own = tensors_.emplace_back(RuledTensor{stored, tensor, TensorName(stored)});
      if (own.follows()) continue;
      parameters_.emplace(own.name.parameter, &own);
      without_prefixes_.emplace(without_prefixes(own.name.parameter), &own);
    }
    for (RuledTensor& own : tensors_) {
      if (!own.follows()) apply_rule(own);
    }
    for (RuledTensor& own : tensors_) {
      if (own.follows()) follow(own);
    }
    for (const RuledTensor& own : tensors_) {
      if (const RuledTensor* weight = weight_beside(own)) check_pair(*weight, own);
    }
    check_layers();
  }

  TpSplits splits() const {
    TpSplits result;
    for (const RuledTensor& own : tensors_) {
      if (own.split) result.emplace(own.stored, *own.split);
    }
    return result;
  }

  std::set<size_t> rules_used() const {
    std::set<size_t> used;
    for (const RuledTensor& own : tensors_) {
      if (own.rule) used.insert(*own.rule);
    }
    return used;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause, std::string_view remedy) const {
    if (!built_in_) bad_file(rules_.path(), "{}; {}", cause, remedy);
    bad_file(config_.path(),
             "the built-in rules do not fit this model: {}; use --rules or --to fsdp=N", cause);
  }

  [[noreturn]] void refuse_unmatched(const RuledTensor& cut, const RuledTensor& left) const {
    refuse(fmt::format("tensor {} is cut, and no rule matches {} of shape {} in the same layer",
                       quote(cut.stored), quote(left.stored), to_string(left.tensor.shape)),
           R"(add a rule that cuts it, or one with "dim": null to replicate it)");
  }

  void cut(RuledTensor& own, int64_t dim) const {
    own.split = rules_.split_of(*own.rule, dim, own.stored, own.tensor.shape, config_);
  }

  void apply_rule(RuledTensor& own) const {
    own.rule = rules_.find(own.name.parameter);
    if (own.stored != own.name.parameter) {
      const std::optional<size_t> direct = rules_.find(own.stored);
      if (direct && (!own.rule || *direct < *own.rule)) own.rule = direct;
    }
    if (!own.rule || !rules_.dim_of(*own.rule)) return;
    if (built_in_ && matches_any(own.stored, {"*vision*", "*visual*", "*audio*"})) {
      refuse(fmt::format("tensor {} is not the language model's", quote(own.stored)), "");
    }
    cut(own, *rules_.dim_of(*own.rule));
    check_head_size(own);
  }

  void check_head_size(const RuledTensor& own) const {
    const std::optional<int64_t> expected = config_.head_size();
    if (!own.split || !expected || !rules_.counts_attention_heads(*own.rule)) return;
    const int64_t found = own.split->head_size;
    // Users' rules also cut scales, packed codes, several vectors to a head, and latent attention.
    const bool may_differ =
        !built_in_ && (leaf_of(own.name.parameter) != "weight" || !is_floating(own.tensor.dtype) ||
                       found == 1 || found % *expected == 0 || config_.count({"v_head_dim"}));
    if (found == *expected || may_differ) return;
    refuse(fmt::format("tensor {} would be cut into heads of {}, and the config's have {}",
                       quote(own.stored), found, *expected),
           R"(give its real number of "heads")");
  }

  /// The dimension of a LoRA factor that stands for `dim` of its weight, if it has one.
  std::optional<int64_t> adapter_dim(const RuledTensor& own, int64_t dim) const {
    // GPT-2 stores its layers' weights as [inputs, outputs].
    const bool is_transposed = config_.model_type() == "gpt2" && !layer_of(own.stored).empty();
    const bool cuts_outputs = (dim == 0 || dim == -2) != is_transposed;
    if (cuts_outputs != (own.name.adapter == Adapter::kOutput)) return std::nullopt;
    return cuts_outputs ? 0 : 1;
  }

  void follow(RuledTensor& own) const {
    if (own.is_scalar()) return;
    own.rule = rules_.find(own.name.parameter);
    if (const std::optional<size_t> direct = rules_.find(own.stored);
        direct && (!own.rule || *direct < *own.rule)) {
      own.rule = direct;
      if (rules_.dim_of(*direct)) cut(own, *rules_.dim_of(*direct));
      return;
    }
    if (!own.rule && parse_int(without_prefixes(own.name.parameter))) {
      refuse(fmt::format("tensor {} is optimizer state that does not name its parameter",
                         quote(own.stored)),
             "save it with names, as get_state_dict does, or give it a rule");
    }
    std::optional<int64_t> dim = own.rule ? rules_.dim_of(*own.rule) : std::nullopt;
    if (dim && own.name.adapter != Adapter::kNone) dim = adapter_dim(own, *dim);
    if (!dim) return;
    const Dims& shape = own.tensor.shape;
    const auto found = without_prefixes_.find(without_prefixes(own.name.parameter));
    const RuledTensor* const weight = found != without_prefixes_.end() ? found->second : nullptr;
    const bool is_alike = weight == nullptr || own.name.adapter != Adapter::kNone ||
                          weight->tensor.shape.size() == shape.size();
    const bool has_dim = -shape.size() <= *dim && *dim < shape.size();
    // A factored state, such as Adafactor's, has been summed over some dimensions.
    if (is_alike && has_dim && shape[wrap_dim("rule", *dim, shape.size())] == 1) return;
    if (is_alike) cut(own, *dim);
    if (weight != nullptr && weight->split &&
        (!own.split || own.split->extent() != weight->split->extent())) {
      refuse(fmt::format("tensor {} of shape {} cannot be cut as {} is", quote(own.stored),
                         to_string(shape), quote(weight->stored)),
             "give it a rule of its own, before that one's");
    }
  }

  /// The weight whose bias, scales or zero points these are.
  const RuledTensor* weight_beside(const RuledTensor& own) const {
    if (own.follows() || own.is_scalar()) return nullptr;
    const std::string& name = own.name.parameter;
    const std::string module(name.substr(0, name.size() - leaf_of(name).size()));
    const std::string stacked = name.substr(0, name.rfind("_scale"));
    for (const std::string& other : {module + "weight", module + "qweight",
                                     module + "weight_packed", stacked, stacked + "_blocks"}) {
      const auto found = parameters_.find(other);
      if (found != parameters_.end() && found->second != &own &&
          found->second->tensor.shape.size() > 1) {
        return found->second;
      }
    }
    return nullptr;
  }

  void check_pair(const RuledTensor& weight, const RuledTensor& own) const {
    if (!weight.split && !own.split) return;
    const Dims& shape = own.tensor.shape;
    const bool is_alike = shape.size() == weight.tensor.shape.size();
    if (own.split) {
      if (!weight.split && !weight.rule) refuse_unmatched(own, weight);
      if (!weight.split || (is_alike && own.split->dim != weight.split->dim)) {
        refuse(fmt::format("tensor {} is cut along a dimension that its weight {} is not",
                           quote(own.stored), quote(weight.stored)),
               "cut both alike");
      }
      return check_blocks(weight, own);
    }
    const int dim = weight.split->dim;
    if (is_alike && shape[dim] == 1) return;
    if (is_alike && own.rule) {
      refuse(fmt::format("tensor {} is cut, and its scales {} are not", quote(weight.stored),
                         quote(own.stored)),
             "cut both alike");
    }
    if (own.rule) return;
    if (leaf_of(own.name.parameter) == "bias" && shape.size() == 1) {
      // The bias of a layer that is cut by its inputs is added once, after the sum.
      const bool is_square = weight.tensor.shape[0] == weight.tensor.shape[1];
      const bool is_conv1d = leaf_of(parent_of(own.name.parameter)) == "c_proj";
      if (shape[0] != weight.split->extent() || (is_square && (dim != 0 || is_conv1d))) return;
    }
    refuse_unmatched(weight, own);
  }

  /// Each rank must get the scales of exactly its own blocks.
  void check_blocks(const RuledTensor& weight, const RuledTensor& own) const {
    const bool is_finer = own.split->extent() > weight.split->extent();
    const TpSplit& fine = is_finer ? *own.split : *weight.split;
    const TpSplit& coarse = is_finer ? *weight.split : *own.split;
    // Blocks are a power of two where they can be, and the last may be short: 192 is 128 and 64.
    int64_t block = ceil_div(fine.extent(), coarse.extent());
    const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(block)));
    if (ceil_div(fine.extent(), rounded) == coarse.extent()) block = rounded;
    for (int64_t rank = 0; rank < tp_; ++rank) {
      const plan::IndexSet blocks = coarse.indices(tp_, rank);
      plan::IndexSet covered;
      for (const Interval run : blocks.intervals()) {
        covered.append({run.begin * block, std::min(run.end * block, fine.extent())});
      }
      if (covered == fine.indices(tp_, rank)) continue;
      refuse(
          fmt::format("tp={} would cut tensor {} and {} at different places, with {} blocks of {}",
                      tp_, quote(weight.stored), quote(own.stored), coarse.extent(), block),
          R"(choose a tp that divides the blocks, or give both rules the same "heads")");
    }
  }

  void check_layers() const {
    const auto unit_of = [&](const RuledTensor& own) {
      return built_in_ ? layer_of(own.name.parameter) : block_of(own.name.parameter);
    };
    std::map<std::string_view, const RuledTensor*> cut_in;
    std::multimap<std::string_view, const RuledTensor*> by_heads;
    for (const RuledTensor& own : tensors_) {
      if (!own.split || unit_of(own).empty()) continue;
      cut_in.emplace(unit_of(own), &own);
      if (built_in_ && rules_.counts_attention_heads(*own.rule)) {
        by_heads.emplace(block_of(own.name.parameter), &own);
      }
    }
    for (const RuledTensor& own : tensors_) {
      if (own.rule || own.is_scalar() || weight_beside(own) != nullptr) continue;
      const Dims& shape = own.tensor.shape;
      const auto cut = cut_in.find(unit_of(own));
      if (shape.size() > 1 && cut != cut_in.end()) refuse_unmatched(*cut->second, own);
      if (shape.size() != 1 || own.follows()) continue;
      // A vector with an entry for each head or channel, such as attention sinks.
      const std::string_view name = own.name.parameter;
      for (const std::string_view block : {parent_of(name), block_of(name)}) {
        for (auto [entry, end] = by_heads.equal_range(block); entry != end; ++entry) {
          const TpSplit& split = *entry->second->split;
          if (shape[0] != split.head_size &&
              (shape[0] == split.heads() || shape[0] == split.extent())) {
            refuse_unmatched(*entry->second, own);
          }
        }
      }
    }
  }

  const ModelConfig& config_;
  const TpRules& rules_;
  int64_t tp_;
  bool built_in_;
  std::vector<RuledTensor> tensors_;
  std::map<std::string_view, const RuledTensor*> parameters_;
  std::map<std::string_view, const RuledTensor*> without_prefixes_;
};

/// The rules of the family that cuts most of the model's layers, and breaks none.
std::optional<std::string> rules_that_fit(const Catalog& source, const ModelConfig& config,
                                          int64_t tp) {
  std::optional<std::string> best;
  size_t most = 0;
  for (const Json& family : rule_families()) {
    const TpRules rules(family, config.path());
    try {
      const SplitPlanner planner(source, config, rules, tp, /*built_in=*/true);
      const TpSplits splits = planner.splits();
      const bool cuts_a_layer = std::ranges::any_of(splits, [](const auto& entry) {
        return !matches_any(entry.first, {"*embed*", "*wte*", "*lm_head*", "*predictions*"});
      });
      if (!cuts_a_layer || splits.size() <= most) continue;
      most = splits.size();
      best = rules.to_text(planner.rules_used());
    } catch (const ValueError&) {
      continue;  // this family does not fit
    }
  }
  return best;
}

}  // namespace

TpSplits plan_splits(const Catalog& source, const ModelConfig& config, const TpRules& rules,
                     int64_t tp) {
  return SplitPlanner(source, config, rules, tp, /*built_in=*/false).splits();
}

TpSplits plan_builtin_splits(const Catalog& source, const ModelConfig& config, int64_t tp) {
  if (const std::optional<std::string> name = find_quantized(source, config)) {
    bad_file(source.path_of(source.tensors.at(*name).pieces[0]),
             "is quantized (tensor {}), and the built-in rules do not cut scales; use --to fsdp=N, "
             "or --rules that cut each weight's scales with it",
             quote(*name));
  }
  const std::optional<Path> declaration = find_declared_quantization(config);
  if (const Json* family = rule_family_of(config); family != nullptr && !declaration) {
    const TpRules rules(*family, config.path());
    return SplitPlanner(source, config, rules, tp, /*built_in=*/true).splits();
  }
  std::string cause = path_exists(config.path()) ? "holds no JSON object, so the model has"
                                                 : "is missing, so the model has";
  if (declaration) {
    cause = "describes a quantized model, which has";
  } else if (config.exists()) {
    cause = fmt::format("model_type {} has", excerpt(member(config.json(), "model_type")));
  }
  const std::optional<std::string> sample = rules_that_fit(source, config, tp);
  bad_file(declaration.value_or(config.path()),
           "{} no built-in tensor-parallel rules; use --to fsdp=N, or --rules with a file {}",
           cause,
           sample ? "of these, which fit its names and shapes: " + *sample
                  : "as docs/checkpoints.md describes ('restride inspect' lists the tensors)");
}

}  // namespace restride::checkpoint
