#include "backends/gpu/tile_run.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/row_job.h"
#include "backends/gpu/tile_shape.h"

namespace restride::gpu {
namespace {

constexpr int64_t kBanks = 32;
constexpr int64_t kBankBytes = 4;

/// The longest run from `first` on that every input steps through evenly, and the image in at most
/// two sizes of step.
TileRun run_from(int first, const Assignment& part, const std::vector<int>& order,
                 const Dims& extents, const Dims& image_strides) {
  TileRun run{.lanes = lanes_for(part),
              .lane_dim = first,
              .length = extents[first],
              .inner = extents[first],
              .inner_step = image_strides[first]};
  for (const int d : order) {
    if (d == first) continue;
    const bool is_even = std::ranges::all_of(part.inputs, [&](const Operand& input) {
      return input.strides_bytes[d] == input.strides_bytes[first] * run.length;
    });
    const int64_t outer = run.length / run.inner;
    if (is_even && outer == 1 && image_strides[d] == run.inner * run.inner_step) {
      run.inner *= extents[d];
    } else if (is_even && outer == 1) {
      run.outer_step = image_strides[d];
    } else if (!is_even || image_strides[d] != outer * run.outer_step) {
      run.rows.push_back(d);
      continue;
    }
    run.length *= extents[d];
  }
  return run;
}

}  // namespace

TileRun choose_run(const Assignment& part, const Dims& extents, const Dims& image_strides) {
  const Operand& lead = leading_operand(part);
  std::vector<int> order = nearest_first(part.inputs.empty() ? image_strides : lead.strides_bytes);
  std::erase_if(order, [&](int d) { return extents[d] == 1; });
  if (order.empty()) order = {extents.size() - 1};
  TileRun best;
  double best_score = 0;
  for (const int first : order) {
    TileRun run = run_from(first, part, order, extents, image_strides);
    const int64_t vectors = ceil_div(run.length, run.lanes);
    double score = static_cast<double>(run.length) / static_cast<double>(vectors * run.lanes);
    if (first != order[0]) {
      // Lanes are loaded one by one, but neighbouring threads load neighbouring elements.
      score *= 0.4;
    } else {
      if (!part.inputs.empty() && lead.strides_bytes[first] != itemsize(lead.dtype)) score *= 0.3;
      // Vectors a whole number of 16 bytes apart reach only 8 banks, so a warp spans several runs.
      const bool spans_runs = part.output_bytes() <= 2 && !run.rows.empty();
      run.group = spans_runs ? ceil_div(vectors, ceil_div(vectors, 8)) : vectors;
    }
    if (score > best_score) {
      best = std::move(run);
      best_score = score;
    }
  }
  return best;
}

int64_t choose_padding(const TileRun& run, const Dims& extents, const Dims& image_strides,
                       int64_t size_bytes, int64_t run_bytes, int64_t most_bytes) {
  std::array<std::vector<int64_t>, 2> stores;  // of two lanes, by the warp's threads
  for (int64_t thread = 0; thread < kWarpThreads; ++thread) {
    int64_t rest = thread / run.group;
    int64_t offset = 0;
    for (const int d : run.rows) {
      offset += rest % extents[d] * image_strides[d];
      rest /= extents[d];
    }
    for (size_t i = 0; i < stores.size(); ++i) {
      const int64_t at = (rest * run.group + thread % run.group) * run.lanes + i * (run.lanes - 1);
      if (at >= run.length) continue;
      stores[i].push_back(offset + at / run.inner * run.outer_step + at % run.inner * run.inner_step);
    }
  }
  const auto conflicts = [&](const std::vector<int64_t>& offsets, int64_t pitch) {
    std::array<int64_t, kBanks> last_word{};
    std::array<int64_t, kBanks> words{};
    for (const int64_t offset : offsets) {
      const int64_t word = (offset / kTrialPitch * pitch + offset % kTrialPitch) / kBankBytes;
      if (std::exchange(last_word[word % kBanks], word + 1) != word + 1) ++words[word % kBanks];
    }
    return std::ranges::max(words);
  };
  int64_t best = 0;
  int64_t fewest = INT64_MAX;
  for (int64_t padding = 0; padding <= std::min(most_bytes, 32 * size_bytes); padding += size_bytes) {
    const int64_t count =
        conflicts(stores[0], run_bytes + padding) + conflicts(stores[1], run_bytes + padding);
    if (count < fewest) {
      best = padding;
      fewest = count;
    }
  }
  return best;
}

}  // namespace restride::gpu
