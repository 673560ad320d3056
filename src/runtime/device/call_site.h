#pragma once

// Carries the user's source line down to the checker.

#include "restride/runtime/where.h"

namespace restride::runtime {

/// A line of the user's program. `file` lives as long as the process.
struct CallSite {
  const char* file = nullptr;
  int line = 0;
};

/// Says where this thread's work comes from. The outermost one counts, so an op that calls another
/// reports its own caller, and a front end reports its language's line.
class CallScope {
 public:
  explicit CallScope(CallSite site) : outermost_(active.file == nullptr) {
    if (outermost_) active = site;
  }
  explicit CallScope(Where where)
      : CallScope({where.file_name(), static_cast<int>(where.line())}) {}
  ~CallScope() {
    if (outermost_) active = {};
  }
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  static CallSite current() { return active; }

 private:
  static inline thread_local constinit CallSite active{};

  bool outermost_;
};

}  // namespace restride::runtime
