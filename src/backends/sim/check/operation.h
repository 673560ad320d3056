#pragma once

// The name and source line of a piece of work, for reports and traces.

#include <string>

#include "runtime/device/call_site.h"

namespace restride::sim {

/// Something that the program asked for.
struct Operation {
  /// The caller's, now. A step of a collective takes the collective's name.
  static Operation current(std::string_view op) {
    const runtime::CallSite& site = runtime::CallScope::current();
    return {std::string(site.group_call.empty() ? op : site.group_call), site};
  }

  std::string name;
  runtime::CallSite site;
};

}  // namespace restride::sim
