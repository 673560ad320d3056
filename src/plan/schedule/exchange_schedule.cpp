#include "plan/schedule/exchange_schedule.h"

#include <algorithm>
#include <map>

#include "core/numbers/dtype_traits.h"
#include "plan/schedule/rounds.h"
#include "plan/schedule/staging.h"

namespace restride::plan {
namespace {

int64_t bytes_written(std::span<const Move> moves) {
  int64_t total = 0;
  for (const Move& move : moves) total += Part{move.shape, move.dst}.size_bytes();
  return total;
}

int64_t end_of(const ByteRange& bytes) { return bytes.begin.offset_bytes + bytes.size_bytes; }

/// One message for each peer, which is the used part of its cell.
std::vector<Message> whole_cells(const std::vector<Message>& messages) {
  std::map<int, ByteRange> cells;
  for (const auto& [peer, last] : messages) cells[peer] = {{last.begin.buffer}, end_of(last)};
  std::vector<Message> result;
  result.reserve(cells.size());
  for (const auto& [peer, bytes] : cells) result.push_back({peer, bytes});
  return result;
}

class ExchangeScheduler {
 public:
  explicit ExchangeScheduler(const ExchangeOptions& options)
      : options_(options), cells_{options.num_tensors + 1} {}

  Schedule finish(Exchange exchange) {
    stage_inputs(exchange);
    if (exchange.empty()) exchange.emplace_back();
    for (const Phase& phase : exchange) {
      schedule_.phases.push_back({phase.is_shared, phase.peers, phase.native.has_value()});
      phase.native ? add_native(*phase.native) : add_rounds(phase);
    }
    schedule_.scratch = {{options_.place, scratch_bytes_}};
    return std::move(schedule_);
  }

 private:
  bool is_on_device() const { return !is_host(options_.place); }

  void stage_inputs(Exchange& exchange) {
    if (options_.endangered.empty()) return;
    ScratchSpace space(options_.num_tensors);
    Staging staging(options_.endangered, space);
    const auto redirect = [&](const Dims& shape, Operand& source) {
      source = staging.read_first(shape, source, options_.place);
    };
    for (Phase& phase : exchange) {
      for (Phase::Send& send : phase.sends) redirect(send.part.shape, send.part.at);
      for (Move& move : phase.moves) {
        for (Operand& source : move.sources) redirect(move.shape, source);
      }
      if (phase.native && phase.native->input) {
        redirect(phase.native->input->shape, phase.native->input->at);
      }
    }
    if (space.buffers().empty()) return;
    add_plans(staging.first_plan().moves(), {});
    staged_bytes_ = scratch_bytes_ = space.buffers()[0].size_bytes;
  }

  /// Each round lays its scratch out afresh, after the staged inputs.
  Address take_scratch(int64_t& used_bytes, int64_t size_bytes) {
    const Address address{options_.num_tensors, staged_bytes_ + used_bytes};
    used_bytes += round_up(size_bytes, 64);
    scratch_bytes_ = std::max(scratch_bytes_, staged_bytes_ + used_bytes);
    return address;
  }

  void add_rounds(const Phase& phase) {
    int64_t sent = 0;
    for (const Phase::Send& send : phase.sends) sent += send.part.size_bytes();
    const int64_t written = bytes_written(phase.moves);
    const Context unpacking{written, phase.is_in_place ? 0 : written * options_.ranks_on_host};
    const int64_t cell_bytes = phase.is_shared ? options_.shared_cell_bytes : options_.cell_bytes;
    PhaseSteps& steps = schedule_.phases.back();
    for (Round& round :
         cut_into_rounds(phase, {cells_, cell_bytes, is_on_device(), is_on_device()})) {
      if (is_on_device()) {
        move_cells_to_scratch(round);
        if (phase.is_shared) round.transfer.sends = to_each(phase.peers, round.transfer.sends);
      } else {
        round.transfer = {whole_cells(round.transfer.sends), whole_cells(round.transfer.receives)};
      }
      steps.rounds.push_back(add_round(std::move(round.pack), std::move(round.transfer),
                                       std::move(round.unpack), {sent, 0}, unpacking));
    }
    // In place, a peer would read what this rank is writing.
    if (!options_.direct_bytes || std::max(sent, written) < *options_.direct_bytes ||
        phase.is_in_place) {
      return;
    }
    if (std::optional<Round> round = as_one_round(phase, /*receives_directly=*/false))
      steps.mapped = add_round({}, round->transfer, round->unpack, {}, unpacking);
    if (!steps.mapped || !suits_single_copy(phase)) return;
    if (std::optional<Round> round = as_one_round(phase, /*receives_directly=*/true))
      steps.single_copy = add_round({}, round->transfer, round->unpack, {}, unpacking);
  }

