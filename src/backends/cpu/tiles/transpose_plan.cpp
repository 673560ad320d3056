#include "backends/cpu/tiles/transpose_plan.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace restride::cpu {
namespace {

/// Covers `columns`, sorted by source offset, with windows.
void place_windows(std::span<const Offsets> columns, int32_t spare_offset, Transpose& table) {
  const int64_t lanes = table.window_bytes / table.unit_bytes;
  // The last window steps back rather than read beyond the last column.
  const int64_t last_start =
      std::max(columns.front().src, columns.back().src + table.unit_bytes - table.window_bytes);
  for (size_t next = 0; next < columns.size();) {
    const int64_t start = std::min(columns[next].src, last_start);
    table.windows.push_back(start);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const bool used =
          next < columns.size() && columns[next].src == start + lane * table.unit_bytes;
      table.columns.push_back(used ? static_cast<int32_t>(columns[next++].dst) : spare_offset);
    }
  }
}

/// Whole vectors take the fewest stores, if the rows fill them and few registers spill.
int64_t choose_store_bytes(int64_t column_bytes, int64_t window_bytes, int64_t unit_bytes) {
  constexpr int64_t kMostVectors = 32;
  if (column_bytes < kBlockBytes) return kHalfBlockBytes;
  return column_bytes >= 2 * window_bytes && window_bytes / unit_bytes <= kMostVectors
             ? window_bytes
             : kBlockBytes;
}

double estimate_cycles(const Transpose& table, int64_t num_rows) {
  const int64_t rows = table.store_bytes / table.unit_bytes;
  const auto shuffles = static_cast<double>(rows * std::countr_zero(static_cast<uint64_t>(rows)));
  const int64_t columns = table.window_bytes / table.unit_bytes;
  const auto loads_and_stores = static_cast<double>(rows + columns);
  const double per_window =
      shuffles * (table.window_bytes > 32 ? 0.8 : 0.5) + 0.7 * loads_and_stores + 2;
  return per_window * static_cast<double>(std::ssize(table.windows) * ceil_div(num_rows, rows));
}

}  // namespace

std::optional<TransposePlan> plan_transpose(const TileMove& move, int64_t vector_bytes,
                                            int64_t spare_offset) {
  const int64_t unit = move.unit_bytes;
  const std::span<const Axis> axes = move.axes;
  if (unit >= kBlockBytes || !std::has_single_bit(static_cast<uint64_t>(unit)) ||
      std::ranges::any_of(axes, [&](const Axis& a) { return a.step.src % unit != 0; })) {
    return std::nullopt;
  }
  std::optional<TransposePlan> best;
  // The rows are any inner axes that the destination stores densely; the others give the columns.
  int64_t num_rows = 1;
  for (size_t split = axes.size(); split > 1 && axes[split - 1].step.dst == num_rows * unit;) {
    num_rows *= axes[--split].size;
    if (num_rows * unit < (unit <= 2 ? kHalfBlockBytes : kBlockBytes)) continue;
    const std::span<const Axis> outer = axes.first(split);
    if (std::ranges::none_of(outer, [](const Axis& a) {
          return a.step.src != 0 && std::abs(a.step.src) < kBlockBytes;
        })) {
      break;  // every window would hold a single column
    }
    std::vector<Offsets> columns = enumerate(outer);
    std::ranges::sort(columns, {}, &Offsets::src);
    for (int64_t window_bytes = vector_bytes; window_bytes >= kBlockBytes; window_bytes /= 2) {
      Transpose table{unit, window_bytes, choose_store_bytes(num_rows * unit, window_bytes, unit),
                      {},   {},           {}};
      place_windows(columns, static_cast<int32_t>(spare_offset), table);
      const double cycles = estimate_cycles(table, num_rows);
      if (best && best->cycles <= cycles) continue;
      for (const Offsets row : enumerate(axes.subspan(split))) table.rows.push_back(row.src);
      const int64_t src_end = std::ranges::max(table.rows) + table.windows.back() + window_bytes;
      best = {std::move(table), cycles, src_end};
    }
  }
  return best;
}

}  // namespace restride::cpu
