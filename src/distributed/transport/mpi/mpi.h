#pragma once

// MPI as a Transport.

#include "core/system/settings.h"
#include "restride/distributed/transport.h"

namespace restride::distributed {

/// Loads MPI and starts it, unless the program has.
std::shared_ptr<Transport> mpi_transport(LaunchedJob::Launcher launcher);

}  // namespace restride::distributed
