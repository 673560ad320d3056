#pragma once

#include <string>

#include "runtime/call_site.h"

namespace restride::sim {

/// Something that the program asked for.
struct Operation {
  std::string name;
  CallSite site;
};

/// "train.py:12".
std::string to_string(CallSite site);

}  // namespace restride::sim
