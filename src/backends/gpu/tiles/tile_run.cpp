#include "backends/gpu/tiles/tile_run.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/row_job.h"
#include "backends/gpu/tiles/tile_shape.h"

namespace restride::gpu {
namespace {

constexpr int64_t kBanks = 32;
constexpr int64_t kBankBytes = 4;
/// As so many elements along the source.
constexpr double kLineStartCost = 12;

/// The longest run from `first` on that every input steps through evenly, and the image too, or at
/// least in two sizes of step if it `may_wrap`.
TileRun run_from(int first, const Assignment& part, const std::vector<int>& order,
                 const Dims& extents, const Dims& image_strides, int lanes, bool may_wrap) {
  TileRun run{.lanes = lanes,
              .lane_dim = first,
              .length = extents[first],
              .inner = extents[first],
              .inner_step = image_strides[first]};
  for (const int d : order) {
    if (d == first) continue;
    const bool is_even = std::ranges::all_of(part.inputs, [&](const plan::Operand& input) {
      return input.strides_bytes[d] == input.strides_bytes[first] * run.length;
    });
    const int64_t outer = run.length / run.inner;
    if (is_even && outer == 1 && image_strides[d] == run.inner * run.inner_step) {
      run.inner *= extents[d];
    } else if (is_even && outer == 1 && may_wrap) {
      run.outer_step = image_strides[d];
    } else if (!is_even || outer == 1 || image_strides[d] != outer * run.outer_step) {
      run.rows.push_back(d);
      continue;
    }
    run.length *= extents[d];
  }
  return run;
}

/// The run whose elements cost least, each with its share of the cost of starting a line.
TileRun choose_line(const Assignment& part, const std::vector<int>& order, const Dims& extents,
                    const Dims& image_strides) {
  std::vector<TileRun> runs;
  for (const int first : order) {
    runs.push_back(run_from(first, part, order, extents, image_strides, 1, /*may_wrap=*/false));
    runs.back().group = runs.back().length;
  }
  return std::ranges::min(runs, {}, [&](const TileRun& run) {
    return (run.lane_dim == order[0] ? 1 : 2) + kLineStartCost / static_cast<double>(run.length);
  });
}

/// The image offsets of one lane, for the first warp.
std::vector<int64_t> warp_stores(const TileRun& run, const Dims& extents, const Dims& image_strides,
                                 int lane) {
  std::vector<int64_t> offsets;
  for (int64_t thread = 0; thread < kWarpThreads; ++thread) {
    int64_t rest = thread / run.group;
    int64_t offset = 0;
    for (const int d : run.rows) {
      offset += rest % extents[d] * image_strides[d];
      rest /= extents[d];
    }
    const int64_t at =
        std::min((rest * run.group + thread % run.group) * run.lanes, run.length - run.lanes) +
        lane;
    offsets.push_back(offset + at / run.inner * run.outer_step + at % run.inner * run.inner_step);
  }
  return offsets;
}

/// The most words that one bank has to store.
int64_t conflicts(const std::vector<int64_t>& offsets, int64_t pitch) {
  std::array<int64_t, kBanks> last_word{};
  std::array<int64_t, kBanks> words{};
  for (const int64_t offset : offsets) {
    const int64_t word = (offset / kTrialPitch * pitch + offset % kTrialPitch) / kBankBytes;
    if (std::exchange(last_word[word % kBanks], word + 1) != word + 1) ++words[word % kBanks];
  }
  return std::ranges::max(words);
}

}  // namespace

TileRun choose_run(const Assignment& part, const Dims& extents, const Dims& image_strides) {
  const plan::Operand& lead = leading_operand(part);
  std::vector<int> order =
      plan::nearest_first(part.inputs.empty() ? image_strides : lead.strides_bytes);
  std::erase_if(order, [&](int d) { return extents[d] == 1; });
  if (order.empty()) order = {extents.size() - 1};
  if (part.goes_by_lines) return choose_line(part, order, extents, image_strides);
  // Scores are speeds, as shares of that of whole consecutive vectors.
  TileRun best = run_from(order[0], part, order, extents, image_strides, 1, /*may_wrap=*/false);
  best.group = best.length;
  double best_score = 0;
  for (const int first : order) {
    for (const bool may_wrap : {false, true}) {
      TileRun run = run_from(first, part, order, extents, image_strides, lanes_for(part),
                             may_wrap && lanes_for(part) > 1);
      const int64_t vectors = ceil_div(run.length, run.lanes);
      double score = static_cast<double>(run.length) / static_cast<double>(vectors * run.lanes);
      if (run.inner < run.length) score *= 1 - 0.012 * run.lanes;
      if (run.length % run.lanes != 0) score *= 0.85;  // its loads are shifted
      if (first != order[0]) {
        score *= 0.4;  // lanes are loaded one by one, but neighbouring threads load neighbours
      } else {
        run.group = vectors;
        if (!part.inputs.empty() && run.lanes > 1 &&
            lead.strides_bytes[first] != itemsize(lead.dtype))
          score *= 0.3;
      }
      if (run.length >= run.lanes && score > best_score) {
        best = std::move(run);
        best_score = score;
      }
    }
  }
  return best;
}

int64_t avoid_conflicts(TileRun& run, const Dims& extents, const Dims& image_strides,
                        int64_t size_bytes, int64_t run_bytes, int64_t most_bytes) {
  int64_t best_padding = 0;
  int64_t least_cost = INT64_MAX;
  TileRun trial = run;
  // Vectors a whole number of 16 bytes apart reach only 8 banks, so a warp may span several runs.
  const int64_t vectors = run.group;
  for (const int64_t most_vectors : {vectors, int64_t{16}, int64_t{8}, int64_t{4}}) {
    trial.group = ceil_div(vectors, ceil_div(vectors, most_vectors));
    if (most_vectors != vectors && (trial.group == vectors || run.rows.empty())) continue;
    const std::vector<int64_t> first = warp_stores(trial, extents, image_strides, 0);
    const std::vector<int64_t> last = warp_stores(trial, extents, image_strides, run.lanes - 1);
    for (int64_t padding = 0; padding <= std::clamp<int64_t>(most_bytes, 0, 32 * size_bytes);
         padding += size_bytes) {
      // In cycles for a warp's vectors: their stores, the lines that they load, and all the rest.
      const int64_t turns =
          run.lanes *
          (conflicts(first, run_bytes + padding) + conflicts(last, run_bytes + padding)) / 2;
      const int64_t lines = kWarpThreads / std::min<int64_t>(trial.group, kWarpThreads);
      const int64_t cost = (turns + 3 * lines + 60) * trial.group * ceil_div(vectors, trial.group);
      if (cost < least_cost) {
        best_padding = padding;
        run.group = trial.group;
        least_cost = cost;
      }
    }
  }
  return best_padding;
}

}  // namespace restride::gpu