  static std::vector<Message> to_each(std::span<const int> peers, std::span<const Message> sends) {
    std::vector<Message> copies;
    for (const Message& send : sends) {
      for (const int peer : peers) copies.push_back({peer, send.bytes});
    }
    return copies;
  }

  void move_cells_to_scratch(Round& round) {
    std::map<int, int64_t> sizes;
    for (const auto* messages : {&round.transfer.sends, &round.transfer.receives}) {
      for (const auto& [peer, last] : *messages) {
        if (cells_.contains(last.begin.buffer)) sizes[last.begin.buffer] = end_of(last);
      }
    }
    std::map<int, Address> places;
    for (int64_t used = 0; const auto& [cell, size] : sizes)
      places[cell] = take_scratch(used, size);
    const auto relocate = [&](auto& at) {
      if (!cells_.contains(at.buffer)) return;
      at.offset_bytes += places[at.buffer].offset_bytes;
      at.buffer = options_.num_tensors;
    };
    for (Message& send : round.transfer.sends) relocate(send.bytes.begin);
    for (Message& receive : round.transfer.receives) relocate(receive.bytes.begin);
    for (Move& move : round.pack) relocate(move.dst);
    for (Move& move : round.unpack) std::ranges::for_each(move.sources, relocate);
  }

  /// A reduction through the kernel's copies is slower than through shared memory. With many
  /// readers, one copy into shared memory costs each less than pinning the pages would.
  bool suits_single_copy(const Phase& phase) const {
    return options_.has_single_copy && (!phase.is_shared || options_.ranks_on_host <= 2) &&
           std::ranges::all_of(phase.moves, [](const Move& m) { return m.sources.size() <= 1; });
  }

  /// If each peer gets one message, which needs no packing, and some message is large.
  std::optional<Round> as_one_round(const Phase& phase, bool receives_directly) const {
    Round round = std::move(
        cut_into_rounds(phase, {cells_, INT64_MAX, /*sends_directly=*/true, receives_directly})[0]);
    int64_t largest = 0;
    for (const auto* messages : {&round.transfer.sends, &round.transfer.receives}) {
      if (whole_cells(*messages).size() != messages->size()) return std::nullopt;
      const bool is_direct = receives_directly || messages == &round.transfer.sends;
      for (const Message& message : *messages) {
        if (is_direct && cells_.contains(message.bytes.begin.buffer)) return std::nullopt;
        largest = std::max(largest, message.bytes.size_bytes);
      }
    }
    return largest < *options_.direct_bytes ? std::nullopt : std::optional(std::move(round));
  }

  /// The host's transport may hold on to memory after a failure, so it never gets the caller's.
  void add_native(const Phase::Native& call) {
    if (is_on_device()) return add_native_round(call);
    const int64_t most = options_.native_bytes / itemsize(call.input->at.dtype);
    for_each_slab(call.input->shape, most, [&](const Box& slab) {
      add_native_round({call.kind, Part{slab.shape, starting_at(call.input->at, slab.start)},
                        Part{slab.shape, starting_at(call.output->at, slab.start)}, call.expr});
    });
  }

