#include "checkpoint/transfer/transfer.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "checkpoint/mapping/casts.h"
#include "checkpoint/quantized/computed.h"
#include "checkpoint/stores/registry.h"
#include "checkpoint/transfer/file_sinks.h"
#include "checkpoint/transfer/slab_reader.h"

namespace restride::checkpoint {
namespace {

/// A box of a tensor, and the target shards that get their part of it.
struct Route {
  Box box;
  SourceBoxes from;
  /// Positions among the tensor's wanted shards, by their region: replicas are assembled once.
  std::map<const plan::Region*, std::vector<size_t>> replicas;
};

struct TensorJob {
  const std::string* name;
  const CatalogTensor* from;
  const CatalogTensor* to;
  std::vector<const StoredShard*> shards;
  const std::vector<Route>* routes;
};

struct RouteJob {
  const TensorJob* tensor;
  const Route* route;
  Slabs slabs;
};

bool is_encoded(const Computed* computed) {
  return computed != nullptr && std::holds_alternative<EncodedWeight>(computed->recipe);
}

class Transfer {
 public:
  /// With `in_order`, each target file is written from its start to its end.
  Transfer(const Catalog& source, const Catalog& target, WorkBudget budget, bool in_order)
      : source_(source), target_(target), budget_(budget), in_order_(in_order) {}

  /// `is_wanted` has an entry for each file or live tensor of the target.
  void plan(const std::vector<bool>& is_wanted, const ProgressFn& progress) {
    // By name, scales come right after the codes that they are found with.
    const bool by_name = !in_order_ && quantizes();
    for (const std::string* name : by_name ? target_.names() : storage_order(target_)) {
      add_tensor(name, is_wanted);
    }
    std::vector<Catalog::Wanted> read;
    for (const TensorJob& job : tensors_) {
      std::set<size_t> shards;
      for (const Route& route : *job.routes) {
        for (const auto& [shard, boxes] : route.from.of_shard) shards.insert(shard);
      }
      for (const size_t shard : shards) read.push_back({job.name, &job.from->pieces[shard]});
    }
    source_.locate(read, progress);
    for (const TensorJob& job : tensors_) {
      for (const Route& route : *job.routes) {
        jobs_.push_back({&job, &route, Slabs(route.box, slab_elements(job, route))});
      }
    }
  }

  /// The sink is null for a live target.
  void run(FileSink* sink, const ProgressFn& progress) const {
    std::vector<int64_t> slabs;
    int64_t total_bytes = 0;
    for (const RouteJob& job : jobs_) {
      slabs.push_back(job.slabs.count());
      total_bytes += product(job.route->box.shape) * itemsize(job.tensor->from->dtype);
    }
    const bool is_alone = std::ranges::any_of(source_.live, needs_calling_thread) ||
                          std::ranges::any_of(target_.live, needs_calling_thread);
    int64_t threads = is_alone ? 1 : budget_.threads;
    if (quantizes()) {
      // Each holds a row of blocks, however small its slabs are. A few fit in the allowance.
      threads = std::min(threads, std::max<int64_t>(budget_.total_bytes() / (16 * kMiB), 4));
    }
    const SourceFiles files(source_);
    std::vector<Worker> workers;
    workers.reserve(threads);
    for (int64_t i = 0; i < threads; ++i) workers.push_back({{source_, files}, {}});
    run_slabs(slabs, {threads, total_bytes, progress, in_order_},
              [&](int64_t worker, size_t number, int64_t index) {
                const RouteJob& job = jobs_[number];
                const Box slab = job.slabs[index];
                sink != nullptr ? write(workers[worker].reader, job, slab, *sink)
                                : fill(workers[worker], job, slab);
                return product(slab.shape) * itemsize(job.tensor->from->dtype);
              });
    for (Worker& worker : workers) {
      worker.reader.finish();
      worker.buffers.finish();
    }
  }

 private:
  struct Worker {
    SlabReader reader;
    DeviceBuffers buffers;
  };
  using Regions = std::vector<const plan::Region*>;

  bool quantizes() const {
    return std::ranges::any_of(
        source_.files, [](const CatalogFile& file) { return is_encoded(file.computed.get()); });
  }

