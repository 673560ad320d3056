#include "backends/gpu/host_call.h"

#include <thread>

#include "core/check.h"
#include "core/text.h"

namespace restride::gpu {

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
  Failures& failures = call->failures;
  try {
    std::thread([call] {
      const std::unique_ptr<HostCall> owned(call);
      try {
        call->function(call->options.reads, call->options.writes);
      } catch (const std::exception& error) {
        call->failures.add(fmt::format("{} failed: {}", quote(call->options.name), error.what()));
      } catch (...) {
        call->failures.add(fmt::format("{} failed", quote(call->options.name)));
      }
    }).join();
  } catch (const std::system_error& error) {
    failures.add(fmt::format("a stream's function found no thread: {}", error.what()));
  }
}

}  // namespace restride::gpu
