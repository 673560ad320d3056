#include "binding/runtime/guards.h"

#include <utility>

namespace restride::python {
namespace {

struct Entry {
  const void* owner;
  std::shared_ptr<void> guard;
  Entry* outer;
};

/// A plain pointer: a thread that ends inside a block has no state left for a guard to restore.
thread_local Entry* innermost = nullptr;

}  // namespace

void push_guard(const void* owner, std::shared_ptr<void> guard) {
  innermost = new Entry{owner, std::move(guard), innermost};
}

void pop_guard(const void* owner) {
  Entry** link = &innermost;
  while (*link != nullptr && (*link)->owner != owner) link = &(*link)->outer;
  if (*link != nullptr) delete std::exchange(*link, (*link)->outer);
}

}  // namespace restride::python
