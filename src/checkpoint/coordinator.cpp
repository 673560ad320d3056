#include "checkpoint/coordinator.h"

#include <cstring>
#include <numeric>

#include "core/check.h"
#include "core/text.h"

namespace restride::checkpoint {
namespace {

/// Ends this rank's work, because another's has failed.
struct FailedElsewhere : Error {
  using Error::Error;
};

Tensor tensor_of(std::span<const int64_t> values) {
  Tensor tensor = empty({std::ssize(values)}, DType::kInt64);
  std::ranges::copy(values, static_cast<int64_t*>(tensor.data_ptr()));
  return tensor;
}

Tensor tensor_of(std::string_view text) {
  Tensor tensor = empty({std::ssize(text)}, DType::kUInt8);
  std::ranges::copy(text, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

template <class T>
std::span<const T> elements_of(const Tensor& tensor) {
  return {static_cast<const T*>(tensor.data_ptr()), static_cast<size_t>(tensor.numel())};
}

std::string text_of(const Tensor& tensor) {
  const std::span<const char> letters = elements_of<char>(tensor);
  return {letters.begin(), letters.end()};
}

/// A letter for its type, and then its message.
std::string describe_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const ValueError& error) {
    return fmt::format("V{}", error.what());
  } catch (const std::exception& error) {
    // Python's errors come with their traceback, and end in their message.
    return fmt::format("E{}", split(trim(error.what()), '\n').back());
  }
}

}  // namespace

Coordinator::Coordinator(std::string_view op, std::optional<Group> group) : op_(op) {
  if (group && group->size() > 1) group_ = std::move(group);
}

Tensor Coordinator::vote(bool is_working, bool has_failed) const {
  return tensor_of(std::array<int64_t, 2>{is_working ? 1 : 0, has_failed ? size() - rank() : 0});
}

Coordinator::Round Coordinator::end_round() { return outcome(std::exchange(round_, {})->wait()); }

Coordinator::Round Coordinator::outcome(const Tensor& result) const {
  const std::span<const int64_t> all = elements_of<int64_t>(result);
  return {all[0] > 0, all[1] > 0 ? std::optional(size() - all[1]) : std::nullopt};
}

void Coordinator::heartbeat() {
  if (!group_ || (round_ && !round_->is_completed())) return;
  if (round_ && end_round().failed_rank) throw FailedElsewhere("another rank has failed");
  round_ =
      group_->async().all_reduce(vote(/*is_working=*/true, /*has_failed=*/false), ReduceOp::kMax);
}

void Coordinator::step(FunctionRef<void()> work) {
  if (!group_) return work();
  // The group's errors start with the name of a collective, which the user has not called.
  const auto renamed = [&](std::string_view message) {
    return op_ + std::string(message.substr(std::min(message.find(':'), message.size())));
  };
  try {
    step_together(work);
  } catch (const PeerLostError& error) {
    throw PeerLostError(renamed(error.what()));
  } catch (const TimeoutError& error) {
    throw TimeoutError(renamed(error.what()));
  }
}

void Coordinator::step_together(FunctionRef<void()> work) {
  std::exception_ptr failure;
  try {
    work();
  } catch (const FailedElsewhere&) {  // NOLINT(bugprone-empty-catch): the last round names it
  } catch (const PeerLostError&) {
    throw;
  } catch (const TimeoutError&) {
    throw;
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  // All ranks see the same rounds, and stop after the first in which none was working.
  Round round{true, {}};
  try {
    if (round_) end_round();
    while (round.is_anyone_working) {
      round = outcome(
          group_->all_reduce(vote(/*is_working=*/false, failure != nullptr), ReduceOp::kMax));
    }
  } catch (const PeerLostError&) {
    if (failure) std::rethrow_exception(failure);
    throw;
  }
  if (!round.failed_rank) return;
  const std::string cause = broadcast(failure ? describe_failure(failure) : "", *round.failed_rank);
  if (failure) std::rethrow_exception(failure);
  const std::string message = fmt::format("on rank {}: {}", *round.failed_rank, cause.substr(1));
  if (cause[0] == 'V') throw ValueError(message);
  throw Error(message);
}

void Coordinator::step_on_root(FunctionRef<void()> work) {
  step([&] {
    if (is_root()) work();
  });
}

std::vector<int64_t> Coordinator::all_sizes(int64_t own) const {
  const Tensor all = group_->all_gather(tensor_of(std::span(&own, 1)));
  const std::span<const int64_t> sizes = elements_of<int64_t>(all);
  return {sizes.begin(), sizes.end()};
}

std::vector<std::string> Coordinator::gather(const std::string& own) const {
  if (!group_) return {own};
  const std::vector<int64_t> sizes = all_sizes(std::ssize(own));
  const Tensor all = group_->gather(tensor_of(own), 0, 0, {sizes});
  std::vector<std::string> texts;
  for (int64_t rank = 0, first = 0; is_root() && rank < size(); first += sizes[rank++]) {
    texts.push_back(text_of(all.slice(0, first, first + sizes[rank])));
  }
  return texts;
}

std::string Coordinator::scatter(const std::vector<std::string>& texts) const {
  if (!group_) return texts[0];
  std::vector<int64_t> sizes(size());
  std::string all;
  for (size_t rank = 0; is_root() && rank < sizes.size(); ++rank) {
    sizes[rank] = std::ssize(texts[rank]);
    all += texts[rank];
  }
  const Tensor known = group_->broadcast(tensor_of(sizes), 0);
  std::ranges::copy(elements_of<int64_t>(known), sizes.begin());
  const std::optional<Tensor> given = is_root() ? std::optional(tensor_of(all)) : std::nullopt;
  return text_of(group_->scatter(given, 0, 0, {sizes}));
}

std::string Coordinator::broadcast(const std::string& text, int64_t root) const {
  if (!group_) return text;
  const int64_t count = all_sizes(std::ssize(text))[root];
  return text_of(
      group_->broadcast(rank() == root ? tensor_of(text) : empty({count}, DType::kUInt8), root));
}

}  // namespace restride::checkpoint
