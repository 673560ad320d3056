#include "backends/gpu/launch_table.h"

#include <algorithm>
#include <utility>

#include "backends/gpu/reduction_job.h"
#include "backends/gpu/row_job.h"
#include "backends/gpu/tiles/tile_job.h"
#include "plan/move/sweep.h"
#include "plan/move/vector_width.h"

namespace restride::gpu {
namespace {

/// A plan is cut into at least this many tiles, which fills the largest devices twice.
constexpr int64_t kLeastTiles = 1024;
/// The boxes that make up one part in this many, such as a stencil's borders, need not be fast.
constexpr int64_t kMinorShare = 64;
constexpr int64_t kUsualBytesPerMove = 1 * kKiB;

bool has_whole_vectors(const Dims& shape, const plan::Operand& output, Residues residues) {
  return std::min(row_alignment(output, residues),
                  alignment_of(shape.back() * itemsize(output.dtype))) >= kVectorBytes;
}

bool can_tile(const TiledBox& box, const Placing& placing) {
  Dims row = Dims::filled(box.shape.size(), 1);
  if (box.parts.size() > 1) row.back() = box.shape.back();
  return !placing.is_in_place && box.shape.size() > 1 &&
         plan::inner_access(box.shape, box.destination) == plan::InnerAccess::kConsecutive &&
         has_aligned_elements(box.destination, placing.residues) && has_small_offsets(box, row);
}

bool gains_from_tiles(const TiledBox& box, Residues residues, const Options& options) {
  if (box.parts.size() > 1) return true;
  const Assignment& part = box.parts[0];
  if (part.inputs.empty()) return false;
  const plan::Operand& lead = leading_operand(part);
  const bool is_transposed = plan::nearest_first(lead.strides_bytes)[0] + 1 < box.shape.size() &&
                             lead.strides_bytes.back() != 0;
  return is_transposed || box.shape.back() * part.output_bytes() <
                              (has_whole_vectors(box.shape, box.destination, residues)
                                   ? options.short_row_bytes
                                   : options.short_ragged_row_bytes);
}

/// A wide sweep becomes several boxes of about equal width.
std::vector<TiledBox> boxes_of(const plan::Sweep& sweep, const plan::Operand& target,
                               const Options& options) {
  const int64_t width = sweep.shape.back();
  const int64_t count = ceil_div(width * itemsize(target.dtype), options.joined_row_bytes);
  std::vector<TiledBox> boxes;
  int64_t last_share = -1;
  for (const plan::Sweep::Part& part : sweep.parts) {
    plan::Move move{sweep.shape, target, part.sources, part.expr};
    move.shape.back() = part.extent;
    move.dst.offset_bytes += part.begin * target.strides_bytes.back();
    const int64_t share = (part.begin + part.extent / 2) / ceil_div(width, count);
    if (std::exchange(last_share, share) == share) {
      boxes.back().shape.back() += part.extent;
    } else {
      boxes.push_back({move.shape, move.dst, {}});
    }
    boxes.back().parts.push_back(Assignment::of(move));
  }
  return boxes;
}

plan::SweepLimits limits_for(std::span<const plan::Move> moves, Residues residues,
                             const Options& options) {
  const bool is_aligned = std::ranges::all_of(moves, [&](const plan::Move& move) {
    return has_whole_vectors(move.shape, move.dst, residues);
  });
  return {.narrow_bytes = is_aligned ? options.short_row_bytes : options.joined_row_bytes / 2,
          .wide_bytes = options.joined_row_bytes,
          .max_row_bytes = kMaxElements,
          .most_targets = 1};
}

/// Empty unless the plan only copies and fills.
std::set<int64_t> plain_sizes(const plan::Plan& plan) {
  std::set<int64_t> sizes;
  for (const plan::Move& move : plan.moves()) {
    if (move.expr.kind != plan::Expr::Kind::kFill && !move.is_plain_copy()) return {};
    sizes.insert(itemsize(move.dst.dtype));
  }
  return sizes;
}

TableWriter write_jobs(const plan::Plan& plan, const Placing& placing, const Options& options,
                       bool is_interpreted) {
  const Residues residues = placing.residues;
  std::vector<TiledBox> tiled;
  std::vector<Assignment> direct;
  int64_t minor_room = plan.bytes_written();
  const bool reduces = std::ranges::any_of(
      plan.moves(), [](const plan::Move& move) { return move.expr.reduced_dims > 0; });
  plan::NestedPlan nested;
  if (reduces) nested = plan::find_nests(plan, /*joins_costly=*/false);
  const std::span<const plan::Move> moves = reduces ? nested.others : plan.moves();
  std::vector<Assignment> teams;
  for (plan::LoopNest& nest : nested.nests) {
    Assignment assignment{std::move(nest)};
    assignment.is_interpreted = is_interpreted;
    assignment.goes_by_lines = is_interpreted && options.line_elements > 0;
    split_for_teams(std::move(assignment), options, teams);
  }
  for (const plan::Sweep& sweep :
       plan::group_into_sweeps(moves, limits_for(moves, residues, options))) {
    for (const plan::Operand& target : sweep.targets) {
      for (TiledBox& box : boxes_of(sweep, target, options)) {
        const int64_t bytes = product(box.shape) * itemsize(target.dtype);
        const bool is_minor = sweep.has_formula() && kMinorShare * bytes <= minor_room;
        if (is_minor) minor_room -= kMinorShare * bytes;
        for (Assignment& part : box.parts) {
          part.is_minor = is_minor;
          part.is_interpreted = is_interpreted;
          part.goes_by_lines = is_interpreted && options.line_elements > 0;
        }
        if (!is_minor && can_tile(box, placing) && gains_from_tiles(box, residues, options)) {
          tiled.push_back(std::move(box));
        } else {
          std::ranges::move(box.parts, std::back_inserter(direct));
        }
      }
    }
  }
  std::vector<Assignment> pieces;
  for (Assignment& assignment : join_readers(std::move(direct), residues)) {
    split_for_rows(std::move(assignment), options, pieces);
  }

  TableWriter writer(teams.size() + tiled.size() + pieces.size());
  for (const Assignment& team : teams) write_reduction_job(team, residues, writer);
  const int64_t tile_bytes =
      std::clamp(plan.bytes_written() / kLeastTiles, options.least_tile_bytes, options.tile_bytes);
  for (const TiledBox& box : tiled) write_tile_job(box, residues, tile_bytes, writer);
  for (Assignment& piece : pieces) write_row_job(std::move(piece), residues, options, writer);
  return writer;
}

}  // namespace

Placing Placing::of(const plan::Plan& plan, std::span<std::byte* const> addresses) {
  Placing placing{std::vector<uint8_t>(addresses.size())};
  for (size_t i = 0; i < addresses.size(); ++i) {
    placing.residues[i] = reinterpret_cast<uintptr_t>(addresses[i]) % kSectorBytes;
  }
  const auto start = [&](const plan::Operand& o) { return addresses[o.buffer] + o.offset_bytes; };
  placing.is_in_place = std::ranges::any_of(plan.moves(), [&](const plan::Move& move) {
    return (move.expr.formula || plan.moves().size() == 1) &&
           std::ranges::any_of(move.sources, [&](const plan::Operand& source) {
             return start(source) == start(move.dst);
           });
  });
  return placing;
}

void LaunchTable::bind(std::span<std::byte* const> addresses, int64_t* words) const {
  std::ranges::copy(table, words);
  for (const Patch patch : patches) {
    words[patch.word] += reinterpret_cast<int64_t>(addresses[patch.buffer]);
  }
}

LaunchTable make_launch_table(const plan::Plan& plan, const Placing& placing,
                              const Options& options) {
  TableWriter writer = write_jobs(plan, placing, options, /*is_interpreted=*/false);
  std::set<Body> family;
  for (const int64_t size : plain_sizes(plan))
    std::ranges::move(plain_family(size), std::inserter(family, family.end()));
  std::set<Body> bodies = writer.bodies();
  if (std::ranges::includes(family, bodies)) {
    const bool is_light = std::ranges::all_of(bodies, &Body::is_light);
    std::erase_if(family, [&](const Body& body) { return is_light && !body.is_light(); });
    bodies = std::move(family);
  }
  return writer.finish(std::vector(bodies.begin(), bodies.end()), options);
}

FixedLaunchTable make_fixed_launch_table(const plan::Plan& plan, const Placing& placing,
                                         const Options& options) {
  const std::set<int64_t> sizes = plain_sizes(plan);
  const bool goes_by_lines = options.line_elements > 0;
  if (sizes.size() == 1 && !goes_by_lines) {
    TableWriter writer = write_jobs(plan, placing, options, /*is_interpreted=*/false);
    const std::vector<Body> family = plain_family(*sizes.begin());
    if (std::ranges::all_of(writer.bodies(), [&](const Body& body) {
          return std::ranges::count(family, body) > 0;
        })) {
      LaunchTable launch_table = writer.finish(family, options);
      const FixedKernel kernel{static_cast<int>(*sizes.begin()), launch_table.shared_bytes > 0};
      return {std::move(launch_table), kernel};
    }
  }
  TableWriter writer = write_jobs(plan, placing, options, /*is_interpreted=*/true);
  const bool has_tiles = std::ranges::any_of(writer.bodies(), &Body::is_tiled);
  LaunchTable launch_table = writer.finish(
      [](const Body& body) {
        return body.team ? kInterpretedTeam : interpreted_body(body.is_tiled, body.lanes);
      },
      options);
  const FixedKernel kernel{goes_by_lines && !sizes.empty() ? static_cast<int>(*sizes.begin()) : 0,
                           has_tiles, runtime::computes_in_float64(plan), goes_by_lines};
  return {std::move(launch_table), kernel};
}

int64_t TableProgram::size_bytes() const {
  return (std::ssize(plan_.moves()) + 4) * kUsualBytesPerMove;
}

Placing TableProgram::aligned_placing() const {
  int buffers = 0;
  for (const plan::Move& move : plan_.moves()) {
    buffers = std::max(buffers, move.dst.buffer + 1);
    for (const plan::Operand& source : move.sources) buffers = std::max(buffers, source.buffer + 1);
  }
  return {std::vector<uint8_t>(buffers)};
}

}  // namespace restride::gpu
