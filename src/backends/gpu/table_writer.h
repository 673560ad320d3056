#pragma once

// Lays out the table that tells each block of a launch what to do.

#include <cstring>
#include <map>

#include "backends/gpu/launch_table.h"
#include "core/function_ref.h"

namespace restride::gpu {

/// `size` is from 1 to 2^31.
Divisor divisor(int64_t size);

/// Builds a LaunchTable, job by job. Offsets count bytes, and each piece starts on a word.
class TableWriter {
 public:
  explicit TableWriter(size_t num_jobs);

  template <class T>
  uint32_t append(std::span<const T> values) {
    const uint32_t at = end();
    launch_table_.table.resize(launch_table_.table.size() + ceil_div(values.size_bytes(), 8));
    if (!values.empty()) std::memcpy(bytes() + at, values.data(), values.size_bytes());
    return at;
  }
  template <class T>
  uint32_t append(const std::vector<T>& values) {
    return append(std::span(values));
  }
  /// A structure, with `tail` right behind it.
  template <class Head, class T>
  uint32_t append(const Head& head, const std::vector<T>& tail) {
    static_assert(sizeof(Head) % 8 == 0);
    const uint32_t at = append(std::span(&head, 1));
    append(tail);
    return at;
  }

  /// An operand's words: its address, `lane_stride`, and `strides`.
  uint32_t append_operand(const plan::Operand& operand, int64_t lane_stride,
                          std::span<const int64_t> strides);
  /// What the body reads besides operands: constants, or an interpreter's steps.
  uint32_t append_constants(const Assignment& assignment, const Body& body);
  size_t num_jobs() const { return num_jobs_; }
  uint32_t end() const { return static_cast<uint32_t>(launch_table_.table_bytes()); }

  /// The 32 bits at `at` are to name `body`.
  void refer_to(const Body& body, uint32_t at) { references_[body].push_back(at); }
  void add_job(uint32_t at, int64_t blocks, int64_t shared_bytes, const std::string& description);

  std::set<Body> bodies() const;
  /// The kernel has these bodies, among them all that are used.
  LaunchTable finish(std::vector<Body> bodies, const Options& options);
  LaunchTable finish(FunctionRef<uint32_t(const Body&)> number_of, const Options& options);

 private:
  std::byte* bytes() { return reinterpret_cast<std::byte*>(launch_table_.table.data()); }

  size_t num_jobs_;
  LaunchTable launch_table_;
  std::vector<std::pair<uint32_t, int64_t>> jobs_;  // offset and blocks
  std::map<Body, std::vector<uint32_t>> references_;
};

}  // namespace restride::gpu
