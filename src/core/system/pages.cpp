#include "core/system/pages.h"

#include <sys/mman.h>

namespace restride {

std::byte* map_aligned(int64_t size_bytes, int protection) {
  void* mapped =
      mmap(nullptr, size_bytes + kHugePage, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(mapped) % kHugePage);
  std::byte* const start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + size_bytes, kHugePage - lead);
  return start;
}

}  // namespace restride
