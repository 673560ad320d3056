#pragma once

// The line of the user's Python program that is being run. Both functions need the GIL.

#include <string>
#include <vector>

#include "runtime/device/call_site.h"

namespace restride::python {

/// A thread that runs no Python, as autograd's do, gets the line that another one had last.
runtime::CallSite calling_line();

/// From now on, files whose paths start with one of `libraries` are not the program's: their
/// callers' lines count, and the innermost of their own is given beside those. `wrappers` only pass
/// calls on, and their lines are never given. The longest match counts.
void set_library_folders(std::vector<std::string> libraries, std::vector<std::string> wrappers);

}  // namespace restride::python
