#include <array>
#include <cstdio>

#include "backends/sim/backend.h"
#include "core/check.h"
#include "core/text.h"
#include "restride/runtime/simulate.h"
#include "runtime/device/runtime.h"
#include "runtime/device/wiring.h"

namespace restride {
namespace {

constexpr int kMaxDevices = 64;

void check(const SimulateOptions& options) {
  RESTRIDE_CHECK(1 <= options.devices && options.devices <= kMaxDevices,
                 "simulate: devices is {}; it must be from 1 to {}", options.devices, kMaxDevices);
  RESTRIDE_CHECK(options.total_memory > 0, "simulate: total_memory is {}; it must be positive",
                 options.total_memory);
  RESTRIDE_CHECK(options.max_delay >= 0, "simulate: max_delay is {}; it must be 0 or more",
                 options.max_delay);
}

[[noreturn]] void refuse_second() {
  if (const std::shared_ptr<runtime::Runtime> running = runtime::Runtime::find(DeviceType::kSim)) {
    running->checked("simulate");
  }
  fail<DeviceError>("simulate: a simulation is running already; one runs at a time");
}

}  // namespace

PeerAccess parse_peer_access(std::string_view name) {
  return parse_choice<PeerAccess>("simulate: peer_access", name, runtime::kPeerAccessNames);
}

std::string_view to_string(PeerAccess access) {
  return runtime::kPeerAccessNames.at(static_cast<size_t>(access));
}

struct Simulation::State {
  std::shared_ptr<sim::SimBackend> backend;
  std::shared_ptr<runtime::Runtime> runtime;
  ForkDetector fork{};
};

Simulation::Simulation(const SimulateOptions& options) : state_(std::make_unique<State>()) {
  check(options);
  // Before the backend opens its trace, which may have the running one's path.
  if (runtime::Runtime::find(DeviceType::kSim)) refuse_second();
  state_->backend = std::make_shared<sim::SimBackend>(options);
  state_->runtime = std::make_shared<runtime::Runtime>(DeviceType::kSim, state_->backend);
  if (!state_->runtime->install()) refuse_second();
}

Simulation::~Simulation() {
  try {
    finish();
  } catch (const std::exception& error) {
    std::fputs("restride: a simulation ended with an error: ", stderr);
    std::fputs(error.what(), stderr);
    std::fputs("\n", stderr);
  }
}

std::vector<std::string> Simulation::races() const {
  if (state_->fork.has_forked()) state_->runtime->checked("races");
  return state_->backend->reports().all();
}

void Simulation::finish() {
  if (!state_->runtime->is_usable()) return;
  std::optional<std::string> error;
  try {
    error = state_->backend->drain();
  } catch (...) {
    abandon();
    throw;
  }
  std::exception_ptr failure;
  try {
    state_->runtime->after_wait();
  } catch (...) {
    failure = std::current_exception();
  }
  state_->backend->stop();
  state_->runtime->close();
  try {
    state_->backend->save_trace();
  } catch (const OSError&) {
    if (!failure) failure = std::current_exception();
  }
  if (const sim::Reports reports = state_->backend->reports(); !reports.all().empty()) {
    throw RaceError(reports.summary());
  }
  if (error) throw DeviceError(*error);
  if (failure) std::rethrow_exception(failure);
}

void Simulation::abandon() {
  if (!state_->runtime->is_usable()) return;
  state_->backend->stop();
  state_->runtime->close();
}

}  // namespace restride
