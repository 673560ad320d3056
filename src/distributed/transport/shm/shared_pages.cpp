#include "distributed/transport/shm/shared_pages.h"

#include <sys/mman.h>
#include <sys/stat.h>

namespace restride::distributed {

Descriptor create_shared_pages(int64_t size_bytes) {
  Descriptor file(memfd_create("restride", MFD_CLOEXEC));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 || ftruncate(file.get(), size_bytes) != 0)
    cannot("create shared memory");
  return file;
}

std::shared_ptr<runtime::Storage> map_shared_pages(const Descriptor& file, int64_t size_bytes) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) cannot("take another process's shared memory");
  if (status.st_size < size_bytes) {
    fail<Error>("another process has shared {} bytes in place of {}", status.st_size, size_bytes);
  }
  void* const data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) cannot("map shared memory");
  return std::make_shared<runtime::Storage>(
      runtime::Storage{.data = static_cast<std::byte*>(data),
                       .size_bytes = size_bytes,
                       .owner = {data, [size_bytes](void* own) { munmap(own, size_bytes); }}});
}

}  // namespace restride::distributed
