#pragma once

// Keeps compiled kernels from one run of a program to the next.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace restride::cuda {

/// Compiled kernels, a file each. Any number of processes may share the folder. Trouble with it is
/// never an error: it only costs a compilation.
class DiskCache {
 public:
  /// With an empty path, nothing is kept.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Nothing if the entry is absent or damaged.
  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace restride::cuda
