#include "restride/runtime/stream.h"

#include <algorithm>

#include "core/check.h"
#include "core/system/process_wide.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"

namespace restride {
namespace {

/// A record, and the stream that keeps its backend alive.
struct Mark {
  std::shared_ptr<runtime::StreamState> stream;
  std::shared_ptr<runtime::NativeEvent> native;

  static Mark on(const Stream& stream, std::string_view op, bool timed = false) {
    stream.state()->runtime.checked(op);
    try {
      return {stream.state(), stream.state()->queue.record(timed)};
    } catch (...) {
      rethrow_naming(op);
    }
  }

  bool query(std::string_view op) const {
    if (!native) return true;
    runtime::Runtime& runtime = stream->runtime.checked(op);
    try {
      if (!native->query()) return false;
      runtime.after_wait();
      return true;
    } catch (...) {
      rethrow_naming(op);
    }
  }

  void synchronize(std::string_view op) const {
    if (!native) return;
    runtime::Runtime& runtime = stream->runtime.checked(op);
    try {
      native->synchronize();
      runtime.after_wait();
    } catch (...) {
      rethrow_naming(op);
    }
  }

  void hold_back(runtime::StreamState& waiter, std::string_view op) const {
    waiter.runtime.checked(op);
    if (!native) return;
    if (&stream->runtime == &waiter.runtime) {
      waiter.queue.wait(*native);
    } else {
      synchronize(op);  // two backends can meet only on the host
    }
  }
};

}  // namespace

struct Event::State {
  bool timed = false;
  /// Shared by all events: a record is two pointers, swapped under it.
  static ForkSafeMutex& mutex() {
    return process_wide([] { return ForkSafeMutex(); });
  }

  Mark latest() {
    const std::scoped_lock lock(mutex());
    return mark;
  }

  Mark mark;
};

Stream::Stream(std::optional<Device> device, int priority) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  *this = runtime->share(runtime->pooled_stream(device->index, std::clamp(priority, -1, 1)));
}

Device Stream::device() const { return {state_->runtime.type(), state_->spec.device}; }
int Stream::priority() const { return state_->spec.priority; }
int64_t Stream::stream_id() const { return state_->spec.stream_id; }
uintptr_t Stream::native_handle() const { return state_->queue.handle(); }

void Stream::wait_event(const Event& event) const {
  event.state_->latest().hold_back(*state_, "wait_event");
}

void Stream::wait_stream(const Stream& other) const {
  Mark::on(other, "wait_stream").hold_back(*state_, "wait_stream");
}

Event Stream::record_event() const {
  Event event;
  event.record(*this);
  return event;
}

bool Stream::query() const { return Mark::on(*this, "query").query("query"); }

void Stream::synchronize() const { Mark::on(*this, "synchronize").synchronize("synchronize"); }

void Stream::launch(StreamFunction function, const LaunchOptions& options, Where where) const {
  const runtime::CallScope scope(where);
  RESTRIDE_CHECK(function != nullptr, "launch: the function is empty");
  state_->runtime.checked("launch").executor().call(*state_, std::move(function), options);
}

Event::Event(bool enable_timing) : state_(std::make_shared<State>()) {
  state_->timed = enable_timing;
}

void Event::record(const std::optional<Stream>& stream) const {
  const Stream target = stream ? *stream : current_stream();
  if (const std::optional<Device> fixed = device()) {
    RESTRIDE_CHECK(*fixed == target.device(),
                   "record: the event was first recorded on {}, and cannot move to a stream of {}",
                   to_string(*fixed), to_string(target.device()));
  }
  Mark mark = Mark::on(target, "record", state_->timed);
  const std::scoped_lock lock(State::mutex());
  std::swap(state_->mark, mark);  // the old one is released after the lock
}

void Event::wait(const std::optional<Stream>& stream) const {
  (stream ? *stream : current_stream()).wait_event(*this);
}

bool Event::query() const { return state_->latest().query("query"); }

void Event::synchronize() const { state_->latest().synchronize("synchronize"); }

double Event::elapsed_time(const Event& end) const {
  RESTRIDE_CHECK(enable_timing() && end.enable_timing(),
                 "elapsed_time: both events must be created with enable_timing");
  const Mark first = state_->latest();
  const Mark second = end.state_->latest();
  RESTRIDE_CHECK(first.native && second.native, "elapsed_time: both events must be recorded");
  RESTRIDE_CHECK(&first.stream->runtime.checked("elapsed_time") ==
                     &second.stream->runtime.checked("elapsed_time"),
                 "elapsed_time: the events are on {} and {}; they need one device type",
                 to_string(*device()), to_string(*end.device()));
  if (!first.query("elapsed_time") || !second.query("elapsed_time")) {
    fail<Error>("elapsed_time: both events must be completed; synchronize them first");
  }
  return first.native->milliseconds_to(*second.native);
}

bool Event::enable_timing() const { return state_->timed; }

std::optional<Device> Event::device() const {
  const Mark mark = state_->latest();
  return mark.stream ? std::optional(Stream(mark.stream).device()) : std::nullopt;
}

uintptr_t Event::event_id() const {
  const Mark mark = state_->latest();
  return mark.native ? mark.native->handle() : 0;
}

Stream current_stream(std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  return runtime->share(*runtime->current_stream(device->index));
}

Stream default_stream(std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  return runtime->share(runtime->default_stream(device->index));
}

void set_stream(const Stream& stream) {
  runtime::StreamState& state = *stream.state();
  state.runtime.checked("set_stream").set_current_device(state.spec.device);
  state.runtime.current_stream(state.spec.device) = &state;
}

Stream get_stream_from_external(uintptr_t handle, std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  return runtime->share(runtime->external_stream(device->index, handle));
}

StreamGuard::StreamGuard(const Stream& stream)
    : of_previous_device_(current_stream(
          Device{stream.state()->runtime.checked("set_stream").type(), Device::kCurrent})),
      of_own_device_(current_stream(stream.device())) {
  set_stream(stream);
}

StreamGuard::~StreamGuard() {
  runtime::Runtime& runtime = of_own_device_.state()->runtime;
  if (!runtime.is_usable()) return;
  for (const Stream* stream : {&of_own_device_, &of_previous_device_}) {
    runtime.current_stream(stream->state()->spec.device) = stream->state().get();
  }
  runtime.restore_current_device(of_previous_device_.state()->spec.device);
}

}  // namespace restride
