#pragma once

#include <memory>
#include <span>
#include <string>

#include "comm/collective.h"

namespace restride {

/// Carries device memory between the ranks of a group, in a stream's order. Nothing here blocks,
/// failures are DeviceErrors, and destroying it stops what is under way.
class Fabric {
 public:
  struct Message {
    int peer;
    std::byte* data;
    int64_t size_bytes;
  };
  /// A collective on arrays with a piece of `count` elements for each rank, or just one piece.
  struct Native {
    Collective::Kind kind;
    const void* in;
    void* out;
    int64_t count;
    DType dtype;
    ReduceOp op;
    int root;
  };

  virtual ~Fabric() = default;

  virtual std::string name() const = 0;
  /// Whether it has connected, and has put all that it was given on its stream. Nothing else may be
  /// called until then.
  virtual bool is_ready() = 0;
  virtual void transfer(std::span<const Message> sends, std::span<const Message> receives,
                        uintptr_t stream) = 0;
  virtual void run(const Native& call, uintptr_t stream) = 0;
};

/// These load NCCL on first use, and throw DeviceError, saying what is missing.
std::string describe_nccl();
std::string make_nccl_id();
/// For the thread's current GPU. All ranks pass the id that one of them made.
std::unique_ptr<Fabric> start_nccl(const std::string& id, int rank, int size);

}  // namespace restride
