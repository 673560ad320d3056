#include "core/settings.h"

#include <cstdlib>

#include "core/check.h"
#include "core/process_wide.h"
#include "core/text.h"

namespace restride {

Settings parse_settings(FunctionRef<const char*(const char*)> lookup) {
  const auto text = [&](const char* name) {
    const char* value = lookup(name);
    return trim(value != nullptr ? value : "");
  };
  // These variables belong to other programs, so a value we cannot read is not our error.
  const auto count = [&](const char* name) {
    const std::optional<int64_t> value = parse_int(trim(split(text(name), ',').front()));
    return value > 0 ? value : std::nullopt;
  };

  Settings result;
  result.num_threads = count("OMP_NUM_THREADS");
  for (const char* name : {"MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"}) {
    result.ranks_on_host = count(name).value_or(result.ranks_on_host);
  }
  result.simd = text("RESTRIDE_SIMD");
  if (const std::string_view size = text("RESTRIDE_CACHED_MEMORY"); !size.empty()) {
    result.cached_memory_bytes = parse_size(size);
    RESTRIDE_CHECK(result.cached_memory_bytes,
                   "RESTRIDE_CACHED_MEMORY: {} is not a size such as 512MiB", quote(size));
  }

  for (const auto& [name, suffix] : {std::pair("HOME", "/.cache/restride"),
                                     {"XDG_CACHE_HOME", "/restride"},
                                     {"RESTRIDE_CACHE_DIR", ""}}) {
    if (!text(name).empty()) result.cache_folder = std::string(text(name)) + suffix;
  }
  for (const char* name : {"CUDA_PATH", "CUDA_HOME"}) {
    if (!text(name).empty()) result.cuda_home = text(name);
  }
  result.nvrtc = text("RESTRIDE_NVRTC");
  if (const std::string_view number = text("RESTRIDE_CUDA_DEVICES"); !number.empty()) {
    result.cuda_devices = parse_int(number).value_or(0);
    RESTRIDE_CHECK(1 <= result.cuda_devices && result.cuda_devices <= 64,
                   "RESTRIDE_CUDA_DEVICES: {} is not a number from 1 to 64", quote(number));
  }
  result.cuda_peer_access = text("RESTRIDE_CUDA_PEER_ACCESS");
  return result;
}

const Settings& settings() {
  return process_wide(
      [] { return parse_settings([](const char* name) { return std::getenv(name); }); });
}

}  // namespace restride
