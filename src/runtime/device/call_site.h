#pragma once

// Carries the user's source line down to the checker.

#include <string>
#include <string_view>

#include "restride/runtime/where.h"

namespace restride::runtime {

/// `file` lives as long as the process.
struct SourceLine {
  const char* file = nullptr;
  int line = 0;

  friend bool operator==(const SourceLine&, const SourceLine&) = default;
};

struct CallSite {
  SourceLine program{};
  /// The line of a library, such as FSDP, that made the call on the program's behalf.
  SourceLine library{};
  /// The collective, send or receive that the work is a step of. A literal.
  std::string_view group_call{};
};

/// "train.py:12", or "train.py:12, in fsdp.py:340".
std::string to_string(const CallSite& site);

/// Says where this thread's work comes from. The outermost one counts, so an op that calls another
/// reports its own caller, and a front end reports its language's line.
class CallScope {
 public:
  explicit CallScope(const CallSite& site) : outermost_(active.program.file == nullptr) {
    if (outermost_) active = site;
  }
  explicit CallScope(Where where)
      : CallScope(CallSite{{where.file_name(), static_cast<int>(where.line())}}) {}
  ~CallScope() {
    if (outermost_) active = {};
  }
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  static const CallSite& current() { return active; }
  /// It holds until the outermost scope ends.
  static void name_group_call(std::string_view op) {
    if (active.program.file != nullptr && active.group_call.empty()) active.group_call = op;
  }

 private:
  static inline thread_local constinit CallSite active{};

  bool outermost_;
};

}  // namespace restride::runtime
