#include "binding/runtime/interop/followed.h"

namespace restride::python {

Followed::Followed(nb::handle object) : object_(hold(object)), place_(place_of(object)) {}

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
