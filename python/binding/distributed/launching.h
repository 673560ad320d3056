#pragma once

// Keeps track of the groups that Python has made, so that they close at exit.

#include <nanobind/nanobind.h>

#include "restride/distributed/group.h"

namespace restride::python {

/// With the GIL. Python need not destroy its objects at exit, and a rank that never said goodbye
/// looks to the others as if it had been killed.
Group closed_at_exit(Group group);

/// For an object such as restride._gloo has.
std::shared_ptr<Transport> to_transport(nanobind::handle object, int64_t rank, int64_t size);

}  // namespace restride::python
