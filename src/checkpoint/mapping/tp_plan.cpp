#include "checkpoint/mapping/tp_plan.h"

#include <algorithm>
#include <bit>

#include "checkpoint/mapping/block_cuts.h"
#include "checkpoint/models/language_model.h"
#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/recoding.h"
#include "core/arithmetic.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

using Adapter = TensorName::Adapter;

using Coverage = TpRequest::Coverage;

/// A stored tensor, or a quantized weight as it would be dequantized.
struct RuledTensor {
  const std::string& stored;
  Dims shape;
  bool is_floating;
  const QuantizedWeight* quantized = nullptr;
  TensorName name{stored};
  const CutRule* rule = nullptr;
  std::optional<TpSplit> split{};
  /// It is replicated without a rule, as a vision tower is.
  bool is_exempt = false;

  /// It belongs to another tensor, whose cut it takes.
  bool follows() const { return !name.state.empty() || name.adapter != Adapter::kNone; }
  bool is_scalar() const { return shape.size() <= 1 && product(shape) == 1; }
};

/// The earlier of two rules.
const CutRule* first_of(const CutRule* a, const CutRule* b) {
  return a == nullptr || (b != nullptr && b < a) ? b : a;
}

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
  SplitPlanner(const TpRequest& request, const Rules& rules)
      : request_(request),
        config_(request.config),
        rules_(rules),
        counts_(config_),
        language_(request.catalog, config_),
        weights_(find_quantized_weights(request.catalog, config_)) {}

  TpPlan run() && {
    list_tensors();
    for (RuledTensor& own : tensors_) {
      if (!own.follows()) apply_rule(own);
    }
    for (RuledTensor& own : tensors_) {
      if (own.follows()) follow(own);
    }
    std::vector<WeightCut> cuts;
    for (RuledTensor& own : tensors_) {
      if (own.split) cuts.push_back({&own.stored, &*own.split, own.quantized});
    }
    TpPlan plan{align_to_blocks(cuts, request_)};
    for (const RuledTensor& own : tensors_) {
      if (const RuledTensor* weight = weight_beside(own)) check_pair(*weight, own);
      if (own.quantized != nullptr) check_fields(own, plan.splits);
      if (own.split && own.quantized == nullptr) plan.splits.emplace(own.stored, *own.split);
      if (own.rule != nullptr) plan.served[own.rule].push_back(own.stored);
    }
    check_layers();
    check_widths();
    return plan;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause, std::string_view remedy) const {
    rules_.refuse(cause, remedy);
  }

  [[noreturn]] void refuse_unmatched(const RuledTensor& cut, const RuledTensor& left) const {
    refuse(fmt::format("tensor {} is cut, and no rule matches {} of shape {} in the same layer",
                       quote(cut.stored), quote(left.stored), to_string(left.shape)),
           R"(add a rule that cuts it, or one with "dim": null to replicate it)");
  }

  void list_tensors() {
    if (request_.coverage != Coverage::kBlocks) check_quantization();
    const std::set<std::string> fields = stored_names(weights_);
    tensors_.reserve(request_.catalog.tensors.size());
    for (const auto& [name, tensor] : request_.catalog.tensors) {
      if (!fields.contains(name))
        tensors_.push_back({name, tensor.shape, is_floating(tensor.dtype)});
    }
    for (const QuantizedWeight& weight : weights_) {
      tensors_.push_back({weight.name, weight.weight_shape(), true, &weight});
    }
    for (RuledTensor& own : tensors_) {
      if (own.follows()) {
        if (own.name.adapter != Adapter::kNone) adapters_.emplace(own.stored, &own);
        continue;
      }
      parameters_.emplace(own.name.parameter, &own);
      without_prefixes_.emplace(without_prefixes(own.name.parameter), &own);
    }
  }

  void check_quantization() const {
    refuse_unknown_codes(request_.catalog, config_, weights_,
                         "the built-in rules cannot cut its scales; use --to fsdp=N, or --rules "
                         "that cut each weight's scales with it");
  }

  /// The first rule for any of its names.
  const CutRule* find_rule(const RuledTensor& own, const Dims* shape) const {
    const CutRule* const rule = rules_.find_cut(own.name.parameter, shape, counts_);
    if (own.stored == own.name.parameter) return rule;
    const CutRule* const direct = rules_.find_cut(own.stored, &own.shape, counts_);
    return direct != nullptr && !direct->is_built_in ? first_of(rule, direct) : rule;
  }

  /// Gives whether there is anything to cut.
  bool take_rule(RuledTensor& own, const CutRule* rule) const {
    own.is_exempt = ((rule == nullptr || rule->is_built_in) && language_.excludes(own.stored)) ||
                    (request_.skips_experts && rules_.is_of_experts(own.name.parameter));
    own.rule = own.is_exempt ? nullptr : rule;
    if (own.rule == nullptr || !rule->dim) return false;
    if (rule->is_built_in && is_in_tower(own.stored) && !layer_of(own.stored).empty()) {
      refuse(fmt::format("tensor {} is not the language model's", quote(own.stored)),
             "give it a rule");
    }
    if (rule->is_built_in && request_.rearranged.contains(own.stored)) {
      refuse(fmt::format("tensor {} has been rearranged, so no built-in rule can cut it",
                         quote(own.stored)),
             "give it a rule");
    }
    return true;
  }

  void cut(RuledTensor& own, int64_t dim) const {
    own.split = rules_.split_of(*own.rule, dim, own.stored, own.shape, counts_);
  }

  void apply_rule(RuledTensor& own) const {
    // A user's rule for the codes, by their own name, counts their own dimensions.
    const CutRule* const of_codes = own.quantized ? own_rule_of(own.quantized->codes) : nullptr;
    const CutRule* const rule = first_of(find_rule(own, &own.shape), of_codes);
    if (!take_rule(own, rule)) return;
    const bool is_stored = rule == of_codes && own.stored != own.quantized->codes.name;
    cut(own, is_stored ? weight_dim(own, *rule->dim) : *rule->dim);
    check_head_size(own);
  }

  const CutRule* own_rule_of(const QuantizedField& field) const {
    if (rules_.is_built_in()) return nullptr;
    const CutRule* const rule = rules_.find_cut(field.name, &field.tensor.shape, counts_);
    return rule != nullptr && !rule->is_built_in ? rule : nullptr;
  }

  int64_t weight_dim(const RuledTensor& own, int64_t stored_dim) const {
    const QuantizedField& codes = own.quantized->codes;
    for (int d = 0; d < own.shape.size(); ++d) {
      const int dim = codes.axes[d].dim;
      if (dim == stored_dim || dim == stored_dim + codes.tensor.shape.size()) {
        return own.quantized->swapped(d);
      }
    }
    refuse(fmt::format("tensor {} cannot be cut along dimension {}", quote(codes.name), stored_dim),
           "choose that of its inputs or its outputs");
  }

  /// Scales go with their weight, unless an earlier rule names them and says otherwise.
  void check_fields(const RuledTensor& own, const TpSplits& splits) const {
    for (const QuantizedField* field : own.quantized->fields()) {
      const CutRule* const rule = own_rule_of(*field);
      if (rule == nullptr || first_of(own.rule, rule) == own.rule ||
          (own.quantized->groups && field == &*own.quantized->groups)) {
        continue;
      }
      const auto split = splits.find(field->name);
      const int64_t ndim = field->tensor.shape.size();
      if (split == splits.end() ? !rule->dim
                                : rule->dim && (*rule->dim + ndim) % ndim == split->second.dim) {
        continue;
      }
      refuse(fmt::format("{} does not cut tensor {} as its weight {} needs", rule->label,
                         quote(field->name), quote(own.quantized->codes.name)),
             "cut both alike, or leave that rule out");
    }
  }

  void check_head_size(const RuledTensor& own) const {
    if (!own.split || !own.rule->has_attention_heads || own.rule->has_any_head_size) return;
    const std::optional<int64_t> expected = counts_.head_size(own.name.parameter);
    const int64_t found = own.split->head_size;
    if (!expected || found == *expected) return;
    // Users' rules also cut scales, packed codes, several vectors to a head, and latent attention.
    if (!own.rule->is_built_in &&
        (leaf_of(own.name.parameter) != "weight" || !own.is_floating || found == 1 ||
         found % *expected == 0 || config_.count({"v_head_dim"}))) {
      return;
    }
    refuse(fmt::format("tensor {} would be cut into heads of {}, and the config's have {}",
                       quote(own.stored), found, *expected),
           R"(give its real number of "heads")");
  }

  /// The dimension of a LoRA factor that stands for `dim` of its weight, if it has one.
  std::optional<int64_t> adapter_dim(const RuledTensor& own, int64_t dim) const {
    const Adapter adapter = own.name.adapter;
    const bool is_first = dim == 0 || dim == -2;
    if (adapter == Adapter::kTokens) return is_first ? std::optional(1) : std::nullopt;
    if (adapter == Adapter::kChannels) return is_first ? std::nullopt : std::optional(0);
    // GPT-2 stores its layers' weights as [inputs, outputs].
    const bool is_transposed = config_.model_type() == "gpt2" && !layer_of(own.stored).empty();
    const bool cuts_outputs = is_first != is_transposed;
    if (cuts_outputs != (adapter == Adapter::kOutput)) return std::nullopt;
    return cuts_outputs ? 0 : 1;
  }

  /// PEFT's names do not say which of a module's stacked weights a pair of factors adapts, but
  /// their shapes do. The factor on the side of the experts' units is cut.
  void follow_stacked_adapter(RuledTensor& own) const {
    const auto factor = [&](char letter) {
      std::string name = own.stored;
      name[name.rfind("lora_") + 5] = letter;
      const auto found = adapters_.find(name);
      return found != adapters_.end() && found->second->shape.size() == 2 ? found->second : nullptr;
    };
    const RuledTensor* const a = factor('A');
    const RuledTensor* const b = factor('B');
    if (a == nullptr || b == nullptr) return;
    const int64_t width =
        config_.count({"moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"})
            .value_or(0);
    const std::optional<int64_t> hidden = config_.hidden_size();
    const bool cuts_a = a->shape[1] != hidden || (b->shape[0] == hidden && width == hidden);
    const int64_t units = cuts_a ? a->shape[1] : b->shape[0];
    const std::string weight = fmt::format("{}.{}", parent_of(own.name.parameter),
                                           units == width ? "down_proj" : "gate_up_proj");
    if (!take_rule(own, rules_.find_cut(weight, nullptr, counts_))) return;
    if (units != width && units != 2 * width) {
      refuse(fmt::format("tensor {} adapts experts of {} units, and the config's have {}",
                         quote(own.stored), units, width),
             "give it a rule");
    }
    if (cuts_a == (own.name.adapter == Adapter::kInput)) cut(own, cuts_a ? 1 : 0);
  }

  void follow(RuledTensor& own) const {
    if (own.is_scalar()) return;
    const auto found = without_prefixes_.find(without_prefixes(own.name.parameter));
    const RuledTensor* const weight = found != without_prefixes_.end() ? found->second : nullptr;
    const CutRule* const rule = find_rule(own, weight != nullptr ? &weight->shape : nullptr);
    if (rule != nullptr && !rule->is_built_in &&
        rule != rules_.find_cut(own.name.parameter, nullptr, counts_)) {
      if (take_rule(own, rule)) cut(own, *rule->dim);
      return;
    }
    if (own.name.adapter != Adapter::kNone && own.name.parameter.ends_with(".experts.weight")) {
      return follow_stacked_adapter(own);
    }
    if (rule == nullptr && parse_int(without_prefixes(own.name.parameter))) {
      refuse(fmt::format("tensor {} is optimizer state that does not name its parameter",
                         quote(own.stored)),
             "save it with names, as get_state_dict does, or give it a rule");
    }
    std::optional<int64_t> dim = take_rule(own, rule) ? rule->dim : std::nullopt;
    if (dim && own.name.adapter != Adapter::kNone) dim = adapter_dim(own, *dim);
    if (!dim) return;
    const Dims& shape = own.shape;
    const bool is_alike = weight == nullptr || own.name.adapter != Adapter::kNone ||
                          weight->shape.size() == shape.size();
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
      if (found != parameters_.end() && found->second != &own && found->second->shape.size() > 1) {
        return found->second;
      }
    }
    return nullptr;
  }

  void check_pair(const RuledTensor& weight, const RuledTensor& own) const {
    if (!weight.split && !own.split) return;
    const Dims& shape = own.shape;
    const bool is_alike = shape.size() == weight.shape.size();
    if (own.split) {
      if (!weight.split && !weight.rule) refuse_unmatched(own, weight);
      const bool is_bias_of_sum =
          weight.split && weight.quantized != nullptr && shape.size() == 1 &&
          weight.stored != weight.quantized->codes.name && weight.split->dim != 0;
      if (!weight.split || is_bias_of_sum || (is_alike && own.split->dim != weight.split->dim)) {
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
      const bool is_square = weight.shape[0] == weight.shape[1];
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
    for (int64_t rank = 0; rank < request_.tp; ++rank) {
      const plan::IndexSet blocks = coarse.indices(request_.tp, rank);
      plan::IndexSet covered;
      for (const Interval run : blocks.intervals()) {
        covered.append({run.begin * block, std::min(run.end * block, fine.extent())});
      }
      if (covered == fine.indices(request_.tp, rank)) continue;
      refuse(
          fmt::format("tp={} would cut tensor {} and {} at different places, with {} blocks of {}",
                      request_.tp, quote(weight.stored), quote(own.stored), coarse.extent(), block),
          R"(choose a tp that divides the blocks, or give both rules the same "heads")");
    }
  }

  void check_layers() const {
    const Coverage coverage = request_.coverage;
    const bool by_layer = coverage == Coverage::kLayers || coverage == Coverage::kEverything;
    const auto unit_of = [&](const RuledTensor& own) {
      return by_layer ? layer_of(own.name.parameter) : block_of(own.name.parameter);
    };
    std::map<std::string_view, const RuledTensor*> cut_in;
    std::multimap<std::string_view, const RuledTensor*> by_heads;
    for (const RuledTensor& own : tensors_) {
      if (!own.split || unit_of(own).empty()) continue;
      cut_in.emplace(unit_of(own), &own);
      if (own.rule->is_built_in && own.rule->has_attention_heads) {
        by_heads.emplace(block_of(own.name.parameter), &own);
      }
    }
    for (const RuledTensor& own : tensors_) {
      if (own.rule || own.is_exempt || own.is_scalar() || weight_beside(own) != nullptr) continue;
      const Dims& shape = own.shape;
      const std::string_view name = own.name.parameter;
      if (coverage == Coverage::kEverything && (request_.is_even || !unit_of(own).empty())) {
        refuse(fmt::format("no rule matches tensor {}", quote(own.stored)), "");
      }
      auto cut = cut_in.find(unit_of(own));
      if (coverage == Coverage::kOffered && cut == cut_in.end()) cut = cut_in.find(parent_of(name));
      if ((shape.size() > 1 || coverage == Coverage::kOffered) && cut != cut_in.end()) {
        refuse_unmatched(*cut->second, own);
      }
      if (shape.size() != 1 || own.follows()) continue;
      // A vector with an entry for each head or channel, such as attention sinks.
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

  /// An MLP whose matrices differ in width has parts fused that the built-in rules do not know of.
  void check_widths() const {
    std::map<std::string_view, const RuledTensor*> first_in;
    for (const RuledTensor& own : tensors_) {
      if (!own.split || !own.rule->is_built_in || !own.rule->segments.empty() ||
          own.shape.size() != 2 || leaf_of(own.name.parameter) != "weight" ||
          block_of(own.name.parameter).empty()) {
        continue;
      }
      const RuledTensor& first =
          *first_in.emplace(block_of(own.name.parameter), &own).first->second;
      if (first.split->segments[0].heads == own.split->segments[0].heads) continue;
      refuse(fmt::format("tensor {} would be cut in {} units, and {} in {}", quote(own.stored),
                         own.split->segments[0].heads, quote(first.stored),
                         first.split->segments[0].heads),
             R"(give the fused one its "segments")");
    }
    // A matrix as wide as the MLP around it is no router, whatever it is called.
    for (const RuledTensor& own : tensors_) {
      if (own.rule == nullptr || !own.rule->is_built_in || own.rule->dim || own.shape.size() != 2) {
        continue;
      }
      const auto first = first_in.find(block_of(own.name.parameter));
      if (first != first_in.end() && first->second->split->segments[0].heads == own.shape[0]) {
        refuse_unmatched(*first->second, own);
      }
    }
  }

  const TpRequest& request_;
  const ModelConfig& config_;
  const Rules& rules_;
  Counts counts_;
  LanguageModel language_;
  std::vector<QuantizedWeight> weights_;
  std::vector<RuledTensor> tensors_;
  std::map<std::string_view, const RuledTensor*> parameters_;
  std::map<std::string_view, const RuledTensor*> without_prefixes_;
  std::map<std::string_view, const RuledTensor*> adapters_;
};

}  // namespace

TpPlan plan_splits(const TpRequest& request, const Rules& rules) {
  return SplitPlanner(request, rules).run();
}

}  // namespace restride::checkpoint
