#pragma once

// C++ guards that last for a `with` block. They are kept per thread, so that one object can be
// entered again, and by several threads at once.

#include <memory>

namespace restride::python {

void push_guard(const void* owner, std::shared_ptr<void> guard);
/// Destroys the latest of `owner`'s, if it has any.
void pop_guard(const void* owner);

}  // namespace restride::python
