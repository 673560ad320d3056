#pragma once

#include <string>

#include "tasks/findings.h"

namespace restride::tasks {

/// Without the op's name.
std::string describe(const Finding& finding);

/// One line on the standard error.
void log_warning(const Finding& finding);

}  // namespace restride::tasks
