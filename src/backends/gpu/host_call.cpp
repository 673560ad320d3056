#include "backends/gpu/host_call.h"

#include <condition_variable>
#include <cstdlib>
#include <thread>

#include "core/check.h"
#include "core/system/fork.h"
#include "core/system/process_wide.h"
#include "core/text.h"

namespace restride::gpu {
namespace {

struct Waiting {
  std::mutex mutex;
  std::condition_variable changed;
  bool is_exiting = false;
};

Waiting& waiting() {
  return process_wide([] { return Waiting(); });
}

void raise_flag(bool& flag) {
  const std::scoped_lock lock(waiting().mutex);
  flag = true;
  waiting().changed.notify_all();
}

void run_and_delete(std::unique_ptr<HostCall> call) {
  try {
    call->function(call->options.reads, call->options.writes);
  } catch (const std::exception& error) {
    call->failures.add(fmt::format("{} failed: {}", quote(call->options.name), error.what()));
  } catch (...) {
    call->failures.add(fmt::format("{} failed", quote(call->options.name)));
  }
}

}  // namespace

void Failures::add(std::string message) {
  const std::scoped_lock lock(mutex_);
  messages_.push_back(std::move(message));
}

void Failures::report() {
  const std::scoped_lock lock(mutex_);
  if (messages_.empty()) return;
  const std::string message = std::move(messages_.front());
  messages_.pop_front();
  throw DeviceError(message);
}

void HostCall::run(void* pointer) {
  auto* const call = static_cast<HostCall*>(pointer);
  const auto is_done = std::make_shared<bool>(false);
  std::unique_lock lock(waiting().mutex);
  if (waiting().is_exiting) return;
  try {
    std::thread([call, is_done] {
      run_and_delete(std::unique_ptr<HostCall>(call));
      raise_flag(*is_done);
    }).detach();
  } catch (const std::system_error& error) {
    return call->failures.add(fmt::format("a stream's function found no thread: {}", error.what()));
  }
  waiting().changed.wait(lock, [&] { return *is_done || waiting().is_exiting; });
}

void HostCall::abandon_at_exit() {
  static const ForkDetector kFork;
  std::atexit([] {
    if (!kFork.has_forked()) raise_flag(waiting().is_exiting);
  });
}

}  // namespace restride::gpu
