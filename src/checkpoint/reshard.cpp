#include "checkpoint/reshard.h"

#include <algorithm>
#include <chrono>

#include "checkpoint/folder/side_files.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/formats/weight_files.h"
#include "checkpoint/stores/staging.h"
#include "checkpoint/target.h"
#include "checkpoint/transfer.h"
#include "checkpoint/verify.h"
#include "core/dtype_traits.h"

namespace restride {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

ProgressFn progress_of(const ReshardOptions& options, std::string_view stage) {
  return [&options, stage](int64_t done_bytes, int64_t total_bytes) {
    if (options.progress) options.progress(stage, done_bytes, total_bytes);
  };
}

void create_file(const Path& path, std::string_view start, int64_t size_bytes) {
  File file(path, File::Mode::kCreate);
  file.write(0, start);
  file.resize(size_bytes);
  file.close();
}

bool tp_cuts_something(const Catalog& target, int64_t tp) {
  return std::ranges::any_of(target.tensors, [&](const auto& entry) {
    return entry.second.pieces[0].region != entry.second.pieces[tp - 1].region;
  });
}

}  // namespace

void check_options(const ReshardOptions& options) {
  parse_target_layout(options.to);
  WorkBudget::within(options.max_memory_bytes);
  if (options.dtype) {
    RESTRIDE_CHECK(is_floating(*options.dtype),
                   "--dtype {} is not a floating dtype; only floating tensors are cast",
                   to_string(*options.dtype));
  }
}

ReshardResult reshard(const Path& source, const Path& destination, const ReshardOptions& options) {
  const Clock::time_point start = Clock::now();
  check_options(options);
  const TargetLayout layout = parse_target_layout(options.to);
  const WorkBudget budget = WorkBudget::within(options.max_memory_bytes);
  const Catalog input = read_catalog(source);
  const std::vector<Path> side_files = find_side_files(source);
  std::optional<TpRules> rules;
  if (layout.tp > 1 || options.rules)
    rules.emplace(options.rules, folder_of(source) / kConfigFileName);

  std::vector<Path> inputs = side_files;
  inputs.insert(inputs.begin(), source);
  for (const CatalogFile& file : input.files) inputs.push_back(file.path);
  if (options.rules) inputs.push_back(*options.rules);
  // A dry run replaces nothing, so it needs no --force.
  const Destination checked =
      Destination::check(destination, inputs, options.force || options.dry_run);

  // Made at the first header, so that a rule that does not fit leaves no folder behind.
  std::optional<StagingFolder> staging;
  const TargetOptions target_options{layout, options.dtype, rules ? &*rules : nullptr,
                                     options.max_file_bytes};
  Catalog target =
      plan_target(input, target_options, [&](const CatalogFile& file, std::string_view header) {
        if (options.dry_run) return;
        if (!staging) staging.emplace(checked);
        create_file(staging->path() / file.path, header, file.size_bytes);
        progress_of(options, "write")(0, 0);
      });
  ReshardResult result{input.layout, summarize(target),
                       layout.tp > 1 && !tp_cuts_something(target, layout.tp)};
  if (!staging) return result;

  int64_t output_bytes = 0;
  for (CatalogFile& file : target.files) {
    file.path = staging->path() / file.path;
    output_bytes += file.size_bytes;
  }
  staging->check_space(output_bytes);
  if (!layout.sharded && target.files.size() > 1) {
    const std::string index = encode_index(target);
    create_file(staging->path() / kIndexFileName, index, std::ssize(index));
  }
  copy_side_files(side_files, staging->path(), options.dtype);
  transfer(input, target, budget, progress_of(options, "write"));
  if (options.verify) {
    const Clock::time_point written = Clock::now();
    verify(input, read_catalog(staging->path()), options.dtype, budget,
           progress_of(options, "verify"));
    result.verify_seconds = seconds_since(written);
  }
  staging->commit();
  result.write_seconds = seconds_since(start) - result.verify_seconds;
  return result;
}

CheckpointSummary inspect(const Path& source) { return summarize(read_catalog(source)); }

}  // namespace restride
