#include "checkpoint/reshard.h"

#include <algorithm>
#include <chrono>

#include "checkpoint/folder/replacing.h"
#include "checkpoint/folder/side_files.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/mapping/tp_plan.h"
#include "checkpoint/models/families.h"
#include "checkpoint/stores/staging.h"
#include "checkpoint/target.h"
#include "checkpoint/transfer.h"
#include "checkpoint/verify.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void create_file(const Path& path, std::string_view start, int64_t size_bytes) {
  File file(path, File::Mode::kCreate);
  file.write(0, start);
  file.resize(size_bytes);
  file.close();
}

/// What becomes of one component.
struct Output {
  const Component& source;
  Casts casts{};
  TpSplits splits{};
  TargetLayout layout{};
  TargetNames names{};
  Catalog catalog{};
};

class Conversion {
 public:
  Conversion(const Path& source, const Path& destination, const ReshardOptions& options)
      : options_(options),
        layout_(parse_target_layout(options.to)),
        budget_(WorkBudget::within(options.max_memory_bytes)),
        model_(open_model(source, {options.assume_complete, destination, budget_, waiting()})) {
    model_.left_behind.insert(options.not_downloaded.begin(), options.not_downloaded.end());
    if (options.rules) rules_.emplace(read_json_file(*options.rules), *options.rules);
    for (const Component& component : model_.components) outputs_.push_back(plan(component));
    if (layout_.tp > 1 && !rules_ && !has_builtin_rules_) {
      const Component& first = model_.components[0];
      plan_builtin_splits(first.catalog, *first.config, layout_.tp);  // throws, with advice
    }
    check_destination(source, destination);
  }

  ReshardResult run(Clock::time_point start) && {
    result_.source_layout = model_.components[0].catalog.layout;
    if (options_.dry_run) {
      make_headers(nullptr);
      return finish();
    }
    for (const Component& component : model_.components) {
      check_replicas(component.catalog, budget_, waiting());
    }
    StagingFolder staging(destination_, options_.sync);
    make_headers(&staging);
    write(staging);
    if (options_.verify) {
      const Clock::time_point written = Clock::now();
      verify(staging.path());
      result_.verify_seconds = seconds_since(written);
    }
    check_source_unchanged();
    // Someone may have put a file there since the start.
    staging.commit([&] { files_to_replace(destination_.path, model_); });
    result_.write_seconds = seconds_since(start) - result_.verify_seconds;
    return finish();
  }

 private:
  /// Shows nothing, but lets the caller cancel.
  ProgressFn waiting() const {
    return [this](int64_t, int64_t) {
      if (options_.progress) options_.progress("write", 0, 0);
    };
  }

  /// Calls `work(output, progress)` for each, with one bar for them all.
  template <class Work>
  void for_each_output(std::string_view stage, const Work& work) {
    int64_t total_bytes = 0;
    int64_t before = 0;
    for (const Output& output : outputs_) total_bytes += output.source.catalog.size_bytes();
    for (const Output& output : outputs_) {
      work(output, [&](int64_t done_bytes, int64_t) {
        if (options_.progress) options_.progress(stage, before + done_bytes, total_bytes);
      });
      before += output.source.catalog.size_bytes();
    }
  }

  std::string about(const Component& component, const std::string& what) const {
    return model_.components.size() > 1 ? fmt::format("{} in {}", what, quote(component.name()))
                                        : what;
  }

  TpSplits plan_cuts(const Component& component) {
    const Component& first = model_.components[0];
    // An adapter in a subfolder has no config of the model that it adapts.
    const ModelConfig& config =
        component.config->exists() || !first.folder.empty() ? *component.config : *first.config;
    if (rules_) return plan_splits(component.catalog, config, *rules_, layout_.tp);
    const bool is_the_model = component.folder.empty() && component.is_main;
    if (!is_the_model && rule_family_of(config) == nullptr) return {};
    has_builtin_rules_ = true;
    return plan_builtin_splits(component.catalog, config, layout_.tp);
  }

  Output plan(const Component& component) {
    Output output{component};
    if (options_.dtype) {
      std::vector<std::string> kept;
      output.casts = plan_casts(component.catalog, *component.config, *options_.dtype, kept);
      note_tensors(result_.notes, about(component, "not cast"), kept);
    }
    if (layout_.tp > 1) {
      output.splits = plan_cuts(component);
      std::vector<std::string> replicated;
      for (const auto& [name, tensor] : component.catalog.tensors) {
        if (!output.splits.contains(name)) replicated.push_back(name);
      }
      note_tensors(result_.notes, about(component, "replicated over tp"), replicated);
    }
    // Loaders read a model's small parts whole, such as a pooling head in its subfolder.
    const bool stays_whole =
        !component.folder.empty() && model_.components[0].folder.empty() && output.splits.empty();
    if (!stays_whole) {
      output.layout = layout_;
    } else if (layout_.sharded && layout_.tp == 1) {
      result_.notes.push_back("replicated, as one file for all ranks: " + quote(component.name()));
    }
    output.names = {component.stem(), component.entry,
                    component.takes_index ? options_.max_file_bytes : INT64_MAX};
    if (!output.layout.sharded) return output;
    // The model's own shards have one name, whatever it is called when whole.
    const bool is_taken = std::ranges::any_of(model_.components, [&](const Component& other) {
      return other.folder == component.folder && other.stem() == kDefaultStem;
    });
    if (component.is_main && !is_taken) output.names.stem = kDefaultStem;
    return output;
  }

