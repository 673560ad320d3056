#pragma once

// One process's part of a collective or a redistribution. Its moves read its own tensors, or boxes
// that other processes send. Those travel row-major: sender and receiver list the same shapes in
// the same order, and neither knows the other's strides. A process that holds every rank sends
// nothing, and its moves are an ordinary plan.

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/schedule/schedule.h"

namespace restride::plan {

/// As the buffer of a move's source: the next box that this rank sends.
constexpr int remote_buffer(int64_t rank) { return ~static_cast<int>(rank); }
constexpr bool is_remote(int buffer) { return buffer < 0; }
constexpr int sender_of(int buffer) { return ~buffer; }

/// A box of one of this process's tensors.
struct Part {
  static Part whole(size_t buffer, DType dtype, const Layout& layout) {
    return {layout.shape(), Operand::of(static_cast<int>(buffer), dtype, layout)};
  }

  Part slice(int dim, Interval range) const {
    Part part = *this;
    part.shape[dim] = range.size();
    part.at.offset_bytes += range.begin * at.strides_bytes[dim];
    return part;
  }
  int64_t size_bytes() const { return product(shape) * itemsize(at.dtype); }

  Dims shape;
  Operand at;
};

/// A stage of an exchange that all ranks go through together. The senders that meet in a reduction
/// have sent equal shapes up to there, so that their boxes arrive in the same round.
struct Phase {
  struct Send {
    int peer = 0;
    Part part;
    /// In which it travels. The receiver's remote operand has the same.
    DType dtype = part.at.dtype;
  };
  /// A collective that is left to the transport. A side with a piece for each rank has them along
  /// its first dimension.
  struct Native {
    CollectiveKind kind;
    std::optional<Part> input;
    std::optional<Part> output;
    Expr expr{};
    int root = 0;
  };

  /// All of `peers` get the same boxes. The peer of its sends is then the rank itself.
  bool is_shared = false;
  /// For a native collective, those who take part.
  std::vector<int> peers{};
  std::vector<Send> sends{};
  std::vector<Move> moves{};
  /// The moves write where the sends have just read.
  bool is_in_place = false;
  /// In place of sends and moves.
  std::optional<Native> native{};
};

using Exchange = std::vector<Phase>;

}  // namespace restride::plan
