#include "sparse/placement.h"

#include <algorithm>
#include <numeric>

namespace restride::sparse {
namespace {

constexpr double kTolerance = 1.25;
/// Narrower pieces waste the lines and the scales that they read.
constexpr int64_t kLeastAutoColumns = 64;

/// Shares of the totals.
struct Burden {
  double memory = 0;
  double traffic = 0;

  double larger() const { return std::max(memory, traffic); }
  Burden operator+(const Burden& other) const {
    return {memory + other.memory, traffic + other.traffic};
  }
};

Burden amounts_of(const TableSpec& table, int64_t rows, int64_t width) {
  const auto bytes = static_cast<double>(tasks::row_bytes(table.type, width));
  return {static_cast<double>(rows) * bytes,
          table.load * bytes * static_cast<double>(rows) /
              static_cast<double>(std::max<int64_t>(table.rows, 1))};
}

PlacedTable by_rows(const TableSpec& table, int64_t ranks) {
  PlacedTable placed{/*is_row_wise=*/true};
  for (int64_t rank = 0; rank < ranks; ++rank) {
    placed.pieces.push_back({rank, chunk(table.rows, ranks, rank), {0, table.width}});
  }
  return placed;
}

/// Cuts fall between threads' parts where there are enough of those, and else between bytes.
PlacedTable by_columns(const TableSpec& table, int64_t ranks) {
  const int64_t count = table.ranks.empty() ? ranks : std::ssize(table.ranks);
  const int64_t unit = table.width >= 8 * count ? 8 : std::max(8 / tasks::bits_of(table.type), 1);
  const int64_t units = ceil_div(table.width, unit);
  PlacedTable placed;
  for (int64_t i = 0; i < count; ++i) {
    const Interval columns{ceil_div(i * units, count) * unit,
                           std::min(ceil_div((i + 1) * units, count) * unit, table.width)};
    if (!columns.empty())
      placed.pieces.push_back({table.ranks.empty() ? i : table.ranks[i], {0, table.rows}, columns});
  }
  return placed;
}

class Placer {
 public:
  Placer(std::span<const TableSpec> tables, int64_t ranks)
      : tables_(tables), ranks_(ranks), order_(tables.size()) {
    for (const TableSpec& table : tables) {
      total_ = total_ + amounts_of(table, table.rows, table.width);
      shardings_.push_back(table.sharding);
    }
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(),
                             [&](size_t t) { return whole(t).memory + whole(t).traffic; });
  }

  std::vector<PlacedTable> run() {
    do {
      place_all();
    } while (split_one());
    return placed_;
  }

 private:
  Burden share(const TableSpec& table, int64_t rows, int64_t width) const {
    const Burden amounts = amounts_of(table, rows, width);
    return {total_.memory > 0 ? amounts.memory / total_.memory : 0,
            total_.traffic > 0 ? amounts.traffic / total_.traffic : 0};
  }
  Burden whole(size_t t) const { return share(tables_[t], tables_[t].rows, tables_[t].width); }

  void put(size_t t, PlacedTable placed) {
    for (const TablePiece& piece : placed.pieces) {
      burdens_[piece.rank] =
          burdens_[piece.rank] + share(tables_[t], piece.rows.size(), piece.columns.size());
    }
    placed_[t] = std::move(placed);
  }
  void put_whole(size_t t, int64_t rank) {
    put(t, {false, {{rank, {0, tables_[t].rows}, {0, tables_[t].width}}}});
  }

  void place_all() {
    placed_.assign(tables_.size(), {});
    burdens_.assign(ranks_, {});
    for (const size_t t : order_) {
      if (shardings_[t] == TableSharding::kRowWise) {
        put(t, by_rows(tables_[t], ranks_));
      } else if (shardings_[t] == TableSharding::kColumnWise) {
        put(t, by_columns(tables_[t], ranks_));
      } else if (!tables_[t].ranks.empty()) {
        put_whole(t, tables_[t].ranks.front());
      }
    }
    for (const size_t t : order_) {
      if (!placed_[t].pieces.empty()) continue;
      const Burden added = whole(t);
      const auto lightest = std::ranges::min_element(
          burdens_, {}, [&](const Burden& own) { return (own + added).larger(); });
      put_whole(t, lightest - burdens_.begin());
    }
  }

  bool split_one() {
    const double most = kTolerance / static_cast<double>(ranks_);
    const auto found = std::ranges::find_if(order_, [&](size_t t) {
      return shardings_[t] == TableSharding::kAuto && tables_[t].ranks.empty() &&
             burdens_[placed_[t].pieces.front().rank].larger() > most;
    });
    if (found == order_.end()) return false;
    const bool is_wide = tables_[*found].width >= kLeastAutoColumns * ranks_;
    shardings_[*found] = is_wide ? TableSharding::kColumnWise : TableSharding::kRowWise;
    return true;
  }

  std::span<const TableSpec> tables_;
  int64_t ranks_;
  /// Heaviest first.
  std::vector<size_t> order_;
  Burden total_;
  std::vector<TableSharding> shardings_;
  std::vector<PlacedTable> placed_;
  std::vector<Burden> burdens_;
};

}  // namespace

std::vector<PlacedTable> place_tables(std::span<const TableSpec> tables, int64_t ranks) {
  return Placer(tables, ranks).run();
}

}  // namespace restride::sparse
