#include "comm/exchange_program.h"

#include <algorithm>
#include <map>

namespace restride {
namespace {

int64_t bytes_of(const Dims& shape, const Operand& at) {
  return product(shape) * itemsize(at.dtype);
}

std::vector<Stretch> whole_cells(const std::vector<Stretch>& stretches) {
  std::map<int, Stretch> cells;
  for (const Stretch& last : stretches) {
    cells[last.peer] = {last.peer, last.buffer, 0, last.offset_bytes + last.size_bytes};
  }
  std::vector<Stretch> result;
  result.reserve(cells.size());
  for (const auto& [peer, cell] : cells) result.push_back(cell);
  return result;
}

class PhaseCompiler {
 public:
  PhaseCompiler(const Phase& phase, const ProgramOptions& options, Executor& executor)
      : phase_(phase), options_(options), executor_(executor) {
    for (const Phase::Send& send : phase.sends)
      sent_ += bytes_of(send.parcel.shape, send.parcel.at);
    for (const Move& move : phase.moves) written_ += bytes_of(move.shape, move.dst);
  }

  CompiledPhase compile() {
    CompiledPhase result{phase_.is_shared, phase_.readers};
    const int64_t cell_bytes = phase_.is_shared ? options_.shared_cell_bytes : options_.cell_bytes;
    for (ExchangeStep& step :
         cut_into_steps(phase_, {options_.num_tensors, cell_bytes, options_.is_direct})) {
      if (!options_.is_direct) {
        step.sends = whole_cells(step.sends);
        step.receives = whole_cells(step.receives);
      }
      result.steps.push_back(compile(std::move(step)));
    }
    if (std::optional<ExchangeStep> step = as_single_copy()) {
      result.single_copy = compile(std::move(*step));
    }
    return result;
  }

  int64_t size_bytes() const { return size_bytes_; }

 private:
  std::optional<ExchangeStep> as_single_copy() const {
    // In place, a peer would read what this rank is writing. With many readers, one copy into
    // shared memory costs each less than pinning the pages would.
    if (!options_.single_copy_bytes || phase_.is_in_place ||
        (phase_.is_shared && options_.ranks_on_host > 2) ||
        std::max(sent_, written_) < *options_.single_copy_bytes) {
      return std::nullopt;
    }
    if (std::ranges::any_of(phase_.moves, [](const Move& m) { return m.sources.size() > 1; })) {
      return std::nullopt;
    }
    ExchangeStep step =
        std::move(cut_into_steps(phase_, {options_.num_tensors, INT64_MAX, true}).front());
    int64_t largest = 0;
    for (const std::vector<Stretch>* stretches : {&step.sends, &step.receives}) {
      if (whole_cells(*stretches).size() != stretches->size()) return std::nullopt;
      for (const Stretch& stretch : *stretches) {
        if (stretch.buffer >= options_.num_tensors) return std::nullopt;
        largest = std::max(largest, stretch.size_bytes);
      }
    }
    return largest < *options_.single_copy_bytes ? std::nullopt : std::optional(std::move(step));
  }

  CompiledStep compile(ExchangeStep step) {
    size_bytes_ += static_cast<int64_t>(
        sizeof(CompiledStep) + (step.sends.size() + step.receives.size()) * sizeof(Stretch));
    const int64_t written = phase_.is_in_place ? 0 : written_ * options_.ranks_on_host;
    CompiledStep result{batches_of(step.pack, {sent_, 0}), std::move(step.sends),
                        std::move(step.receives),
                        batches_of(std::move(step.unpack), {written_, written})};
    for (const Move& move : step.pack) result.packed_bytes += bytes_of(move.shape, move.dst);
    if (result.packed_bytes >= options_.least_streamed_bytes) {
      result.streamed_pack = batches_of(std::move(step.pack), {sent_, INT64_MAX});
    }
    return result;
  }

  /// Boxes of one tensor and shape advance together from step to step.
  std::vector<Batch> batches_of(std::vector<Move> moves, Context context) {
    std::map<std::vector<int64_t>, std::vector<Move>> alike;
    for (Move& move : moves) {
      std::vector<int64_t> key(move.shape.begin(), move.shape.end());
      key.push_back((move.dst.buffer < options_.num_tensors ? move.dst : move.sources[0]).buffer);
      alike[std::move(key)].push_back(std::move(move));
    }
    std::vector<Batch> batches;
    batches.reserve(alike.size());
    for (auto& [key, members] : alike) batches.push_back(batch_of(std::move(members), context));
    return batches;
  }

  Batch batch_of(std::vector<Move> moves, Context context) {
    Batch batch;
    std::map<int, int> numbers;
    const auto rebase = [&](Operand& operand) {
      const auto [entry, is_new] = numbers.emplace(operand.buffer, numbers.size());
      if (is_new) batch.windows.push_back({operand.buffer, operand.offset_bytes});
      operand.buffer = entry->second;
      operand.offset_bytes -= batch.windows[entry->second].offset_bytes;
    };
    std::vector<int64_t> key = {context.bytes_written};
    for (Move& move : moves) {
      rebase(move.dst);
      for (Operand& source : move.sources) rebase(source);
      const std::vector<int64_t> words = value_key(move);
      key.insert(key.end(), {move.dst.buffer, move.dst.offset_bytes, std::ssize(words)});
      key.insert(key.end(), words.begin(), words.end());
    }
    std::shared_ptr<const CompiledPlan>& compiled = plans_[std::move(key)];
    if (!compiled) {
      compiled = executor_.compile(Plan(std::move(moves), context));
      size_bytes_ += compiled->size_bytes();
    }
    batch.compiled = compiled;
    size_bytes_ += static_cast<int64_t>(sizeof(Batch) + numbers.size() * sizeof(Batch::Window));
    return batch;
  }

  const Phase& phase_;
  const ProgramOptions& options_;
  Executor& executor_;
  int64_t sent_ = 0;
  int64_t written_ = 0;
  std::map<std::vector<int64_t>, std::shared_ptr<const CompiledPlan>> plans_;
  int64_t size_bytes_ = 0;
};

}  // namespace

ExchangeProgram::ExchangeProgram(const Exchange& exchange, const ProgramOptions& options,
                                 Executor& executor)
    : ExchangeProgram() {
  num_tensors = options.num_tensors;
  if (!exchange.empty()) phases.clear();
  for (const Phase& phase : exchange) {
    PhaseCompiler compiler(phase, options, executor);
    phases.push_back(compiler.compile());
    size_bytes += compiler.size_bytes();
  }
}

}  // namespace restride
