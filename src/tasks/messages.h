#pragma once

// The errors and warnings for what kernels have found in the data.

#include <string>

#include "tasks/findings.h"

namespace restride::tasks {

/// Without the op's name.
std::string describe(const Finding& finding);

/// Throws DeviceError, for an error that a device noted after its op had returned.
[[noreturn]] void fail_late(const Finding& error, std::string_view device);

/// One line on the standard error.
void log_warning(const Finding& finding);

}  // namespace restride::tasks
