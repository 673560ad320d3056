#include "checkpoint/transfer/file_sinks.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>

#include "checkpoint/stores/registry.h"
#include "checkpoint/transfer/source_files.h"
#include "core/system/pages.h"
#include "core/system/settings.h"

namespace restride::checkpoint {
namespace {

/// MADV_POPULATE_WRITE (Linux 5.14) and MADV_COLLAPSE (6.1), which older C libraries do not name.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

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

class LocalFiles : public FileSink {
 public:
  LocalFiles(const std::vector<CatalogFile>& files, std::span<const size_t> numbers)
      : files_(files), count_(std::ssize(numbers)) {
    for (const size_t i : numbers.first(std::min(numbers.size(), max_open_files()))) {
      open_.try_emplace(i, files[i]);
    }
  }

  void write(size_t file, int64_t offset, std::span<const std::byte> bytes) override {
    const auto found = open_.find(file);
    if (found == open_.end()) {
      File opened(files_[file].path, File::Mode::kUpdate);
      opened.write(offset, bytes);
      opened.close();
      return;
    }
    // write() is the faster way, but the kernel lets in one thread per file. The others use the
    // mapping instead of queueing.
    OpenFile& open = found->second;
    const bool taken = !open.mapping.empty() && open.busy.exchange(true);
    if (taken && write_mapped(open.mapping, offset, bytes)) return;
    open.file.write(offset, bytes);
    if (!taken) open.busy = false;
  }

  /// On tmpfs, backs the empty files with huge pages where the kernel can. Adding small pages
  /// takes longer than filling them, and in one file it does not scale beyond a few threads.
  void use_huge_pages(WorkBudget budget, const ProgressFn& progress) {
    // Many threads with a file each are bound by memory, which zeroing huge pages would use too.
    if (budget.threads * settings().ranks_on_host > 4 && budget.threads < 4 * count_) return;
    // A thread may then have two whole huge pages mapped, which a small budget cannot afford.
    if (budget.spare_bytes < 2 * kHugePage * budget.threads) return;
    std::vector<std::byte*> mappings;
    std::vector<int64_t> pages;
    for (const auto& [i, open] : open_) {
      mappings.push_back(open.mapping.data());
      pages.push_back(open.mapping.empty() ? 0 : files_[i].size_bytes / kHugePage);
    }
    run_slabs(pages, {.threads = budget.threads, .progress = progress},
              [&](int64_t, size_t file, int64_t page) {
                // All hints: where they fail, writing allocates small pages or reports the error.
                std::byte* const start = mappings[file] + page * kHugePage;
                if (madvise(start, 1, kPopulateWrite) == 0) madvise(start, kHugePage, kCollapse);
                madvise(start, kHugePage, MADV_DONTNEED);
                return 0;
              });
  }

  void close() override {
    for (auto& [i, open] : open_) open.file.close();
  }

 private:
  struct OpenFile {
    explicit OpenFile(const CatalogFile& of)
        : file(of.path, File::Mode::kUpdate), mapping(map_if_in_memory(file, of.size_bytes)) {}
    ~OpenFile() {
      if (!mapping.empty()) munmap(mapping.data(), mapping.size());
    }

    File file;
    std::span<std::byte> mapping;  // only on tmpfs
    std::atomic<bool> busy{false};
  };

  const std::vector<CatalogFile>& files_;
  int64_t count_;
  std::map<size_t, OpenFile> open_;
};

class StoredFiles : public FileSink {
 public:
  StoredFiles(const std::vector<CatalogFile>& files, std::span<const size_t> numbers,
              int64_t memory_bytes) {
    for (const size_t i : numbers) {
      Upload& upload = uploads_[i];
      upload.writer =
          create_file(files[i].path, files[i].size_bytes, memory_bytes / std::ssize(numbers));
      upload.literals = files[i].literals;
      upload.end = upload.write_literals(0);
    }
  }

  void write(size_t file, int64_t offset, std::span<const std::byte> bytes) override {
    Upload& upload = uploads_.at(file);
    std::unique_lock lock(mutex_);
    advanced_.wait(lock, [&] { return upload.end == offset || is_abandoned_; });
    if (is_abandoned_) return;
    lock.unlock();
    upload.writer->write(bytes);
    const int64_t end = upload.write_literals(offset + std::ssize(bytes));
    lock.lock();
    upload.end = end;
    advanced_.notify_all();
  }

  void abandon() override {
    const std::scoped_lock lock(mutex_);
    is_abandoned_ = true;
    advanced_.notify_all();
  }

  void close() override {
    for (auto& [i, upload] : uploads_) upload.writer->commit();
  }

 private:
  struct Upload {
    std::unique_ptr<FileWriter> writer;
    std::span<const Literal> literals;
    int64_t end = 0;

    /// Those that follow on from `offset`. Returns where they end.
    int64_t write_literals(int64_t offset) {
      for (; !literals.empty() && literals[0].offset_bytes == offset;
           literals = literals.subspan(1)) {
        writer->write(std::as_bytes(std::span(*literals[0].bytes)));
        offset += std::ssize(*literals[0].bytes);
      }
      return offset;
    }
  };

  std::map<size_t, Upload> uploads_;
  std::mutex mutex_;
  std::condition_variable advanced_;
  bool is_abandoned_ = false;
};

}  // namespace

void create_with_literals(CatalogFile& file, const Path& folder) {
  File created(folder / file.path, File::Mode::kCreate);
  for (const Literal& literal : std::exchange(file.literals, {})) {
    created.write(literal.offset_bytes, *literal.bytes);
  }
  created.resize(file.size_bytes);
  created.close();
}

void sync_files(const std::vector<CatalogFile>& files, std::span<const size_t> numbers,
                const ProgressFn& progress) {
  for (const size_t i : numbers) {
    if (!store_of(files[i].path)) File(files[i].path, File::Mode::kRead).sync();
    if (progress) progress(0, 0);
  }
}

std::unique_ptr<FileSink> open_local_files(const std::vector<CatalogFile>& files,
                                           std::span<const size_t> numbers, WorkBudget budget,
                                           const ProgressFn& progress) {
  auto sink = std::make_unique<LocalFiles>(files, numbers);
  sink->use_huge_pages(budget, progress);
  return sink;
}

std::unique_ptr<FileSink> open_stored_files(const std::vector<CatalogFile>& files,
                                            std::span<const size_t> numbers, int64_t memory_bytes) {
  return std::make_unique<StoredFiles>(files, numbers, memory_bytes);
}

}  // namespace restride::checkpoint
