#include "restride/checkpoint/reshard.h"

#include <algorithm>
#include <chrono>
#include <random>

#include "checkpoint/coordinator.h"
#include "checkpoint/folder/config_edits.h"
#include "checkpoint/folder/replacing.h"
#include "checkpoint/folder/side_files.h"
#include "checkpoint/formats/catalog_builder.h"
#include "checkpoint/mapping/conversions.h"
#include "checkpoint/mapping/vllm.h"
#include "checkpoint/quantized/declaration.h"
#include "checkpoint/report.h"
#include "checkpoint/stores/output.h"
#include "checkpoint/stores/registry.h"
#include "checkpoint/summary.h"
#include "checkpoint/transfer/file_sinks.h"
#include "checkpoint/transfer/transfer.h"
#include "checkpoint/transfer/verify.h"
#include "core/numbers/dtype_traits.h"

namespace restride {
namespace checkpoint {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string new_run_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

/// The same in every process that names the same place.
std::string full_name(const Path& path) {
  std::error_code ignored;
  const bool is_url = path.native().find("://") != std::string::npos;
  return ((is_url ? path : std::filesystem::absolute(path, ignored)) / "").lexically_normal();
}

/// Those of the group's ranks that write to this destination.
std::optional<Group> writers_of(const Path& destination, const std::optional<Group>& group) {
  if (!group || group->size() == 1) return std::nullopt;
  return group->split(static_cast<int64_t>(std::hash<std::string>()(full_name(destination)) >> 2));
}

class Reshard {
 public:
  Reshard(const Path& source, const Path& destination, const ReshardOptions& options)
      : source_(source),
        requested_(destination),
        options_(options),
        ranks_("reshard", writers_of(destination, options.group)),
        share_{ranks_.rank(), ranks_.size()},
        budget_(WorkBudget::within(options.max_memory_bytes)),
        writer_(writer_of(options.format)) {}

  ReshardReport run() && {
    const Clock::time_point start = Clock::now();
    ranks_.step([&] { plan(); });
    const std::string fingerprint = ranks_.broadcast(own_fingerprint());
    const std::string run_id = ranks_.broadcast(new_run_id());
    ranks_.step([&] {
      RESTRIDE_CHECK(own_fingerprint() == fingerprint,
                     "its source or its options differ from rank 0's, which writes to {} too",
                     quote(requested_.native()));
      if (options_.dry_run) return make_targets(run_id);
      for (const Component& component : model_.components) {
        check_replicas(component.catalog, budget_, waiting(), share_);
      }
    });
    if (options_.dry_run) return finish();

    ranks_.step_on_root([&] {
      output_ = begin_output(destination_, options_.sync, ranks_.size() > 1);
      for (const Path& folder : model_.subfolders)
        output_->add_folder(folder, model_.origin(folder));
    });
    folder_ = ranks_.broadcast(output_ ? output_->path() : "");
    ranks_.step([&] { make_targets(run_id); });
    ranks_.step_on_root([&] { write_side_files(); });
    ranks_.step([&] { write_weights(); });
    ranks_.step_on_root([&] { write_indexes(); });
    if (options_.verify) {
      const Clock::time_point written = Clock::now();
      ranks_.step([&] { verify(); });
      report_.verify_seconds = seconds_since(written);
    }
    ranks_.step([&] {
      for (const Component& component : model_.components) component.catalog.check_unchanged();
    });
    // Someone may have put a file there since the start.
    ranks_.step_on_root([&] { output_->commit([&] { find_replaced(); }); });
    report_.write_seconds = seconds_since(start) - report_.verify_seconds;
    return finish();
  }

 private:
  struct Output {
    Target target;
    /// The files that this process writes.
    std::vector<size_t> own_files;
  };

  ProgressFn progress_of(std::string_view stage) {
    return [this, stage](int64_t done_bytes, int64_t total_bytes) {
      if (options_.progress) options_.progress(stage, done_bytes, total_bytes);
      ranks_.heartbeat();
    };
  }

  /// Shows nothing, but lets the caller cancel.
  ProgressFn waiting() { return part_of(progress_of("write"), 0, 0, 0); }