  void check_destination(const Path& source, const Path& destination) {
    std::vector<Path> inputs = {source};
    for (const Component& component : model_.components) {
      inputs.insert(inputs.end(), component.files.begin(), component.files.end());
    }
    for (const Path& file : model_.side_files) inputs.push_back(model_.root / file);
    if (options_.rules) inputs.push_back(*options_.rules);
    destination_ = Destination::check(destination, inputs);
    result_.replaced = files_to_replace(destination_.path, model_);
    // A dry run replaces nothing, so it needs no --force.
    if (destination_.replaces && !options_.force && !options_.dry_run) {
      bad_file(destination, "already exists; add --force to replace it");
    }
  }

  /// Without a folder, it only plans.
  void make_headers(const StagingFolder* staging) {
    for (const Path& folder : model_.subfolders) {
      if (staging != nullptr) staging->add_folder(folder, model_.root / folder);
    }
    std::string manifest = make_manifest(model_);
    for (Output& output : outputs_) {
      const Path folder = (staging != nullptr ? staging->path() : "") / output.source.folder;
      const TargetOptions options{output.layout, output.names, output.casts, output.splits,
                                  std::exchange(manifest, "")};
      output.catalog = plan_target(output.source.catalog, options,
                                   [&](const CatalogFile& file, std::string_view header) {
                                     if (staging != nullptr)
                                       create_file(folder / file.path, header, file.size_bytes);
                                     waiting()(0, 0);
                                   });
      result_.outputs.push_back(summarize(output.catalog, output.source.name()));
      for (CatalogFile& file : output.catalog.files) file.path = folder / file.path;
    }
  }

  void write(const StagingFolder& staging) {
    int64_t output_bytes = side_file_bytes(model_);
    for (const Output& output : outputs_) {
      for (const CatalogFile& file : output.catalog.files) output_bytes += file.size_bytes;
    }
    staging.check_space(output_bytes);
    copy_side_files(model_, staging.path(), options_.dtype, waiting());
    for_each_output("write", [&](const Output& output, const ProgressFn& progress) {
      const Component& source = output.source;
      if (!output.layout.sharded && (output.catalog.files.size() > 1 || source.needs_index)) {
        const std::string index = encode_index(output.catalog);
        const std::string name = source.needs_index ? source.entry : index_name(source.stem());
        create_file(staging.path() / source.folder / name, index, std::ssize(index));
      }
      transfer(source.catalog, output.catalog, budget_, progress);
    });
  }

  /// Finds the output's weights by their names, as a loader would.
  void verify(const Path& folder) {
    const auto require = [](bool holds, const std::string& what, std::string_view fault) {
      if (!holds) fail<Error>("verification failed for {}: {}", quote(what), fault);
    };
    for_each_output("verify", [&](const Output& output, const ProgressFn& progress) {
      const std::string name = output.source.name();
      auto groups = group_weight_files(list_folder(folder / output.source.folder));
      const std::vector<WeightFiles>& forms = groups[output.names.stem];
      require(forms.size() == 1, name, "its files are not there once");
      const Catalog written = read_catalog(forms[0]);
      const auto difference = find_difference(output.source.catalog, written, budget_, progress);
      require(!difference, name, difference.value_or(""));
      for (const auto& [tensor, planned] : output.catalog.tensors) {
        require(written.tensors.at(tensor).dtype == planned.dtype, tensor, "its dtype differs");
      }
    });
    const std::optional<Path> bad = find_bad_copy(model_, folder, options_.dtype, waiting());
    require(!bad, bad.value_or(""), "its copy differs");
  }

  /// A trainer that saves over its checkpoint meanwhile would leave us a mixture of two steps.
  void check_source_unchanged() const {
    for (const Component& component : model_.components) {
      for (const CatalogFile& file : component.catalog.files) {
        if (File(file.path, File::Mode::kRead).version() != file.version) {
          bad_file(file.path, "changed while it was being read; wait until its save has finished");
        }
      }
    }
  }

  ReshardResult finish() {
    result_.tp_cut_nothing = layout_.tp > 1 && std::ranges::all_of(outputs_, [](const Output& own) {
                               return own.splits.empty();
                             });
    result_.side_files = std::ssize(model_.side_files);
    note_inferred_shapes(result_.notes, model_);
    note_files(result_.notes, model_);
    return std::move(result_);
  }

  const ReshardOptions& options_;
  TargetLayout layout_;
  WorkBudget budget_;
  ModelFolder model_;
  std::optional<TpRules> rules_;
  bool has_builtin_rules_ = false;
  std::vector<Output> outputs_;
  Destination destination_;
  ReshardResult result_;
};

}  // namespace

void check_options(const ReshardOptions& options) {
  parse_target_layout(options.to);
  WorkBudget::within(options.max_memory_bytes);
  if (!options.dtype) return;
  RESTRIDE_CHECK(is_floating(*options.dtype),
                 "--dtype {} is not a floating dtype; only floating tensors are cast",
                 to_string(*options.dtype));
  RESTRIDE_CHECK(!is_float8(*options.dtype),
                 "--dtype {} needs scales, without which small weights become 0 and large ones "
                 "are clipped; cast to 16 bits or more, or use a quantizer",
                 to_string(*options.dtype));
}

ReshardResult reshard(const Path& source, const Path& destination, const ReshardOptions& options) {
  const Clock::time_point start = Clock::now();
  check_options(options);
  return Conversion(source, destination, options).run(start);
}

Inspection inspect(const Path& source, bool assume_complete) {
  const ModelFolder model = open_model(source, {.assume_complete = assume_complete});
  Inspection inspection;
  for (const Component& component : model.components) {
    inspection.components.push_back(summarize(component.catalog, component.name()));
  }
  note_inferred_shapes(inspection.notes, model);
  return inspection;
}

}  // namespace restride::checkpoint