  void add_native_round(const Phase::Native& call) {
    int64_t used_bytes = 0;
    const auto dense = [&](const Part& part, bool must_copy) {
      if (!must_copy && is_on_device() && is_row_major(part.shape, part.at)) return part.at;
      const auto [buffer, offset_bytes] = take_scratch(used_bytes, part.size_bytes());
      Operand scratch = Operand::of(buffer, part.at.dtype, Layout::contiguous(part.shape));
      scratch.offset_bytes = offset_bytes;
      return scratch;
    };
    const auto scaling = [](int64_t divisor, double factor) {
      return divisor == 1 && factor == 1 ? Expr() : Expr::reduce(ReduceOp::kSum, divisor, factor);
    };
    NativeCollective step{.kind = call.kind, .op = call.expr.op, .root = call.root};
    std::vector<Move> pack;
    std::vector<Move> unpack;
    Operand at;
    if (const std::optional<Part>& in = call.input) {
      at = dense(*in, call.expr.factor != 1);
      if (at != in->at) pack.push_back({in->shape, at, {in->at}, scaling(1, call.expr.factor)});
      step.input = {{at.buffer, at.offset_bytes}, in->size_bytes()};
    }
    if (const std::optional<Part>& out = call.output) {
      if (is_on_device()) at = dense(*out, false);
      if (at != out->at || call.expr.divisor != 1) {
        unpack.push_back({out->shape, out->at, {at}, scaling(call.expr.divisor, 1)});
      }
      step.output = {{at.buffer, at.offset_bytes}, out->size_bytes()};
    }
    if (call.expr.kind == Expr::Kind::kReduce) step.dtype = real_dtype(at.dtype);
    schedule_.phases.back().rounds.push_back(
        add_round(std::move(pack), step, std::move(unpack), {}, {}));
  }

  RoundSteps add_round(std::vector<Move> pack, decltype(Step::action) action,
                       std::vector<Move> unpack, Context packing, Context unpacking) {
    RoundSteps round{.begin = schedule_.steps.size()};
    const bool is_large = bytes_written(pack) >= options_.non_temporal_bytes;
    add_plans(std::move(pack), packing, is_large);
    round.transfer = schedule_.steps.size();
    schedule_.steps.push_back({std::move(action), options_.place});
    add_plans(std::move(unpack), unpacking);
    round.end = schedule_.steps.size();
    return round;
  }

  /// A device gets one launch. The host has many more rounds, which share their plans: boxes of one
  /// tensor and shape advance together from round to round.
  void add_plans(std::vector<Move> moves, Context context, bool has_non_temporal_form = false) {
    if (is_on_device()) {
      Plan plan(std::move(moves));
      if (!plan.moves().empty()) schedule_.add(std::move(plan), options_.place);
      return;
    }
    std::map<std::vector<int64_t>, std::vector<Move>> alike;
    for (Move& move : moves) {
      std::vector<int64_t> key(move.shape.begin(), move.shape.end());
      key.push_back((move.dst.buffer < options_.num_tensors ? move.dst : move.sources[0]).buffer);
      alike[std::move(key)].push_back(std::move(move));
    }
    for (auto& [key, members] : alike) {
      RunPlan run{.bases = rebase(members)};
      if (has_non_temporal_form) {
        run.non_temporal_plan = shared_plan(members, {context.bytes_read, INT64_MAX});
      }
      run.plan = shared_plan(std::move(members), context);
      schedule_.steps.push_back({std::move(run), options_.place});
    }
  }

  /// Renumbers the buffers from 0, each beginning at its first use.
  static std::vector<Address> rebase(std::vector<Move>& moves) {
    std::vector<Address> bases;
    std::map<int, int> numbers;
    const auto shift = [&](Operand& operand) {
      const auto [entry, is_new] = numbers.emplace(operand.buffer, numbers.size());
      if (is_new) bases.push_back({operand.buffer, operand.offset_bytes});
      operand.buffer = entry->second;
      operand.offset_bytes -= bases[entry->second].offset_bytes;
    };
    for (Move& move : moves) {
      shift(move.dst);
      std::ranges::for_each(move.sources, shift);
    }
    return bases;
  }

  int shared_plan(std::vector<Move> moves, Context context) {
    std::vector<int64_t> key = {context.bytes_read, context.bytes_written};
    for (const Move& move : moves) {
      const std::vector<int64_t> words = value_key(move);
      key.insert(key.end(), {move.dst.buffer, move.dst.offset_bytes, std::ssize(words)});
      key.insert(key.end(), words.begin(), words.end());
    }
    const auto [entry, is_new] = plan_numbers_.emplace(std::move(key), schedule_.plans.size());
    if (is_new) schedule_.plans.emplace_back(std::move(moves), context);
    return entry->second;
  }

  const ExchangeOptions& options_;
  Cells cells_;
  Schedule schedule_;
  int64_t staged_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
  std::map<std::vector<int64_t>, int> plan_numbers_;
};

}  // namespace

Schedule schedule_exchange(Exchange exchange, const ExchangeOptions& options) {
  return ExchangeScheduler(options).finish(std::move(exchange));
}

}  // namespace restride::plan
