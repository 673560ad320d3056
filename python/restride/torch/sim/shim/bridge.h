#pragma once

// What the shim needs of restride. The shim is compiled later, against the user's PyTorch, so this
// header knows neither side's types. Any thread may call, with or without the GIL.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace restride::shim {

/// The device of host memory.
inline constexpr int kHost = -1;
/// The dtype of elements that restride can only copy.
inline constexpr int kOpaque = -1;

struct View {
  /// The first element.
  void* data = nullptr;
  int device = kHost;
  /// From Bridge::find_dtype.
  int dtype = kOpaque;
  int64_t itemsize = 1;
  std::span<const int64_t> shape{};
  std::span<const int64_t> strides{};
  /// For host memory that a device may go on using after the call: its c10::StorageImpl.
  std::shared_ptr<void> owner{};
};

struct Accesses {
  std::string_view op;
  std::span<const View> reads;
  std::span<const View> writes;
};

struct Number {
  enum class Kind : uint8_t { kBool, kInteger, kReal, kComplex };

  Kind kind = Kind::kInteger;
  int64_t integer = 0;
  double real = 0;
  double imaginary = 0;
};

/// A tensor if there is one, and else a number.
struct Term {
  const View* tensor = nullptr;
  Number number{};
};

struct StreamId {
  int device = 0;
  int64_t id = 0;
};

struct Block {
  void* data = nullptr;
  std::shared_ptr<void> owner{};
};

class Bridge {
 public:
  enum class Failure : uint8_t { kRuntime, kOutOfMemory };
  /// Every error leaves through this, which throws PyTorch's exception.
  void (*raise)(Failure, const std::string& message) = nullptr;

  /// 0 between simulations.
  virtual int device_count() noexcept = 0;
  /// Whether PyTorch has used the running simulation.
  virtual bool is_started() noexcept = 0;
  virtual int current_device() = 0;
  virtual void set_device(int device) = 0;
  virtual void synchronize_device(int device) = 0;
  virtual bool has_fp64() = 0;

  virtual StreamId current_stream(int device) = 0;
  virtual StreamId new_stream(int device, int priority) = 0;
  /// The current device stays.
  virtual void set_current_stream(StreamId stream) = 0;
  virtual uintptr_t native_handle(StreamId stream) = 0;
  virtual bool query_stream(StreamId stream) = 0;
  virtual void synchronize_stream(StreamId stream) = 0;

  virtual void* new_event(bool timed) = 0;
  virtual void delete_event(void* event) noexcept = 0;
  virtual void record(void* event, StreamId stream) = 0;
  virtual void wait(void* event, StreamId stream) = 0;
  virtual bool query_event(void* event) = 0;
  virtual void synchronize_event(void* event) = 0;
  virtual double elapsed_milliseconds(void* start, void* end) = 0;

  /// For the device's current stream; on the host, pinned.
  virtual Block allocate(int device, size_t size_bytes) = 0;
  virtual int device_of(const void* address) = 0;
  virtual bool is_pinned(const void* address) noexcept = 0;
  virtual void record_stream(const void* address, StreamId stream) = 0;
  virtual void empty_cache() = 0;
  virtual std::map<std::string, int64_t> memory_stats(int device) = 0;
  virtual void reset_peaks(int device) = 0;
  virtual void reset_totals(int device) = 0;
  virtual int64_t total_memory(int device) = 0;

  /// The caller is about to run a kernel itself, as the next work of the device's current stream.
  /// What comes before it has run on return, but the host has not waited, as the checker sees it.
  virtual void take_turn(int device, const Accesses& accesses) = 0;
  /// That kernel's results, whose memory is known only now.
  virtual void extend_turn(int device, const Accesses& accesses) = 0;
  /// A plain copy by the host, on all threads.
  virtual void copy_bytes(void* dst, const void* src, int64_t size_bytes) = 0;
  /// The host is about to touch host memory.
  virtual void announce(const Accesses& accesses) = 0;

  virtual int find_dtype(std::string_view name) noexcept = 0;
  // restride's own kernels. Each returns false, having done nothing, if it refuses the arguments.
  virtual bool copy(const View& dst, const View& src, bool non_blocking) = 0;
  virtual bool fill(const View& dst, const Number& value) = 0;
  virtual bool apply(std::string_view op, std::span<const Term> terms, const View& out) = 0;
  virtual bool cat(std::span<const View> xs, int64_t dim, const View& out) = 0;
  virtual bool pad(const View& x, std::span<const int64_t> amounts, const Number& value,
                   const View& out) = 0;

 protected:
  /// Trivial, because PyTorch frees tensors until the very end of the process.
  ~Bridge() = default;
};

}  // namespace restride::shim
