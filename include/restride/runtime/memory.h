#pragma once

// A device's caching allocator. A block belongs to the stream that was current when it was
// allocated, and returns to it as soon as it is freed, work pending or not; see
// Tensor::record_stream. The CPU keeps no statistics, and is refused where they are asked for.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "restride/runtime/device.h"

namespace restride {

/// PyTorch's keys: {allocated,reserved,active,requested}_bytes.{all,small_pool,large_pool}.
/// {current,peak,allocated,freed}, num_alloc_retries and num_ooms.
RESTRIDE_API std::map<std::string, int64_t> memory_stats(
    std::optional<Device> device = std::nullopt);
RESTRIDE_API int64_t memory_allocated(std::optional<Device> device = std::nullopt);
RESTRIDE_API int64_t max_memory_allocated(std::optional<Device> device = std::nullopt);
RESTRIDE_API int64_t memory_reserved(std::optional<Device> device = std::nullopt);
RESTRIDE_API void reset_peak_memory_stats(std::optional<Device> device = std::nullopt);

/// Returns the freed memory that is kept for reuse: the host's, and that of every device, for which
/// it synchronizes the devices that have any.
RESTRIDE_API void empty_cache();

}  // namespace restride
