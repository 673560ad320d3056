#include "backends/cpu/tiles/shuffle_plan.h"

#include <algorithm>
#include <limits>
#include <map>

#include "core/arithmetic.h"

namespace restride::cpu {
namespace {

constexpr int64_t kAbsent = std::numeric_limits<int64_t>::max();
constexpr size_t kMaxPatterns = 256;

/// The source offset of each byte of a destination block, or kAbsent.
using BlockSources = std::array<int64_t, kBlockBytes>;

class ShuffleBuilder {
 public:
  ShuffleBuilder(const TileMove& move, bool keep_others)
      : last_load_(move.src_end() - kBlockBytes), keep_others_(keep_others) {}

  void add_block(int64_t dst, BlockSources sources) {
    Shuffle::Mask keep{};
    for (int i = 0; i < kBlockBytes; ++i)
      keep[i] = keep_others_ && sources[i] == kAbsent ? 0xFF : 0;
    const int64_t origin = std::ranges::min(sources);
    terms_.clear();
    for (int64_t lowest = origin; lowest != kAbsent; lowest = std::ranges::min(sources)) {
      const int64_t load = std::min(lowest, last_load_);
      Shuffle::Term& term = terms_.emplace_back(Shuffle::Term{load - origin, {}});
      for (int i = 0; i < kBlockBytes; ++i) {
        const bool inside = sources[i] < load + kBlockBytes;
        term.picks[i] = inside ? static_cast<uint8_t>(sources[i] - load) : Shuffle::kNoByte;
        if (inside) sources[i] = kAbsent;
      }
    }
    plan_.cycles += static_cast<double>(terms_.size()) + (keep == Shuffle::Mask{} ? 1 : 2);
    ++plan_.blocks;
    extend(table_for(keep), {origin, dst});
  }

  double cycles() const { return plan_.cycles; }
  size_t patterns() const { return plan_.tables.size(); }
  ShufflePlan finish() && { return std::move(plan_); }

 private:
  Shuffle& table_for(const Shuffle::Mask& keep) {
    auto& by_terms = index_[keep];
    auto found = by_terms.find(terms_);
    if (found == by_terms.end()) {
      found = by_terms.emplace(terms_, plan_.tables.size()).first;
      plan_.tables.push_back({terms_, keep});
      plan_.cycles += 20;
    }
    return plan_.tables[found->second];
  }

  void extend(Shuffle& table, Offsets at) {
    if (!table.series.empty()) {
      Shuffle::Series& last = table.series.back();
      const Offsets moved{at.src - last.origin.src, at.dst - last.origin.dst};
      if (table.series.size() == 1 && last.count == 1) table.step = moved;
      if (moved == Offsets{table.step.src * last.count, table.step.dst * last.count}) {
        ++last.count;
        return;
      }
    }
    table.series.push_back({at, 1});
    plan_.cycles += 8;
  }

  int64_t last_load_;
  bool keep_others_;
  std::vector<Shuffle::Term> terms_;
  std::map<Shuffle::Mask, std::map<std::vector<Shuffle::Term>, size_t>> index_;
  ShufflePlan plan_;
};

}  // namespace

std::optional<ShufflePlan> plan_shuffle(const TileMove& move, int64_t dst_offset, bool keep_others,
                                        double most_cycles) {
  const int64_t units = move.units();
  const auto blocks = static_cast<double>(ceil_div(units * move.unit_bytes, kBlockBytes));
  if (move.unit_bytes >= kBlockBytes || move.src_end() - move.src_begin() < kBlockBytes ||
      most_cycles < 2 * blocks) {
    return std::nullopt;
  }
  Dims shape;
  Dims src_steps;
  Dims dst_steps;
  for (const Axis& axis : move.axes) {
    shape.push_back(axis.size);
    src_steps.push_back(axis.step.src);
    dst_steps.push_back(axis.step.dst);
  }
  ShuffleBuilder builder(move, keep_others);
  BlockSources sources;
  sources.fill(kAbsent);
  int64_t block = dst_offset / kBlockBytes;
  Dims index = Dims::filled(shape.size(), 0);
  for (int64_t done = 0; done < units; ++done, next_index(index, shape)) {
    const Offsets unit{dot(index, src_steps), dst_offset + dot(index, dst_steps)};
    for (int64_t i = 0; i < move.unit_bytes; ++i) {
      if ((unit.dst + i) / kBlockBytes != block) {
        builder.add_block(block * kBlockBytes, sources);
        // Give up as soon as the start shows that the whole will cost too much.
        const double share = static_cast<double>(done) / static_cast<double>(units);
        const double setup = 25 * static_cast<double>(builder.patterns());
        if (builder.patterns() > kMaxPatterns ||
            builder.cycles() - setup > most_cycles * (share + 0.02)) {
          return std::nullopt;
        }
        sources.fill(kAbsent);
        block = (unit.dst + i) / kBlockBytes;
      }
      sources[(unit.dst + i) % kBlockBytes] = unit.src + i;
    }
  }
  builder.add_block(block * kBlockBytes, sources);
  if (builder.cycles() >= most_cycles) return std::nullopt;
  return std::move(builder).finish();
}

}  // namespace restride::cpu
