#pragma once

// Finds ranks that wait for each other, while a simulation runs and all ranks are on one host.
//
// A thread that is blocked looks, several times a second, whether its process is idle: every thread
// that has made a call on a group is blocked, no thread is computing, and no stream is running
// anything but a wait for peers. It counts such moments in the memory of its largest group, beside
// a number that changes whenever anything moves. Once all ranks have been idle ten times with no
// such change, nothing can wake them.

#include <memory>
#include <string_view>

#include "distributed/transport/serial_queue.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"

namespace restride::distributed {

class Communicator;

void watch_for_deadlock(const std::shared_ptr<Communicator>& communicator);

/// For `note_group_call`.
void note_caller(bool is_in_background);

/// At the start of a collective, a send or a receive. `op` is a literal, and names it in reports.
inline void note_group_call(std::string_view op, const SerialQueue& groups_queue) {
  if (!runtime::Runtime::has_devices()) return;
  runtime::CallScope::name_group_call(op);
  // A job in the background holds the queue, and is not the program.
  note_caller(groups_queue.is_held());
}

/// For a front end that waits by its own means for the ranks of a new group: call it as the wait
/// begins, and then several times a second. It throws if they are in a deadlock.
void note_wait_for_group(bool has_just_begun);

/// While it lives, this thread's waits end by themselves, so they are no part of a deadlock.
class BoundedWait {
 public:
  BoundedWait();
  ~BoundedWait();
  BoundedWait(const BoundedWait&) = delete;
  BoundedWait& operator=(const BoundedWait&) = delete;
};

/// Tells the checker, if there is one, that ranks disagree or wait for each other.
void report_conflict(const std::string& report);

/// The caller's line for such a report. Empty without a checker.
std::string checked_line();

}  // namespace restride::distributed