  void add_tensor(const std::string* name, const std::vector<bool>& is_wanted) {
    TensorJob job{name, &source_.tensors.at(*name), &target_.tensors.at(*name), {}, nullptr};
    Regions regions;
    std::set<size_t> files;
    for (const StoredShard& shard : job.to->pieces) {
      if (!is_wanted[shard.file] || product(plan::local_shape(*shard.region)) == 0) continue;
      job.shards.push_back(&shard);
      regions.push_back(shard.region);
      files.insert(shard.file);
    }
    if (regions.empty()) return;
    const bool by_box =
        source_.is_live() || target_.is_live() || (in_order_ && files.size() < regions.size());
    // Stored shards cover their tensor, so equal regions imply an equal shape.
    const auto [entry, is_new] = routes_.try_emplace({job.from->regions(), regions, by_box});
    if (is_new) entry->second = make_routes(*job.from, regions, by_box);
    job.routes = &entry->second;
    tensors_.push_back(std::move(job));
  }

  std::vector<Route> make_routes(const CatalogTensor& from, const Regions& to, bool by_box) const {
    Box around = bounds(*to[0]);
    for (const plan::Region* region : to) around = bounds(around, bounds(*region));
    Route whole{around, {source_, from, around}, {}};
    std::vector<Route> routes;
    for (size_t i = 0; i < to.size(); ++i) {
      whole.replicas[to[i]].push_back(i);
      if (!by_box) continue;
      for (const Box& box : boxes_of(*to[i])) {
        routes.push_back({box, whole.from.within(box), {{to[i], {i}}}});
      }
    }
    if (!by_box) routes.push_back(std::move(whole));
    return routes;
  }

  int64_t slab_elements(const TensorJob& job, const Route& route) const {
    int64_t bytes = budget_.slab_bytes;
    // The driver's calls for a slab take as long as a MiB does on the bus.
    const bool is_for_gpu = target_.is_live() && is_on_gpu(target_.live[job.shards[0]->file]);
    if (is_for_gpu) bytes = std::min(2 * bytes, budget_.large_slab_bytes);
    if (is_for_gpu && job.from->dtype == job.to->dtype && source_.is_computed(*job.from)) {
      // Only the codes pass through the host.
      const auto* const decoded =
          std::get_if<DecodedWeight>(&source_.computed(job.from->pieces[0])->recipe);
      if (decoded != nullptr && job.from->dtype != DType::kFloat16) {
        return (decoded->weight.is_transposed ? budget_.large_slab_bytes : bytes) * 8 /
               std::max(decoded->weight.bits, 4);
      }
    }
    bool has_blocks = false;
    for (const auto& [shard, boxes] : route.from.of_shard) {
      if (job.from->pieces[shard].strides != nullptr) bytes = budget_.large_slab_bytes;
      has_blocks = has_blocks || is_encoded(source_.computed(job.from->pieces[shard]));
    }
    if (has_blocks && job.from->dtype == DType::kFloat8E4M3FN) {
      // A slab that ends within a block would read all of it, and the next one again.
      const int64_t block_row = kFp8Block * route.box.shape.back();
      return std::min(std::max(bytes / block_row, int64_t{1}) * block_row,
                      budget_.large_slab_bytes);
    }
    return bytes / std::max(itemsize(job.from->dtype) * route.from.excess, itemsize(job.to->dtype));
  }

  void write(SlabReader& reader, const RouteJob& job, const Box& slab, FileSink& sink) const {
    const CatalogTensor& from = *job.tensor->from;
    try {
      if (!reader.read_codes_ahead(from, job.route->from, slab)) {
        return write_slab(reader, job, slab, sink);
      }
      // It is large so that its codes come in long reads. Its values should stay in the cache.
      const Slabs parts(slab, budget_.slab_bytes / itemsize(from.dtype));
      for (int64_t i = 0; i < parts.count(); ++i) write_slab(reader, job, parts[i], sink);
    } catch (...) {
      sink.abandon();
      throw;
    }
  }

  static void write_slab(SlabReader& reader, const RouteJob& job, const Box& slab, FileSink& sink) {
    const TensorJob& tensor = *job.tensor;
    reader.read(*tensor.from, job.route->from, slab);
    for (const auto& [region, replicas] : job.route->replicas) {
      const Layout view = local_view(tensor.shards[replicas[0]]->layout(), *region, slab);
      if (view.numel() == 0) continue;
      const std::span<const std::byte> bytes =
          assemble(reader, tensor, plan::intersect(*region, plan::to_region(slab)), {});
      for (const size_t replica : replicas) {
        const StoredShard& shard = *tensor.shards[replica];
        sink.write(shard.file, shard.offset_bytes + view.offset() * itemsize(tensor.to->dtype),
                   bytes);
      }
    }
  }

