#pragma once

// The description of a kernel's inner loop, which is also the key that it is cached under.

#include <set>
#include <string>
#include <vector>

#include "backends/gpu/assignment.h"
#include "backends/gpu/kernels/table.h"

namespace restride::gpu {

struct BodyInput {
  DType dtype;
  Access access;
  /// The same in each of a thread's repeats, so loaded and computed on once.
  bool is_invariant = false;
  /// The first input with the same strides. For a reduction, 0 if all have the same, and else 1.
  int like = 0;

  friend auto operator<=>(const BodyInput&, const BodyInput&) = default;
};

struct TeamWork {
  std::vector<BodyInput> outputs;
  bool is_columnar = false;
  bool is_flat = false;
  /// For each input, whether all teams read the same row, which the cache therefore has.
  std::vector<bool> is_common{};
  int unroll = 1;
  int resident_blocks = 1;

  friend auto operator<=>(const TeamWork&, const TeamWork&) = default;
};

/// All that a piece of kernel is compiled for. Shapes, strides and constants are not part of it.
struct Body {
  bool is_tiled = false;
  int lanes = 1;
  DType output_dtype = DType::kUInt8;
  Access output_access = Access::kAligned;
  /// A reduction has one, for any number of sources.
  std::vector<BodyInput> inputs{};
  plan::Formula formula{};
  std::vector<int> results{};
  std::optional<Reducer> reducer{};
  /// For a ReductionJob. There, an invariant is the same for all terms.
  std::optional<TeamWork> team{};

  /// `inputs` has an entry for each of the assignment's. Copies and fills get the nearest body of
  /// their family.
  static Body of(const Assignment& assignment, bool is_tiled, int lanes, Access output_access,
                 std::vector<BodyInput> inputs);

  bool is_plain() const { return formula.size() == 1 && results.size() == 1 && !reducer && !team; }
  /// It needs few registers.
  bool is_light() const {
    return is_plain() && (inputs.empty() || inputs[0].access == Access::kAligned || lanes == 1);
  }
  /// A loop around many inputs would keep all their addresses in registers.
  bool can_repeat() const { return is_tiled || inputs.size() <= kMostInputsAtOnce; }
  /// The vectors that a thread handles at a time.
  int unroll() const;
  /// The blocks on a multiprocessor with which it has registers enough.
  int resident_blocks() const;
  /// Whether it divides invariants, or takes their roots, sines and so on.
  bool has_costly_invariants() const;
  /// For each instruction, whether it is the same in every repeat.
  std::vector<bool> invariants() const;

  friend auto operator<=>(const Body&, const Body&) = default;
};

/// The bodies of kPlainForms, in order. They are compiled together, so that no new shape waits for
/// the compiler. The light ones also make a kernel by themselves, of which more blocks fit on a
/// multiprocessor.
std::vector<Body> plain_family(int64_t size_bytes);

/// "16 B aligned <- shifted, broadcast".
std::string to_string(const Body& body);

}  // namespace restride::gpu
