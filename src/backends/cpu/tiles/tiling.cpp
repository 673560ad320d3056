#include "backends/cpu/tiles/tiling.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "plan/fusion/hoisting.h"

namespace restride::cpu {
namespace {

/// Widens `tile` along the operand's innermost dimensions until they cover about `wanted_bytes`.
void grow(Dims& tile, const Dims& shape, const plan::Operand& operand, int64_t wanted_bytes) {
  const Dims order = memory_order(operand.strides_bytes);
  // Skipped elements still come in with their cache line.
  int64_t bytes = std::clamp(std::abs(operand.strides_bytes[static_cast<int>(order[0])]),
                             itemsize(operand.dtype), kLineBytes);
  for (const int64_t dim : order) {
    const auto d = static_cast<int>(dim);
    if (4 * bytes >= 3 * wanted_bytes) return;
    int64_t extent = ceil_div(wanted_bytes, bytes);
    // Whole lines keep every tile as well aligned as the first.
    const int64_t line_multiple = kLineBytes / std::gcd(bytes, kLineBytes);
    if (line_multiple <= 2 * extent) extent = round_up(extent, line_multiple);
    if (2 * shape[d] > 3 * extent) {
      tile[d] = std::max(tile[d], extent);
      return;
    }
    tile[d] = shape[d];
    bytes *= shape[d];
  }
}

/// Each part reads its own source, so only more rows can lengthen their runs.
Dims choose_row_tile(const plan::Sweep& sweep, const Options& options) {
  const int64_t row_bytes = sweep.shape.back() * itemsize(sweep.targets[0].dtype);
  const int64_t wanted = std::clamp(std::ssize(sweep.parts) * options.part_run_bytes,
                                    options.min_tile_bytes, 4 * options.max_tile_bytes);
  Dims tile = Dims::filled(sweep.shape.size(), 1);
  tile.back() = sweep.shape.back();
  int64_t rows = ceil_div(wanted, row_bytes);
  // A count that makes the tile whole lines keeps tiles from sharing any.
  const int64_t line_multiple = kLineBytes / std::gcd(row_bytes, kLineBytes);
  if (line_multiple <= rows) rows = round_up(rows, line_multiple);
  for (int d = tile.size() - 2; d >= 0 && rows > 1; --d) {
    tile[d] = std::min(rows, sweep.shape[d]);
    rows /= tile[d];
  }
  return tile;
}

/// Whole rows, and enough of them on the leading source's next dimension to give it long runs too.
Dims choose_formula_rows(const plan::Sweep& sweep, const Options& options) {
  const int64_t row_bytes = sweep.shape.back() * itemsize(sweep.targets[0].dtype);
  const int last = sweep.shape.size() - 1;
  Dims tile = Dims::filled(sweep.shape.size(), 1);
  tile[last] = sweep.shape[last];
  plan::Sweep rest = sweep;
  const plan::Operand& source = leading_operand(sweep);
  const Dims order = memory_order(source.strides_bytes);
  const auto next = static_cast<int>(order[order[0] == last ? 1 : 0]);
  Options left = options;
  // A tile of a long sum would fetch more than the cache holds.
  int64_t num_sources = 0;
  for (const plan::Sweep::Part& part : sweep.parts) num_sources += std::ssize(part.sources);
  left.min_tile_bytes =
      2 * options.min_tile_bytes / std::max<int64_t>(ceil_div(num_sources, 32), 1);
  if (const int64_t stride = std::abs(source.strides_bytes[next]);
      next != last - 1 && stride != 0) {
    // The side whose runs lie further apart needs the longer ones.
    const bool is_scattered =
        std::abs(source.strides_bytes[last - 1]) > sweep.targets[0].strides_bytes[next];
    const int64_t wanted =
        ceil_div(std::min((is_scattered ? 8 : 1) * options.part_run_bytes, options.max_tile_bytes),
                 std::min(stride, row_bytes));
    tile[next] = std::clamp<int64_t>(wanted, 1, sweep.shape[next]);
    rest.shape[next] = 1;
    left.min_tile_bytes /= tile[next];
    left.part_run_bytes /= tile[next];
  }
  const Dims rows = choose_row_tile(rest, left);
  for (int d = 0; d < last; ++d) tile[d] = std::max(tile[d], rows[d]);
  return tile;
}

Dims choose_for_runs(const plan::Sweep& sweep, const Options& options) {
  if (sweep.parts.size() > 1) {
    return sweep.has_formula() && sweep.shape.size() > 1 ? choose_formula_rows(sweep, options)
                                                         : choose_row_tile(sweep, options);
  }
  const plan::Operand& target = sweep.targets[0];
  const plan::Operand& source = leading_operand(sweep);
  const int64_t element_bytes = std::max(itemsize(target.dtype), itemsize(source.dtype));
  // A formula's sources mostly share their lines, and take no scratch memory.
  const int64_t num_sources = std::ssize(sweep.parts[0].sources);
  const int64_t all_sources_bytes =
      itemsize(source.dtype) * (sweep.has_formula() ? ceil_div(num_sources, 4) : num_sources);
  const bool aligned = std::ranges::all_of(target.strides_bytes, [&](int64_t stride) {
    return stride < options.aligned_runs.dst || stride % kLineBytes == 0;
  });
  const Offsets runs = aligned ? options.aligned_runs : options.unaligned_runs;
  int64_t src_run = runs.src;
  int64_t dst_run = runs.dst;
  const auto tile_for_runs = [&] {
    Dims tile = Dims::filled(sweep.shape.size(), 1);
    grow(tile, sweep.shape, target, dst_run);
    grow(tile, sweep.shape, source, src_run);
    for (const plan::Operand& other : sweep.parts[0].sources) {
      const bool is_transposed = other.strides_bytes.back() != 0 &&
                                 memory_order(other.strides_bytes)[0] != tile.size() - 1;
      if (sweep.parts[0].expr.formula && is_transposed) grow(tile, sweep.shape, other, src_run);
    }
    return tile;
  };
  Dims tile = tile_for_runs();
  while (4 * product(tile) * element_bytes < 3 * options.min_tile_bytes && tile != sweep.shape) {
    (dst_run <= src_run ? dst_run : src_run) *= 2;
    tile = tile_for_runs();
  }
  while (2 * product(tile) * std::max(element_bytes, all_sources_bytes) >
             3 * options.max_tile_bytes &&
         product(tile) > 1) {
    (src_run >= dst_run ? src_run : dst_run) /= 2;
    tile = tile_for_runs();
  }
  return tile;
}

/// Along the outer dimensions where `steps` is 0, until the tile has about `count` elements.
void widen_where_repeated(Dims& tile, const Dims& shape, const Dims& steps, int64_t count) {
  for (int d = shape.size() - 2; d >= 0; --d) {
    const int64_t wanted = count / product(tile);
    if (steps[d] == 0 && tile[d] == 1 && wanted > 1)
      tile[d] = shape[d] < 2 * wanted ? shape[d] : wanted;
  }
}

/// Widens `tile` along the outer dimensions where a part of the formula repeats, so that a tile
/// computes that part once for many elements.
void cover_repeats(Dims& tile, plan::Formula formula, const Dims& shape,
                   std::span<const plan::Operand> sources) {
  for (const plan::Hoisted& value : plan::hoist(formula, shape, sources)) {
    const bool is_costly =
        std::ranges::any_of(value.formula, [](const plan::Instruction& instruction) {
          return instruction.kind == plan::Instruction::Kind::kPointwise &&
                 traits_of(instruction.op).needs_floats;
        });
    Dims changes = value.shape;
    for (int64_t& extent : changes) --extent;
    widen_where_repeated(tile, shape, changes, is_costly ? 32 : 4);
    cover_repeats(tile, value.formula, value.shape, sources);
  }
}

}  // namespace

const plan::Operand& leading_operand(const plan::Sweep& sweep) {
  const plan::Sweep::Part& widest = *std::ranges::max_element(
      sweep.parts, {},
      [](const plan::Sweep::Part& part) { return part.sources.empty() ? 0 : part.extent; });
  if (widest.sources.empty()) return sweep.targets[0];
  if (!widest.expr.formula) return widest.sources[0];
  return *std::ranges::max_element(widest.sources, {}, [&](const plan::Operand& source) {
    return plan::distinct_bytes(sweep.shape, source);
  });
}

Dims visiting_order(const plan::Sweep& sweep) {
  constexpr int64_t kStaysCachedBytes = 256 * kKiB;
  Dims order = memory_order(leading_operand(sweep).strides_bytes);
  if (!sweep.has_formula()) return order;
  std::stable_partition(order.begin(), order.end(), [&](int64_t d) {
    return std::ranges::any_of(sweep.parts, [&](const plan::Sweep::Part& part) {
      return std::ranges::any_of(part.sources, [&](const plan::Operand& source) {
        return source.strides_bytes[static_cast<int>(d)] == 0 &&
               plan::distinct_bytes(sweep.shape, source) > kStaysCachedBytes;
      });
    });
  });
  return order;
}

Dims memory_order(const Dims& strides) {
  Dims order = Dims::filled(strides.size(), 0);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t d) {
    const int64_t stride = std::abs(strides[static_cast<int>(d)]);
    return std::pair(stride == 0 ? std::numeric_limits<int64_t>::max() : stride, -d);
  });
  return order;
}