  /// Calls `work(conversion, output, progress)` for each, with one bar for them all.
  template <class Work>
  void for_each_output(std::string_view stage, const Work& work) {
    int64_t total_bytes = 0;
    int64_t before = 0;
    for (const Conversion& conversion : conversions_)
      total_bytes += conversion.catalog().size_bytes();
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const int64_t bytes = conversions_[i].catalog().size_bytes();
      work(conversions_[i], outputs_[i], part_of(progress_of(stage), before, bytes, total_bytes));
      before += bytes;
    }
  }

  void plan() {
    const bool renames =
        options_.rules || options_.dtype || options_.quantize || is_vllm(options_.format);
    model_ = open_model(source_, {options_.source, requested_, budget_, waiting(), renames});
    conversions_ = plan_conversions(model_, options_, ranks_.size(), report_.notes);
    const std::vector<Component>& components = model_.components;
    if ((writer_ || is_vllm(options_.format)) &&
        (!components[0].folder.empty() ||
         (components.size() > 1 && components[1].folder.empty()))) {
      bad_file(source_, "has several sets of weights, and --format {} holds one; name that one",
               options_.format);
    }
    const Catalog& first = components[0].catalog;
    if (first.tensors.empty() && (!first.left_out.empty() || (!writer_ && !first.items.empty()))) {
      bad_file(source_,
               "holds no tensor that restride reads; 'restride inspect' shows what it has");
    }
    for (const Conversion& conversion : conversions_) edit_config(conversion);
    if (ranks_.is_root()) check_destination();
  }

  void edit_config(const Conversion& conversion) {
    const Component& component = conversion.source;
    const auto& [drops_old, other_modules] = conversion.mapping.requantization;
    for (const char* name : kQuantizationFiles) {
      if (drops_old && std::erase(model_.side_files, component.folder / name) > 0) {
        model_.left_behind.emplace(component.folder / name, Omission::kOldQuantization);
      }
    }
    const Path file = component.folder / kConfigFileName;
    if ((!options_.dtype && !drops_old) || std::ranges::count(model_.side_files, file) == 0) return;
    if (!edited_files_.contains(file)) edited_files_[file] = read_json_text(model_.origin(file));
    std::string& text = edited_files_[file];
    if (options_.dtype) text = with_dtype(std::move(text), *options_.dtype);
    if (!drops_old || !component.is_main || !component.config->json().is_object()) return;
    text = without_quantization(std::move(text));
    if (other_modules) text = with_block_fp8(std::move(text), *other_modules);
  }

  std::string own_fingerprint() const {
    std::string all = fmt::format("{} {} {} {} {} {}", options_.invert, full_name(source_),
                                  to_string(conversions_[0].layout()), options_.format,
                                  options_.verify, options_.dry_run);
    for (const Conversion& conversion : conversions_) {
      all += std::to_string(conversion.names.max_file_bytes);
      for (const auto& [name, tensor] : conversion.catalog().tensors) {
        all += name + to_string(tensor.shape);
        all +=
            to_string(conversion.casts.contains(name) ? conversion.casts.at(name) : tensor.dtype);
      }
      for (const auto& [name, split] : conversion.mapping.partition.splits) {
        all += fmt::format("{} {} {} {}", name, split.dim, split.head_size, split.segments.size());
      }
    }
    return std::to_string(std::hash<std::string>()(all));
  }

  std::vector<std::string> find_replaced() const {
    return files_to_replace(destination_.path, model_, writer_ != nullptr);
  }

  void check_destination() {
    std::vector<Path> inputs = {source_};
    for (const Component& component : model_.components) {
      inputs.insert(inputs.end(), component.files.begin(), component.files.end());
    }
    for (const Path& file : model_.side_files) inputs.push_back(model_.origin(file));
    if (options_.rules) inputs.push_back(*options_.rules);
    destination_ = Destination::check(requested_, inputs);
    report_.replaced = find_replaced();
    // A dry run replaces nothing, so it needs no --force.
    if (destination_.replaces && !options_.force && !options_.dry_run) {
      bad_file(requested_, "already exists; add --force to replace it");
    }
  }

