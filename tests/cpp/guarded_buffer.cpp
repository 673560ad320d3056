#include "guarded_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>
#include <random>

#include "core/arithmetic.h"

namespace restride::test {

GuardedBuffer::GuardedBuffer(int64_t size_bytes, int64_t slack_bytes, bool at_end, uint64_t seed) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t inner = round_up(size_bytes + slack_bytes + 1, page);
  void* mapped = mmap(nullptr, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  accessible_ = {static_cast<std::byte*>(mapped) + page, static_cast<size_t>(inner)};
  mprotect(accessible_.data(), inner, PROT_READ | PROT_WRITE);
  data_ = accessible_.data() + (at_end ? inner - size_bytes - slack_bytes : slack_bytes);
  std::mt19937_64 engine(seed);
  for (int64_t i = 0; i < inner; i += 8) {
    const uint64_t word = engine();
    std::memcpy(&accessible_[i], &word, 8);
  }
}

GuardedBuffer::~GuardedBuffer() {
  const int64_t page = sysconf(_SC_PAGESIZE);
  munmap(accessible_.data() - page, accessible_.size() + 2 * page);
}

}  // namespace restride::test
