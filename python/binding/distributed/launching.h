#pragma once

// Keeps track of the groups that Python has made, so that they close at exit.

#include "restride/distributed/group.h"

namespace restride::python {

/// With the GIL. Python need not destroy its objects at exit, and a rank that never said goodbye
/// looks to the others as if it had been killed.
Group closed_at_exit(Group group);

}  // namespace restride::python