  /// Unless it is a dry run, it also creates this process's local files.
  void make_targets(const std::string& run_id) {
    const bool is_local = !options_.dry_run && !store_of(folder_);
    if (is_local && !is_folder(folder_)) {
      bad_file(
          requested_,
          "is not on a file system that all the ranks share; name one that is, or add --alone");
    }
    std::string manifest = make_manifest(model_);
    for (const Conversion& conversion : conversions_) {
      const Component& source = conversion.source;
      const Path folder = folder_of(source);
      Output output;
      const TargetOptions options{conversion.mapping.partition,
                                  conversion.names,
                                  conversion.casts,
                                  writer_for(source),
                                  std::exchange(manifest, ""),
                                  run_id};
      output.target = plan_target(
          conversion.catalog(), options, [&](CatalogFile& file, size_t number, size_t count) {
            // Neighbouring shards are read together. Whole files are all as large but the last.
            const bool is_own = conversion.layout().sharded
                                    ? share_.has(number, count)
                                    : static_cast<int64_t>(number) % share_.size == share_.rank;
            if (options_.dry_run || !is_own) {
              file.literals = {};
            } else {
              output.own_files.push_back(number);
              if (is_local) create_with_literals(file, folder);
            }
            waiting()(0, 0);
          });
      report_.outputs.push_back(summarize(output.target.catalog, source.name()));
      for (CatalogFile& file : output.target.catalog.files) file.path = folder / file.path;
      outputs_.push_back(std::move(output));
    }
  }

  Path folder_of(const Component& component) const {
    return component.folder.empty() ? folder_ : folder_ / component.folder;
  }

  /// A model's small parts stay in safetensors.
  const ChunkWriter* writer_for(const Component& component) const {
    return component.folder.empty() ? writer_.get() : nullptr;
  }

  void write_side_files() {
    std::vector<std::string> names(model_.side_files.begin(), model_.side_files.end());
    int64_t size_bytes = side_file_bytes(model_);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Path& folder = model_.components[i].folder;
      const Target& target = outputs_[i].target;
      for (const CatalogFile& file : target.catalog.files) {
        names.push_back(folder / file.path.filename());
        size_bytes += file.size_bytes;
      }
      if (!target.index.first.empty()) names.push_back(folder / target.index.first);
    }
    output_->announce(names, size_bytes);
    copy_side_files(model_, folder_, edited_files_, waiting());
  }

  void write_weights() {
    for_each_output("write", [&](const Conversion& conversion, const Output& output,
                                 const ProgressFn& progress) {
      const Catalog& target = output.target.catalog;
      write_files(conversion.catalog(), target, output.own_files, budget_, progress);
      if (options_.sync) sync_files(target.files, output.own_files, waiting());
    });
  }

