#pragma once

// What one thread of a launch does. A platform's entry point calls `begin`, and if that returns
// true, which it does for a whole block or none of it, a barrier and then `finish`.
// Reductions have barriers of their own within `begin`.

#include "backends/gpu/kernels/reductions.h"
#include "backends/gpu/kernels/tiles.h"

namespace restride::gpu {

/// A block of a launch, and its place in its job.
class Block {
 public:
  Block(Table table, uint32_t block, uint8_t* shared) : table_(table), shared_(shared) {
    const TableHeader& header = *table.at<TableHeader>(0);
    const uint32_t place = header.round.divide(block);
    const Slot* slot = following<Slot>(header);
    RESTRIDE_NO_UNROLL
    for (uint32_t count = header.num_slots; count > 1; count -= count / 2) {
      if (slot[count / 2].first <= place) slot += count / 2;
    }
    job_at_ = slot->job_at;
    const uint64_t progress = block * slot->rate;
    block_ = static_cast<uint32_t>(progress >> 32) + (place - slot->first);
    round_end_ = static_cast<uint32_t>((progress + slot->rate) >> 32);
  }

  /// The job's words lie around this.
  const uint8_t* job_address() const { return table_.at<uint8_t>(job_at_); }

 protected:
  bool is_idle() const { return block_ >= smaller(round_end_, job().blocks); }
  const JobHeader& job() const { return *table_.at<JobHeader>(job_at_); }
  const RowJob& rows() const { return *table_.at<RowJob>(job_at_); }
  uint32_t first_thread() const { return block_ * kBlockThreads; }
  Tile tile() const { return {table_, *table_.at<TileJob>(job_at_), block_, shared_}; }
  Table table() const { return table_; }
  template <class Body>
  ReductionIo<Body> team(uint32_t thread) const {
    return {table_, *table_.at<ReductionJob>(job_at_), block_, thread, shared_};
  }

 private:
  Table table_;
  uint8_t* shared_;
  uint32_t job_at_ = 0;
  uint32_t block_ = 0;
  uint32_t round_end_ = 0;
};

/// A body computes its outputs from its inputs through an Io. Jobs name it by its place here.
template <class... Bodies>
class Kernel : public Block {
 public:
  using Block::Block;

  bool begin(uint32_t thread) const {
    if (is_idle()) return false;
    if (job().body != kTiledJob) {
      uint32_t number = 0;
      ((job().body == number++ ? run_rows<Bodies>(thread) : void()), ...);
      return false;
    }
    if constexpr ((Bodies::kIsTiled || ...)) {
      fill_image(thread);
      return true;
    }
    return false;
  }

  void finish(uint32_t thread) const {
    const Tile own = tile();
    const TileWriter writer(own);
    writer.write_whole_vectors(thread);
    writer.write_partial_vectors(thread);
  }

 private:
  template <class Body>
  void run_rows(uint32_t thread) const {
    if constexpr (requires { Body::kIsColumnar; }) {
      Body::run(team<Body>(thread));
    } else if constexpr (!Body::kIsTiled) {
      thread += first_thread();
      if (thread >= rows().threads) return;
      RowIo<Body> io(table(), rows(), thread);
      if (io.has_work()) Body::run(io);
    }
  }

  void fill_image(uint32_t thread) const {
    const Tile own = tile();
    RESTRIDE_NO_UNROLL
    for (uint32_t t = thread / kWarpThreads; t < own.job.num_tasks; t += kBlockWarps) {
      const WarpTask task = own.table.at<WarpTask>(own.job.tasks_at)[t];
      const TilePart& part = *own.table.at<TilePart>(task.part_at);
      const uint32_t within = task.first_thread + thread % kWarpThreads;
      uint32_t number = 0;
      ((part.body == number++ ? run_part<Bodies>(own, part, within) : void()), ...);
    }
  }

  template <class Body>
  static void run_part(const Tile& tile, const TilePart& part, uint32_t thread) {
    if constexpr (Body::kIsTiled) {
      TileIo<Body> io(tile, part, thread);
      Body::run(io);
    }
  }
};

}  // namespace restride::gpu
