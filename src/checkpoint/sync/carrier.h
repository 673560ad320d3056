#pragma once

// Carries what a receiver cannot read in place. The sender packs a *chunk* of reads into a slot. On
// one host both have the slots mapped; between hosts, NCCL or Gloo moves their bytes.

#include <functional>

#include "checkpoint/sync/meeting.h"
#include "checkpoint/sync/reads.h"

namespace restride::checkpoint::weight_sync {

struct Carrier {
  /// The first bytes of the slot of a chunk.
  Tensor slot(int64_t chunk, int64_t size_bytes) const {
    return view_in(memory, chunk % num_slots * slot_bytes(), {size_bytes}, DType::kUInt8);
  }
  int64_t slot_bytes() const { return memory.numel() / num_slots; }

  std::string name;
  Tensor memory;
  int64_t num_slots = 1;
  /// Sends or receives those bytes, and waits. Null if the slots are shared.
  std::function<void(const Tensor& bytes)> move{};
};

/// Results lie one after the other in a chunk, each from a multiple of this.
inline constexpr int64_t kChunkAlignment = 128;
/// The bytes that one takes there.
inline int64_t room_for(const Dims& shape, DType dtype) {
  return round_up(product(shape) * itemsize(dtype), kChunkAlignment);
}

struct CarrierWish {
  /// Of the sender's parts, and of the receiver's.
  Device from;
  Device to;
  /// All that it may carry in one sync.
  int64_t total_bytes = 0;
};

/// The receiver asks for the fastest carrier that works. `talk` and `streams` outlive it.
Carrier open_carrier(Conversation& talk, const Venue& venue, const CarrierWish& wish,
                     OwnStreams& streams);
/// The sender's side of one such request. Nothing if that kind does not work.
std::optional<Carrier> grant_carrier(Conversation& talk, const Venue& venue, const Message& request,
                                     std::span<const Tensor> parts, OwnStreams& streams);

/// Where a device's plans pack or unpack: in the slot if that is on it, and else in a buffer.
class SlotAccess {
 public:
  Tensor on(Device device, const Tensor& slot, const Carrier& carrier, OwnStreams& streams);

 private:
  std::map<std::pair<DeviceType, int>, Tensor> buffers_;
};

}  // namespace restride::checkpoint::weight_sync