  void fill(Worker& worker, const RouteJob& job, const Box& slab) const {
    const TensorJob& tensor = *job.tensor;
    const StoredShard& shard = *tensor.shards[job.route->replicas.begin()->second[0]];
    const Tensor& local = target_.live[shard.file];
    const Tensor view(local.storage(), local_view(local.layout(), *shard.region, slab),
                      local.dtype());
    if (worker.reader.compute_on_gpu(*tensor.from, job.route->from, slab, view)) return;
    const std::span<std::byte> out = worker.buffers.reserve(view);
    worker.reader.read(*tensor.from, job.route->from, slab,
                       tensor.from->dtype == tensor.to->dtype ? out : std::span<std::byte>());
    assemble(worker.reader, tensor, plan::to_region(slab), out);
    worker.buffers.upload(view);
  }

  static std::span<const std::byte> assemble(SlabReader& reader, const TensorJob& tensor,
                                             const plan::Region& region, std::span<std::byte> out) {
    const DType from = tensor.from->dtype;
    const DType to = tensor.to->dtype;
    const std::span<const std::byte> bytes = reader.assemble(region, to, out);
    if (!can_overflow(from, to) || !has_infinity(bytes, to)) return bytes;
    // An infinity may be the source's own, as in a mask.
    refuse_overflow(*tensor.name, reader.assemble(region, from), from, to);
    return reader.assemble(region, to, out);
  }

  const Catalog& source_;
  const Catalog& target_;
  WorkBudget budget_;
  bool in_order_;
  std::map<std::tuple<Regions, Regions, bool>, std::vector<Route>> routes_;
  std::vector<TensorJob> tensors_;
  std::vector<RouteJob> jobs_;
};

std::vector<bool> flags_of(std::span<const size_t> numbers, size_t count) {
  std::vector<bool> flags(count);
  for (const size_t number : numbers) flags[number] = true;
  return flags;
}

/// Each file that is under way holds a part, and the one before it while that is sent.
void upload_files(const Catalog& source, const Catalog& target, std::span<const size_t> files,
                  WorkBudget budget, const ProgressFn& progress) {
  constexpr int64_t kUploadBytes = 16 * kMiB;
  const auto at_once = static_cast<size_t>(std::max<int64_t>(budget.spare_bytes / kUploadBytes, 1));
  const auto bytes_of_files = [&](std::span<const size_t> some) {
    return std::transform_reduce(some.begin(), some.end(), int64_t{0}, std::plus(),
                                 [&](size_t file) { return target.files[file].size_bytes; });
  };
  const int64_t total_bytes = bytes_of_files(files);
  for (size_t first = 0; first < files.size(); first += at_once) {
    const std::span batch = files.subspan(first, std::min(at_once, files.size() - first));
    const ProgressFn of_batch =
        part_of(progress, bytes_of_files(files.first(first)), bytes_of_files(batch), total_bytes);
    Transfer transfer(source, target, budget, /*in_order=*/true);
    transfer.plan(flags_of(batch, target.files.size()), of_batch);
    const std::unique_ptr<FileSink> sink =
        open_stored_files(target.files, batch, budget.spare_bytes);
    transfer.run(sink.get(), of_batch);
    sink->close();
  }
}

}  // namespace

std::vector<const std::string*> storage_order(const Catalog& target) {
  std::vector<std::pair<int64_t, const std::string*>> entries;
  entries.reserve(target.tensors.size());
  for (const auto& [name, tensor] : target.tensors)
    entries.emplace_back(-itemsize(tensor.dtype), &name);
  std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry.first; });
  std::vector<const std::string*> names;
  names.reserve(entries.size());
  for (const auto& [width, name] : entries) names.push_back(name);
  return names;
}

void write_files(const Catalog& source, const Catalog& target, std::span<const size_t> files,
                 WorkBudget budget, const ProgressFn& progress) {
  if (files.empty()) return;
  if (store_of(target.files[files[0]].path)) {
    return upload_files(source, target, files, budget.for_network(), progress);
  }
  if (source.is_remote()) budget = budget.for_network();
  Transfer transfer(source, target, budget, /*in_order=*/false);
  transfer.plan(flags_of(files, target.files.size()), progress);
  const std::unique_ptr<FileSink> sink = open_local_files(target.files, files, budget, progress);
  transfer.run(sink.get(), progress);
  sink->close();
}

void fill_tensors(const Catalog& source, const Catalog& target, WorkBudget budget,
                  const ProgressFn& progress) {
  Transfer transfer(source, target, source.is_remote() ? budget.for_network() : budget,
                    /*in_order=*/false);
  transfer.plan(std::vector(target.live.size(), true), progress);
  transfer.run(nullptr, progress);
}

}  // namespace restride::checkpoint
