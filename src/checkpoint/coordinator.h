#pragma once

// Keeps the processes that write or send one state in step, so that all succeed or all fail.

#include <optional>
#include <string>
#include <vector>

#include "core/function_ref.h"
#include "restride/distributed/group.h"

namespace restride::checkpoint {

/// All ranks make the same calls. Without a group, this process is the only one.
class Coordinator {
 public:
  /// `op` names the caller in errors.
  Coordinator(std::string_view op, std::optional<Group> group);

  int64_t rank() const { return group_ ? group_->rank() : 0; }
  int64_t size() const { return group_ ? group_->size() : 1; }
  bool is_root() const { return rank() == 0; }

  /// Returns once every rank has done its `work`. If any throws, all do.
  void step(FunctionRef<void()> work);
  void step_on_root(FunctionRef<void()> work);
  /// Call it often within a step. It keeps the waiting ranks from timing out, and throws once
  /// another has failed.
  void heartbeat();

  /// Between steps. Only the root gets the texts, or gives them.
  std::vector<std::string> gather(const std::string& own) const;
  std::string scatter(const std::vector<std::string>& texts) const;
  std::string broadcast(const std::string& text, int64_t root = 0) const;

 private:
  /// What a round of the step has found.
  struct Round {
    bool is_anyone_working = true;
    std::optional<int64_t> failed_rank;
  };

  void step_together(FunctionRef<void()> work);
  Tensor vote(bool is_working, bool has_failed) const;
  Round outcome(const Tensor& result) const;
  Round end_round();
  std::vector<int64_t> all_sizes(int64_t own) const;

  std::string op_;
  std::optional<Group> group_;
  std::optional<Work> round_;
};

}  // namespace restride::checkpoint