  void write_indexes() {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const auto& [name, bytes] = outputs_[i].target.index;
      if (!name.empty()) write_file(folder_of(model_.components[i]) / name, bytes);
    }
  }

  static void require(bool holds, const std::string& what, std::string_view fault) {
    if (!holds) fail<Error>("verification failed for {}: {}", quote(what), fault);
  }

  /// Finds the output's weights by their names, as a loader would.
  Catalog read_back(const Conversion& conversion) const {
    const Component& source = conversion.source;
    const bool is_chunked = writer_for(source) != nullptr;
    const WeightSearch search = is_chunked ? WeightSearch{.named = writer_->index_name()}
                                           : WeightSearch{.only_format = kSafetensors};
    std::vector<FoundWeights> found =
        find_weights(folder_of(source), list_names(folder_of(source)), search);
    std::erase_if(found, [&](const FoundWeights& weights) {
      return !is_chunked && weights.stem != conversion.names.stem;
    });
    require(found.size() == 1, source.name(), "its files are not there once");
    Catalog catalog = read_catalog(found[0]);
    if (conversion.names.for_vllm) assemble_vllm_shards(catalog, *source.config);
    return catalog;
  }

  void verify() {
    for_each_output("verify", [&](const Conversion& conversion, const Output& output,
                                  const ProgressFn& progress) {
      const Catalog& source = conversion.catalog();
      const Catalog written = read_back(conversion);
      const auto difference = find_difference(source, written, budget_, progress, share_);
      require(!difference, conversion.source.name(), difference.value_or(""));
      for (const auto& [tensor, planned] : output.target.catalog.tensors) {
        require(written.tensors.at(tensor).dtype == planned.dtype, tensor, "its dtype differs");
      }
      if (writer_for(conversion.source) == nullptr || !ranks_.is_root()) return;
      for (const auto& [name, item] : source.items) {
        require(written.items.contains(name) && written.items.at(name).read() == item.read(), name,
                "its bytes differ");
      }
    });
    if (!ranks_.is_root()) return;
    const std::optional<Path> bad = find_bad_copy(model_, folder_, edited_files_, waiting());
    require(!bad, bad.value_or(""), "its copy differs");
  }

  ReshardReport finish() {
    report_.source_layout = model_.components[0].catalog.layout;
    report_.tp_cut_nothing = parse_target_layout(options_.to).tp > 1 &&
                             std::ranges::all_of(conversions_, [](const Conversion& own) {
                               return own.mapping.partition.splits.empty();
                             });
    for (const Component& component : model_.components) {
      report_.notes.insert(report_.notes.end(), component.notes.begin(), component.notes.end());
    }
    report_.side_files = std::ssize(model_.side_files);
    report_.rank = ranks_.rank();
    report_.num_ranks = ranks_.size();
    note_left_out(report_.notes, model_, /*drops_items=*/!writer_);
    note_inferred_shapes(report_.notes, model_);
    note_files(report_.notes, model_);
    return std::move(report_);
  }

  const Path& source_;
  const Path& requested_;
  const ReshardOptions& options_;
  Coordinator ranks_;
  Share share_;
  WorkBudget budget_;
  std::unique_ptr<ChunkWriter> writer_;
  ModelFolder model_;
  std::vector<Conversion> conversions_;
  EditedFiles edited_files_;
  std::vector<Output> outputs_;
  /// These two are rank 0's alone.
  Destination destination_;
  std::unique_ptr<OutputFolder> output_;
  /// Where all ranks write.
  Path folder_;
  ReshardReport report_;
};

}  // namespace
}  // namespace checkpoint

void check_options(const ReshardOptions& options) {
  checkpoint::parse_target_layout(options.to, checkpoint::is_vllm(options.format));
  checkpoint::is_fp8(options.quantize);
  RESTRIDE_CHECK(!options.invert || options.rules, "--invert undoes a file of --rules; name one");
  checkpoint::writer_of(options.format);
  checkpoint::WorkBudget::within(options.max_memory_bytes);
  if (!options.dtype) return;
  RESTRIDE_CHECK(is_floating(*options.dtype),
                 "--dtype {} is not a floating dtype; only floating tensors are cast",
                 to_string(*options.dtype));
  RESTRIDE_CHECK(!is_float8(*options.dtype),
                 "--dtype {} needs scales, without which small weights become 0 and large ones "
                 "are clipped; cast to 16 bits or more, or use --quantize fp8",
                 to_string(*options.dtype));
}

ReshardReport reshard(const Path& source, const Path& destination, const ReshardOptions& options) {
  check_options(options);
  return checkpoint::Reshard(source, destination, options).run();
}

Inspection inspect(const Path& source, const SourceOptions& options) {
  const checkpoint::ModelFolder model = checkpoint::open_model(source, {options});
  Inspection inspection;
  for (const checkpoint::Component& component : model.components) {
    inspection.components.push_back(summarize(component.catalog, component.name()));
    component.catalog.locate(component.catalog.names(), {});
    inspection.notes.insert(inspection.notes.end(), component.notes.begin(), component.notes.end());
    std::vector<std::string> items;
    items.reserve(component.catalog.items.size());
    for (const auto& [name, item] : component.catalog.items) items.push_back(name);
    checkpoint::note_names(inspection.notes, "not tensors", "value", items);
  }
  note_left_out(inspection.notes, model, /*drops_items=*/false);
  note_inferred_shapes(inspection.notes, model);
  return inspection;
}

}  // namespace restride
