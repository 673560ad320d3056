#include "restride/distributed/mesh.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/shape.h"
#include "core/text.h"
#include "distributed/collective.h"
#include "runtime/device/runtime.h"

namespace restride {
namespace {

/// Refuses a device that does not exist.
std::vector<Device> resolved(std::vector<Device> devices) {
  for (Device& device : devices) runtime::Runtime::of(device);
  return devices;
}

std::vector<int64_t> checked_ranks(const Group& group, std::optional<std::vector<int64_t>> ranks) {
  if (!ranks) {
    ranks.emplace(group.size());
    std::iota(ranks->begin(), ranks->end(), 0);
  }
  std::vector<bool> is_taken(group.size());
  for (const int64_t rank : *ranks) {
    distributed::check_rank("Mesh", "rank", rank, group.size());
    RESTRIDE_CHECK(!is_taken[rank], "Mesh: rank {} comes twice; a process has one place", rank);
    is_taken[rank] = true;
  }
  return std::move(*ranks);
}

}  // namespace

std::optional<int64_t> Mesh::own_rank() const {
  if (!group()) return std::nullopt;
  const auto found = std::ranges::find(ranks(), group()->rank());
  return found == ranks().end() ? std::nullopt : std::optional(found - ranks().begin());
}

Mesh::Mesh(const Group& group, const std::optional<Dims>& shape, std::vector<std::string> names,
           std::optional<std::vector<int64_t>> ranks)
    : Mesh({.group = group, .ranks = checked_ranks(group, std::move(ranks))}, shape,
           std::move(names), "ranks") {}

Mesh::Mesh(std::vector<Device> devices, const std::optional<Dims>& shape,
           std::vector<std::string> names)
    : Mesh({.devices = resolved(std::move(devices))}, shape, std::move(names), "devices") {}

Mesh::Mesh(Members members, const std::optional<Dims>& shape, std::vector<std::string> names,
           std::string_view noun)
    : members_(std::make_shared<const Members>(std::move(members))),
      shape_(shape.value_or(Dims{size()})),
      names_(std::move(names)) {
  RESTRIDE_CHECK(size() > 0, "Mesh: the list of {} is empty; give at least one", noun);
  RESTRIDE_CHECK(ndim() > 0 && checked_numel("Mesh", shape_) == size(),
                 "Mesh: shape {} does not suit {} {}; its sizes must multiply to that",
                 to_string(shape_), size(), noun);
  RESTRIDE_CHECK(names_.empty() || std::ssize(names_) == ndim(),
                 "Mesh: got {} names for shape {}; give one per axis", names_.size(),
                 to_string(shape_));
  for (const std::string& name : names_) {
    RESTRIDE_CHECK(std::ranges::count(names_, name) == 1,
                   "Mesh: two axes are named {}; names must differ", quote(name));
  }
}

}  // namespace restride
