#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace restride::cuda {

/// A launch's arguments may take this much, so a table up to it needs no memory of its own.
inline constexpr int64_t kInlineTableBytes = 4096;
inline constexpr const char* kKernelName = "restride_moves";

struct SourceFile {
  /// As an #include names it.
  const char* name;
  const char* text;
};

/// The kernels' files, which the build compiles in as text.
std::span<const SourceFile> kernel_files();

/// `generated` is the result of gpu::kernel_source.
std::string with_entry_point(std::string_view generated, bool has_inline_table);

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

/// The newest NVRTC whose output a driver of this version (12090 for 12.9) can load.
std::unique_ptr<Compiler> load_nvrtc(int driver_version);

}  // namespace restride::cuda
