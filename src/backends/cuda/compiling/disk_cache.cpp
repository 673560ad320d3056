#include "backends/cuda/compiling/disk_cache.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "core/arithmetic.h"
#include "core/hash.h"

namespace restride::cuda {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestEntryBytes = 256 * kMiB;

/// An entry is this and then the value. It holds the whole key, so names may collide.
std::string header_of(std::string_view key, std::string_view value) {
  return fmt::format("restride kernel {:016x}\n{}\n", hash_of(value), key);
}

}  // namespace

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / fmt::format("{:016x}.kernel", hash_of(key));
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  std::error_code error;
  const uintmax_t size = fs::file_size(path_of(key), error);  // fails for all but regular files
  const size_t header_bytes = header_of(key, "").size();
  if (error || size <= header_bytes || size > kLargestEntryBytes) return std::nullopt;
  std::string entry(size, '\0');
  std::ifstream(path_of(key), std::ios::binary).read(entry.data(), std::ssize(entry));
  std::string value = entry.substr(header_bytes);
  return entry.starts_with(header_of(key, value)) ? std::optional(std::move(value)) : std::nullopt;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  // Readers see the old entry or the new one, never a part.
  std::string temporary = path_of(key).native() + ".XXXXXX";
  const int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) return;
  const std::string entry = header_of(key, value).append(value);
  const bool is_written = write(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  if (close(descriptor) != 0 || !is_written ||
      std::rename(temporary.c_str(), path_of(key).c_str()) != 0) {
    unlink(temporary.c_str());
  }
}

}  // namespace restride::cuda
