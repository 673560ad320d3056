#pragma once

// What a kind of device provides. Backends hold no policy: the Executor decides what runs, in what
// order, and what stays alive meanwhile.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "plan/plan.h"
#include "runtime/storage.h"

namespace restride {

/// A plan in the form that one backend launches. Immutable and free of addresses.
class Program {
 public:
  virtual ~Program() = default;
  /// The backend's decisions, a line per kernel.
  virtual std::string describe() const = 0;
  /// The memory that the program itself takes.
  virtual int64_t size_bytes() const = 0;
};

/// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  /// Whether all work before that point has finished.
  virtual bool query() = 0;
  virtual void synchronize() = 0;
};

/// Runs launches in the order given.
class Stream {
 public:
  virtual ~Stream() = default;
  /// `addresses` has the first element of each of the plan's buffers, and is valid only during the
  /// call. The program and the buffers stay valid until the launch has finished.
  virtual void launch(const Program& program, std::span<std::byte* const> addresses) = 0;
  virtual std::unique_ptr<Event> record() = 0;
  virtual void synchronize() = 0;
};

struct Capabilities {
  int device_count = 0;
  /// Whether a launch may still be running when it returns.
  bool asynchronous = false;
  std::string description;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual const Capabilities& capabilities() const = 0;
  /// Aligned to 64 bytes at least. Throws MemoryError.
  virtual std::shared_ptr<Storage> allocate(int device_index, int64_t size_bytes) = 0;
  virtual void empty_cache() = 0;
  virtual std::unique_ptr<const Program> compile(const Plan& plan) = 0;
  /// The stream on which this thread's work for the device goes.
  virtual Stream& current_stream(int device_index) = 0;
};

/// Defined by the backend itself, so that this layer includes nothing of it.
std::unique_ptr<Backend> make_cpu_backend();

}  // namespace restride
