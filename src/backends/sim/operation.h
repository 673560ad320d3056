#pragma once

// The name and source line of a piece of work, for reports and traces.

#include <string>

#include "runtime/device/call_site.h"

namespace restride::sim {

/// Something that the program asked for.
struct Operation {
  std::string name;
  runtime::CallSite site;
};

/// "train.py:12".
std::string to_string(runtime::CallSite site);

}  // namespace restride::sim