Dims choose_tile(const plan::Sweep& sweep, const Options& options) {
  Dims repeats = Dims::filled(sweep.shape.size(), 1);
  for (const plan::Sweep::Part& part : sweep.parts) {
    if (part.expr.formula) cover_repeats(repeats, *part.expr.formula, sweep.shape, part.sources);
  }
  if (product(repeats) == 1) return choose_for_runs(sweep, options);
  plan::Sweep rest = sweep;
  for (int d = 0; d < repeats.size(); ++d) rest.shape[d] = repeats[d] > 1 ? 1 : sweep.shape[d];
  Options left = options;
  left.min_tile_bytes =
      std::max(options.min_tile_bytes / product(repeats), options.unaligned_runs.dst);
  left.max_tile_bytes = std::max(options.max_tile_bytes / product(repeats), left.min_tile_bytes);
  Dims tile = choose_for_runs(rest, left);
  for (int d = 0; d < tile.size(); ++d) tile[d] *= repeats[d];
  return tile;
}

Dims scratch_strides(const Dims& tile, const plan::Operand& target, bool transposed) {
  const int64_t element_bytes = itemsize(target.dtype);
  Dims strides = tile;
  int64_t stride = 1;
  bool in_run = true;
  for (int d = tile.size() - 1; d >= 0; --d) {
    const int64_t bytes = stride * element_bytes;
    if (in_run && tile[d] > 1) {
      const bool ends_run = target.strides_bytes[d] != bytes;
      const bool collides = transposed && bytes % (4 * kLineBytes) == 0;
      if (collides) {
        const int64_t lines = ceil_div(bytes, kLineBytes) + 1;
        stride = (lines % 4 == 0 ? lines + 1 : lines) * kLineBytes / element_bytes;
      }
      in_run = !ends_run && !collides;
    }
    strides[d] = stride;
    stride *= tile[d];
  }
  return strides;
}

}  // namespace restride::cpu
