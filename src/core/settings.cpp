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
  return result;
}

const Settings& settings() {
  return process_wide(
      [] { return parse_settings([](const char* name) { return std::getenv(name); }); });
}

}  // namespace restride
