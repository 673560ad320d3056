#pragma once

// Brings the ranks of one host together on one segment of shared memory.

#include <memory>
#include <span>
#include <string_view>

#include "core/function_ref.h"
#include "distributed/transport/shm/segment.h"

namespace restride::distributed {

struct Attachment {
  std::shared_ptr<Segment> segment;
  /// Every member may read every other's own memory.
  bool has_single_copy = false;
};

struct AttachOptions {
  std::string_view op;
  std::string_view name;
  /// The group's ranks on this host. The first makes the memory and hands it to the others.
  std::span<const int> members;
  int own;  // among them
  Segment::Sizes sizes;
  Seconds timeout;
  bool wants_single_copy;
  /// Called while a member is awaited that has not come yet. It throws if that one never will.
  FunctionRef<void(int rank)> check_coming;
};

/// Returns once all the members have signed in.
Attachment attach(const AttachOptions& options);

}  // namespace restride::distributed
