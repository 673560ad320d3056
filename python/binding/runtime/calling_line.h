#pragma once

// The line of the user's Python program that is being run. Both functions need the GIL.

#include <nanobind/nanobind.h>

#include "runtime/device/call_site.h"

namespace restride::python {

/// A thread that runs no Python, as autograd's do, gets the line that another one had last.
runtime::CallSite calling_line();

/// From now on, files whose paths start so are a library's: their callers' lines count.
void look_through_folder(const nanobind::str& prefix);

}  // namespace restride::python
