#include "checkpoint/stores/data_files.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/system/pages.h"

namespace restride::checkpoint {
namespace {

/// MADV_POPULATE_WRITE (Linux 5.14) and MADV_COLLAPSE (6.1), which older C libraries do not name.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

size_t max_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(limit.rlim_cur / 4, 512);
}

/// On a disk, a page can be written back and need new space at any moment, and a store to a full
/// one is a SIGBUS. On tmpfs, a page that has been populated stays.
std::span<std::byte> map_if_in_memory(const File& file, int64_t size_bytes) {
  struct statfs system{};
  if (fstatfs(file.descriptor(), &system) != 0 || system.f_type != TMPFS_MAGIC) return {};
  // Huge pages need an address that is aligned as the file's offsets are.
  const int64_t size = round_up(size_bytes, kHugePage);
  std::byte* const start = map_aligned(size, PROT_NONE);
  if (start == nullptr) return {};
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.descriptor(), 0) ==
      MAP_FAILED) {
    munmap(start, size);
    return {};
  }
  return {start, static_cast<size_t>(size)};
}

bool write_mapped(std::span<std::byte> mapping, int64_t offset, std::span<const std::byte> bytes) {
  const int64_t lead = offset % sysconf(_SC_PAGESIZE);
  std::byte* const page = mapping.data() + offset - lead;
  if (madvise(page, lead + bytes.size(), kPopulateWrite) != 0) return false;
  std::memcpy(page + lead, bytes.data(), bytes.size());
  madvise(page, lead + bytes.size(), MADV_DONTNEED);  // mapped pages count as resident memory
  return true;
}

}  // namespace

DataFiles::DataFiles(const std::vector<CatalogFile>& files, File::Mode mode) : files_(files) {
  const size_t count = std::min(files.size(), max_open_files());
  for (size_t i = 0; i < count; ++i) open_.emplace_back(File(files[i].path, mode));
  for (size_t i = 0; i < count && mode == File::Mode::kUpdate; ++i) {
    open_[i].mapping = map_if_in_memory(open_[i].file, files[i].size_bytes);
  }
}

DataFiles::~DataFiles() {
  for (const OpenFile& open : open_) {
    if (!open.mapping.empty()) munmap(open.mapping.data(), open.mapping.size());
  }
}

void DataFiles::read(size_t file, int64_t offset, std::span<std::byte> bytes) const {
  if (file < open_.size()) {
    open_[file].file.read(offset, bytes);
  } else {
    File(files_[file].path, File::Mode::kRead).read(offset, bytes);
  }
}

void DataFiles::write(size_t file, int64_t offset, std::span<const std::byte> bytes) {
  if (file >= open_.size()) {
    File opened(files_[file].path, File::Mode::kUpdate);
    opened.write(offset, bytes);
    opened.close();
    return;
  }
  // write() is the faster way, but the kernel lets in one thread per file. The others use the
  // mapping instead of queueing.
  OpenFile& open = open_[file];
  const bool taken = !open.mapping.empty() && open.busy.exchange(true);
  if (taken && write_mapped(open.mapping, offset, bytes)) return;
  open.file.write(offset, bytes);
  if (!taken) open.busy = false;
}

void DataFiles::use_huge_pages(WorkBudget budget, const ProgressFn& progress) {
  // A thread may then have two whole huge pages mapped, which a small budget cannot afford.
  if (budget.threads < 4 * std::ssize(files_) ||
      budget.spare_bytes < 2 * kHugePage * budget.threads)
    return;
  std::vector<int64_t> pages(open_.size());
  for (size_t i = 0; i < open_.size(); ++i) {
    if (!open_[i].mapping.empty()) pages[i] = files_[i].size_bytes / kHugePage;
  }
  run_slabs(pages, budget.threads, 0, progress, [&](int64_t, size_t file, int64_t page) {
    // All hints: where they fail, writing allocates small pages or reports the error.
    std::byte* const start = open_[file].mapping.data() + page * kHugePage;
    if (madvise(start, 1, kPopulateWrite) == 0) madvise(start, kHugePage, kCollapse);
    madvise(start, kHugePage, MADV_DONTNEED);
    return 0;
  });
}

void DataFiles::close() {
  for (OpenFile& open : open_) open.file.close();
}

}  // namespace restride::checkpoint
