#pragma once

// Compiles generated kernels with NVRTC.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace restride::cuda {

/// A table that is the launch's argument needs no memory of its own, and is faster to read. The
/// argument's size is compiled in, and a launch pays for all of it.
inline constexpr int64_t kSmallTableBytes = 2048;
inline constexpr int64_t kMediumTableBytes = 8192;
inline constexpr int64_t kLargeTableBytes = 32000;

/// The size of the argument for a table, or 0 if it goes to device memory.
constexpr int64_t inline_size(int64_t table_bytes) {
  if (table_bytes <= kSmallTableBytes) return kSmallTableBytes;
  if (table_bytes <= kMediumTableBytes) return kMediumTableBytes;
  return table_bytes <= kLargeTableBytes ? kLargeTableBytes : 0;
}

inline constexpr const char* kKernelName = "restride_moves";

struct SourceFile {
  /// As an #include names it.
  const char* name;
  const char* text;
};

/// The kernels' files, which the build compiles in as text.
std::span<const SourceFile> kernel_files();

/// `generated` is the result of gpu::kernel_source.
std::string with_entry_point(std::string_view generated, int64_t inline_bytes);

/// For the task of this name and form. Its kernel is "restride_" and that name, and reads no more
/// than kTaskArgumentBytes of its argument.
std::string task_source(std::string_view name, uint32_t form);
inline constexpr int64_t kTaskArgumentBytes = 512;

/// Thread-safe. Failures throw DeviceError.
class Compiler {
 public:
  virtual ~Compiler() = default;
  /// "NVRTC 12.9".
  virtual std::string name() const = 0;
  /// All that the result depends on, besides the source.
  virtual std::string settings(int capability) const = 0;
  /// A module that the driver loads. `capability` is 90 for 9.0.
  virtual std::string compile(const std::string& source, int capability) const = 0;
};

/// The one at `path`; or if that is empty, the newest whose output a driver of this version (12090
/// for 12.9) can load.
std::unique_ptr<Compiler> load_nvrtc(const std::string& path, int driver_version);

}  // namespace restride::cuda
