#include "distributed/transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <random>

#include "core/arithmetic.h"
#include "core/system/process_wide.h"
#include "distributed/transport/shm/shared_pages.h"
#include "runtime/device/interprocess.h"

namespace restride::distributed {
namespace {

constexpr int64_t kLargestPageBytes = 64 * kKiB;

/// Each member locks one byte. The kernel drops such a lock however the process ends, and a forked
/// child, which would keep a socket or a pipe open, does not inherit it.
struct flock lock_of(int member) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = member;
  lock.l_len = 1;
  return lock;
}

/// Forked processes share it, so it tells them from strangers, and their pids from each other.
const uint64_t& process_token() {
  return process_wide([] {
    std::random_device random;
    return uint64_t{random()} << 32 | random();
  });
}

}  // namespace

Segment::Offsets::Offsets(const Sizes& sizes)
    : members(128),
      flags(members + int64_t{sizeof(Member)} * sizes.members),
      ports(flags + int64_t{sizeof(SequenceFlag)} * 2 * (sizes.members + 1)),
      rings(ports + int64_t{sizeof(Port)} * sizes.hosts),
      slots(round_up(rings + int64_t{sizeof(Ring)} * sizes.members * sizes.members, 4 * kKiB)),
      fragments(slots + 2 * sizes.slot_bytes * sizes.members),
      bundles(fragments + sizes.fragment_bytes * kFragments * sizes.members * sizes.members),
      stalls(round_up(bundles + 2 * kMaxMessageBytes * sizes.hosts, 128)),
      stream_flags(round_up(stalls + int64_t{sizeof(Stall)} * sizes.members, kLargestPageBytes)),
      end(stream_flags +
          round_up(int64_t{sizeof(runtime::StreamFlag)} * 2 * sizes.members * sizes.members,
                   kLargestPageBytes)) {}

Descriptor Segment::create(const Sizes& sizes) { return create_shared_pages(Offsets(sizes).end); }

Segment::Segment(Descriptor file, const Sizes& sizes, int own)
    : file_(std::move(file)), sizes_(sizes), at_(sizes) {
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) cannot("receive shared memory");
  if (status.st_size != at_.end) {
    fail<MismatchError>("init: the ranks disagree on the size of the group");
  }
  struct flock lock = lock_of(own);
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) cannot("lock this rank's place in shared memory");
  void* const base = mmap(nullptr, at_.end, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (base == MAP_FAILED) cannot("map shared memory");
  base_ = static_cast<std::byte*>(base);
  // A core dump would allocate every page.
  madvise(base, at_.end, MADV_DONTDUMP);
  Member& self = member(own);
  self.pid = getpid();
  self.token = process_token();
  self.token_address = reinterpret_cast<uintptr_t>(&process_token());
}

Segment::~Segment() { munmap(base_, at_.end); }

std::byte* Segment::fragment(int from, int to, uint64_t number) const {
  const auto index =
      (from * sizes_.members + to) * kFragments + static_cast<int>(number % kFragments);
  return base_ + at_.fragments + index * sizes_.fragment_bytes;
}

bool Segment::is_alive(int i) const {
  // A process does not see its own locks.
  if (member(i).pid == getpid() && member(i).token == process_token()) return true;
  struct flock lock = lock_of(i);
  return fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool Segment::can_read(int i) const {
  // In another pid namespace the number means another process, perhaps a fork of the same parent.
  struct flock lock = lock_of(i);
  if (fcntl(file_.get(), F_GETLK, &lock) != 0) return false;
  if ((lock.l_type == F_UNLCK ? getpid() : lock.l_pid) != member(i).pid) return false;
  uint64_t token = 0;
  return read(i, member(i).token_address, reinterpret_cast<std::byte*>(&token), sizeof(token)) &&
         token == member(i).token;
}

bool Segment::read(int i, uint64_t address, std::byte* to, int64_t size_bytes) const {
  // One call moves less than 2 GiB.
  for (int64_t done = 0; done < size_bytes;) {
    const auto left = static_cast<size_t>(size_bytes - done);
    const iovec local{to + done, left};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const iovec remote{reinterpret_cast<void*>(address + done), left};
    const ssize_t moved = process_vm_readv(member(i).pid, &local, 1, &remote, 1, 0);
    if (moved <= 0) return false;
    done += moved;
  }
  return true;
}

}  // namespace restride::distributed
