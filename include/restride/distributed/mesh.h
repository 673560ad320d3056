#pragma once

// The grid of ranks that a tensor is sharded over.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "restride/core/dims.h"
#include "restride/distributed/group.h"
#include "restride/runtime/device.h"

namespace restride {

/// Devices of this process, or the processes of a group, on a grid. Ranks number it in row-major
/// order.
class RESTRIDE_API Mesh {
 public:
  /// Without a shape the mesh has one axis. Names, if given, are distinct and one per axis. A
  /// device may repeat.
  explicit Mesh(std::vector<Device> devices, const std::optional<Dims>& shape = std::nullopt,
                std::vector<std::string> names = {});
  /// `ranks` picks some of the group's, in any order. Ops on the mesh are still collectives of the
  /// whole group, in which the others hold nothing.
  explicit Mesh(const Group& group, const std::optional<Dims>& shape = std::nullopt,
                std::vector<std::string> names = {},
                std::optional<std::vector<int64_t>> ranks = std::nullopt);

  /// Empty over a group.
  const std::vector<Device>& devices() const { return members_->devices; }
  const std::optional<Group>& group() const { return members_->group; }
  /// Over a group, the group's rank at each of the mesh's.
  const std::vector<int64_t>& ranks() const { return members_->ranks; }
  /// Over a group, this process's rank in the mesh, if it has one.
  std::optional<int64_t> own_rank() const;

  const Dims& shape() const { return shape_; }
  const std::vector<std::string>& names() const { return names_; }
  int ndim() const { return shape_.size(); }
  int64_t size() const { return std::ssize(devices()) + std::ssize(ranks()); }

  /// Names are only labels, and do not count.
  friend bool operator==(const Mesh& a, const Mesh& b) {
    return a.shape_ == b.shape_ && (a.members_ == b.members_ || *a.members_ == *b.members_);
  }

 private:
  struct Members {
    std::vector<Device> devices{};
    std::optional<Group> group{};
    std::vector<int64_t> ranks{};

    friend bool operator==(const Members&, const Members&) = default;
  };

  Mesh(Members members, const std::optional<Dims>& shape, std::vector<std::string> names,
       std::string_view noun);

  std::shared_ptr<const Members> members_;
  Dims shape_;
  std::vector<std::string> names_;
};

}  // namespace restride
