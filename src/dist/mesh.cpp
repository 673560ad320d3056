#include "restride/dist/mesh.h"

#include <algorithm>

#include "core/check.h"
#include "core/shape.h"
#include "core/text.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

/// Refuses a device that does not exist.
std::vector<Device> resolved(std::vector<Device> devices) {
  for (Device& device : devices) Runtime::of(device);
  return devices;
}

}  // namespace

Mesh::Mesh(std::vector<Device> devices, const std::optional<Dims>& shape,
           std::vector<std::string> names)
    : devices_(std::make_shared<const std::vector<Device>>(resolved(std::move(devices)))),
      shape_(shape.value_or(Dims{size()})),
      names_(std::move(names)) {
  RESTRIDE_CHECK(size() > 0, "Mesh: the list of devices is empty; give at least one");
  RESTRIDE_CHECK(ndim() > 0 && checked_numel("Mesh", shape_) == size(),
                 "Mesh: shape {} does not suit {} devices; its sizes must multiply to that",
                 to_string(shape_), size());
  RESTRIDE_CHECK(names_.empty() || std::ssize(names_) == ndim(),
                 "Mesh: got {} names for shape {}; give one per axis", names_.size(),
                 to_string(shape_));
  for (const std::string& name : names_) {
    RESTRIDE_CHECK(std::ranges::count(names_, name) == 1,
                   "Mesh: two axes are named {}; names must differ", quote(name));
  }
}

}  // namespace restride
