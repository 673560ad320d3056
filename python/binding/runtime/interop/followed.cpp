#include "binding/runtime/interop/followed.h"

#include <map>

#include "core/system/process_wide.h"

namespace restride::python {
namespace {

/// One reference for all that follow an object, so that its count shows whether others have any.
/// The GIL guards the list.
std::shared_ptr<void> shared_reference(nb::handle object) {
  auto& references = process_wide([] { return std::map<PyObject*, std::weak_ptr<void>>(); });
  if (std::shared_ptr<void> known = references[object.ptr()].lock()) return known;
  std::shared_ptr<void> reference(object.inc_ref().ptr(), [&references](PyObject* released) {
    if (Py_IsInitialized() == 0) return;
    const AcquireGil acquired;
    const auto entry = references.find(released);
    if (entry != references.end() && entry->second.expired()) references.erase(entry);
    Py_DECREF(released);
  });
  references[object.ptr()] = reference;
  return reference;
}

}  // namespace

Followed::Followed(nb::handle object)
    : object_(shared_reference(object)), place_(place_of(object)) {}

void Followed::add(std::vector<Followed>& list, nb::handle object) {
  if (!is_torch(object)) return;
  list.push_back(Followed(object));
  // A view such as `weight.T` stays where it is when its base moves.
  if (const nb::object base = object.attr("_base"); !base.is_none()) list.push_back(Followed(base));
}

bool Followed::has_changed() const {
  return place_of(static_cast<PyObject*>(object_.get())) != place_;
}

}  // namespace restride::python
