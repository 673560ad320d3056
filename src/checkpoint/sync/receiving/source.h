#pragma once

// A receiver's view of one rank of the sender: where its parts lie, and how they can be reached.

#include "checkpoint/sync/carrier.h"
#include "checkpoint/sync/holdings.h"

namespace restride::checkpoint::weight_sync {

/// In runs of 2 KiB, it is as many as one system call takes.
inline constexpr int64_t kMostReadBytes = 1 * kMiB;

class Source {
 public:
  /// `catalog` is what it has greeted with.
  Source(std::shared_ptr<Conversation> conversation, const Message& catalog);

  /// Gives whether its parts have moved since the last offer. They must then be located.
  bool take_offer(Message offer);
  /// Lets go of mappings that it no longer has.
  void locate_parts(int64_t count);
  /// Waits until the trainer's work on the parts is done.
  void settle();

  Device device_of(int64_t part) const { return places_[part].device; }
  /// Maps the memory of the parts that these tasks read, as far as that is possible.
  void map_parts(std::span<const Task* const> tasks);
  /// The box that the task reads, as a tensor on its device.
  std::optional<Tensor> mapped(const Task& task, const Dims& part_shape) const;
  /// The same in the other process's host memory, for `read_memory`.
  std::optional<Tensor> readable(const Task& task, const Dims& part_shape) const;
  /// For up to kMostReadBytes of that.
  void read_memory(const Tensor& to, const Tensor& from) const;

  const std::shared_ptr<Conversation> talk;
  int64_t version = 0;
  /// While a sender in this very process has a version on offer.
  std::shared_ptr<Offer> own_offer;
  std::optional<Carrier> carrier;
  SlotAccess access;

 private:
  struct Place {
    Device device;
    /// 0 if it is closed to us.
    int64_t address = 0;
    int64_t run = 0;
  };
  struct Run {
    int64_t identity;
    int64_t address;
    std::vector<int64_t> sizes_bytes;
  };
  /// A run's identity, and our device.
  using MappingKey = std::pair<int64_t, int>;

  bool is_mappable(const Task& task) const;
  Layout layout_of(const Task& task, const Dims& part_shape) const;

  /// 0 unless we may read its memory.
  int pid_ = 0;
  int64_t generation_ = 0;
  Message offer_;
  std::vector<Place> places_;
  std::map<int64_t, Dims> strides_;
  std::vector<Run> runs_;
  std::map<MappingKey, std::shared_ptr<runtime::Storage>> mappings_;
  bool can_map_ = true;
  std::optional<std::vector<std::unique_ptr<runtime::InterprocessEvent>>> events_;
};

}  // namespace restride::checkpoint::weight_sync
