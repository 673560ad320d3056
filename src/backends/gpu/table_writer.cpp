#include "backends/gpu/table_writer.h"

#include <algorithm>
#include <bit>

#include "backends/gpu/formulas/micro_op_writer.h"
#include "core/check.h"

namespace restride::gpu {
namespace {

constexpr size_t kMostJobsDescribed = 64;
constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;

}  // namespace

Divisor divisor(int64_t size) {
  const auto value = static_cast<uint64_t>(size);
  const auto shift = static_cast<uint32_t>(std::bit_width(value - 1));
  return {static_cast<uint32_t>(value),
          static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
}

TableWriter::TableWriter(size_t num_jobs) : num_jobs_(num_jobs) {
  launch_table_.table.resize((sizeof(TableHeader) + num_jobs * sizeof(Slot)) / 8);
}

uint32_t TableWriter::append_operand(const plan::Operand& operand, int64_t lane_stride,
                                     std::span<const int64_t> strides) {
  const uint32_t at = end();
  launch_table_.patches.push_back({at / 8, operand.buffer});
  launch_table_.table.insert(launch_table_.table.end(), {operand.offset_bytes, lane_stride});
  append(strides);
  return at;
}

void TableWriter::add_job(uint32_t at, int64_t blocks, int64_t shared_bytes,
                          const std::string& description) {
  jobs_.emplace_back(at, blocks);
  launch_table_.shared_bytes =
      std::max(launch_table_.shared_bytes, static_cast<uint32_t>(shared_bytes));
  if (jobs_.size() <= kMostJobsDescribed) launch_table_.description += description + "\n";
}

uint32_t TableWriter::append_constants(const Assignment& assignment, const Body& body) {
  return assignment.is_interpreted ? append(write_micro_ops(assignment, body))
                                   : append(assignment.constants());
}

std::set<Body> TableWriter::bodies() const {
  std::set<Body> used;
  for (const auto& [body, places] : references_) used.insert(body);
  return used;
}

LaunchTable TableWriter::finish(std::vector<Body> bodies, const Options& options) {
  LaunchTable launch_table = finish(
      [&](const Body& body) {
        return static_cast<uint32_t>(std::ranges::find(bodies, body) - bodies.begin());
      },
      options);
  launch_table.bodies = std::move(bodies);
  return launch_table;
}

LaunchTable TableWriter::finish(FunctionRef<uint32_t(const Body&)> number_of,
                                const Options& options) {
  for (const auto& [body, places] : references_) {
    const uint32_t number = number_of(body);
    for (const uint32_t at : places) std::memcpy(bytes() + at, &number, sizeof(number));
  }

  int64_t total = 0;
  for (const auto& [at, blocks] : jobs_) total += blocks;
  // A job has an idle block in about every other round, so rounds grow with the number of jobs.
  const int64_t round_blocks = std::max(options.least_round_blocks, 3 * std::ssize(jobs_));
  const int64_t rounds = jobs_.size() == 1 ? 1 : std::max<int64_t>(total / round_blocks, 1);
  int64_t first = 0;
  std::byte* next_slot = bytes() + sizeof(TableHeader);
  for (const auto& [at, blocks] : jobs_) {
    const Slot slot{static_cast<uint32_t>(first), at,
                    ((static_cast<uint64_t>(blocks) << 32) + rounds - 1) / rounds};
    std::memcpy(next_slot, &slot, sizeof(slot));
    next_slot += sizeof(slot);
    first += ceil_div(blocks, rounds);
  }
  RESTRIDE_CHECK(first * rounds <= kMostBlocks && launch_table_.table_bytes() <= kMostBlocks,
                 "a launch of {} blocks and {} jobs is too large; the limit is 2^31 blocks",
                 first * rounds, jobs_.size());
  const TableHeader header{divisor(first), static_cast<uint32_t>(jobs_.size())};
  std::memcpy(bytes(), &header, sizeof(header));
  launch_table_.blocks = static_cast<uint32_t>(first * rounds);
  return std::move(launch_table_);
}

}  // namespace restride::gpu
