// Compares two checkpoints, slab by slab.

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <mutex>

#include "checkpoint/folder/model_folder.h"
#include "checkpoint/report.h"
#include "checkpoint/transfer/slab_reader.h"
#include "checkpoint/transfer/verify.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/element.h"
#include "core/numbers/typed_elements.h"

namespace restride {
namespace checkpoint {
namespace {

template <class Real>
Real distance(Real a, Real b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a) || std::isnan(b) ? static_cast<Real>(HUGE_VAL) : std::abs(a - b);
}

/// A long double holds every 64-bit integer.
std::complex<long double> exact_value(DType dtype, const std::byte* element) {
  return std::visit([](auto value) { return std::complex<long double>(value); },
                    decode_element(dtype, element).value);
}

/// One thread's view of one checkpoint.
struct SlabValues {
  SlabReader reader;
  ByteBuffer buffer{};
  DType dtype = DType::kUInt8;
  std::span<const std::byte> stored{};

  void read(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab) {
    dtype = tensor.dtype;
    reader.read(tensor, boxes, slab);
    stored = reader.assemble(plan::to_region(slab), dtype);
  }
  const std::byte* as_doubles(const Box& slab) {
    return reader
        .assemble(plan::to_region(slab), DType::kFloat64, buffer.first(8 * product(slab.shape)))
        .data();
  }
};

TensorDiff compare_slab(SlabValues& a, SlabValues& b, const Box& slab) {
  TensorDiff found;
  const bool by_bits = a.dtype == b.dtype;
  if (by_bits && std::memcmp(a.stored.data(), b.stored.data(), a.stored.size()) == 0) return found;
  const bool are_floats = is_floating(a.dtype) && is_floating(b.dtype);
  const std::byte* const own = are_floats ? a.as_doubles(slab) : nullptr;
  const std::byte* const other = are_floats ? b.as_doubles(slab) : nullptr;
  const int64_t size = itemsize(a.dtype);
  for (int64_t i = 0, count = product(slab.shape); i < count; ++i) {
    double gap = 0;
    if (are_floats) {
      gap = distance(load_unaligned<double>(own + 8 * i), load_unaligned<double>(other + 8 * i));
    } else {
      const auto x = exact_value(a.dtype, &a.stored[i * size]);
      const auto y = exact_value(b.dtype, &b.stored[i * itemsize(b.dtype)]);
      gap = static_cast<double>(
          std::hypot(distance(x.real(), y.real()), distance(x.imag(), y.imag())));
    }
    found.largest = std::max(found.largest, gap);
    const bool differs =
        gap > 0 || (by_bits && std::memcmp(&a.stored[i * size], &b.stored[i * size], size) != 0);
    found.count += differs ? 1 : 0;
  }
  return found;
}

/// Fills in the counts of `rows`, whose tensors both have in one shape.
void compare_values(const Catalog& a, const Catalog& b,
                    const std::vector<const std::string*>& names,
                    const std::vector<TensorDiff*>& rows, WorkBudget budget,
                    const ProgressFn& progress) {
  if (a.is_remote() || b.is_remote()) budget = budget.for_network();
  a.locate(names, progress);
  b.locate(names, progress);
  std::map<std::vector<const plan::Region*>, SourceBoxes> known;
  const auto boxes_in = [&](const Catalog& catalog, const CatalogTensor& tensor) {
    return &known.try_emplace(tensor.regions(), catalog, tensor, Box::whole(tensor.shape))
                .first->second;
  };
  std::vector<std::pair<const SourceBoxes*, const SourceBoxes*>> boxes;
  std::vector<Slabs> slabs;
  std::vector<int64_t> counts;
  int64_t total_bytes = 0;
  for (const std::string* name : names) {
    const CatalogTensor& own = a.tensors.at(*name);
    boxes.emplace_back(boxes_in(a, own), boxes_in(b, b.tensors.at(*name)));
    counts.push_back(slabs.emplace_back(Box::whole(own.shape), budget.slab_bytes / 8).count());
    total_bytes += own.size_bytes();
  }
  const SourceFiles files_of_a(a);
  const SourceFiles files_of_b(b);
  std::vector<std::pair<SlabValues, SlabValues>> workers;
  workers.reserve(budget.threads);
  for (int64_t i = 0; i < budget.threads; ++i) {
    workers.emplace_back(SlabValues{{a, files_of_a}}, SlabValues{{b, files_of_b}});
  }
  std::mutex mutex;
  run_slabs(counts, {budget.threads, total_bytes, progress},
            [&](int64_t worker, size_t i, int64_t index) {
              auto& [own, other] = workers[worker];
              const Box slab = slabs[i][index];
              own.read(a.tensors.at(*names[i]), *boxes[i].first, slab);
              other.read(b.tensors.at(*names[i]), *boxes[i].second, slab);
              const TensorDiff found = compare_slab(own, other, slab);
              const std::scoped_lock lock(mutex);
              rows[i]->count += found.count;
              rows[i]->largest = std::max(rows[i]->largest, found.largest);
              return std::ssize(own.stored);
            });
}

/// A trainer's "model.model.norm.weight" is the "model.norm.weight" of its export, so the prefix
/// may apply to one of them although both have it.
std::string select_where_it_helps(Catalog& a, Catalog& b, const std::string& prefix) {
  const std::string start = prefix.ends_with('.') ? prefix : prefix + ".";
  std::array<int64_t, 3> shared{};
  for (const auto& [name, tensor] : a.tensors) {
    const bool is_under = name.starts_with(start);
    shared[0] += is_under && b.tensors.contains(name) ? 1 : 0;
    shared[1] += is_under && b.tensors.contains(name.substr(start.size())) ? 1 : 0;
    shared[2] += b.tensors.contains(start + name) ? 1 : 0;
  }
  const auto best = std::ranges::max_element(shared) - shared.begin();
  if (best != 2) a.select(prefix);
  if (best != 1) b.select(prefix);
  return fmt::format("selected {} in {}", quote(prefix),
                     std::array{"both", "the first", "the second"}.at(best));
}

/// By what their tensors' names get in front: nothing for the model's own.
std::map<std::string, const Catalog*> catalogs_of(const ModelFolder& model) {
  std::map<std::string, const Catalog*> catalogs;
  for (const Component& component : model.components) {
    const Path name = component.is_main ? component.folder : Path(component.name());
    catalogs.emplace((name / "").native(), &component.catalog);
  }
  return catalogs;
}

DiffReport diff_models(const Path& a, const Path& b, const DiffOptions& options) {
  const WorkBudget budget = WorkBudget::within(options.max_memory_bytes);
  const ProgressFn progress = [&](int64_t done_bytes, int64_t total_bytes) {
    if (options.progress) options.progress("diff", done_bytes, total_bytes);
  };
  const ProgressFn waiting = part_of(progress, 0, 0, 0);
  const OpenOptions open{{.assume_complete = options.assume_complete}, {}, budget, waiting};
  std::array models = {open_model(a, open), open_model(b, open)};
  DiffReport report;
  if (!options.select.empty()) {
    report.notes.push_back(select_where_it_helps(models[0].components[0].catalog,
                                                 models[1].components[0].catalog, options.select));
  }
  std::map<std::string, TensorDiff> rows;
  for (const ModelFolder& model : models) {
    for (const auto& [start, catalog] : catalogs_of(model)) {
      check_replicas(*catalog, budget, waiting);
      for (const auto& [name, tensor] : catalog->tensors) {
        TensorDiff& row = rows.try_emplace(start + name, TensorDiff{start + name}).first->second;
        (&model == models.data() ? row.a : row.b) = {tensor.dtype, tensor.shape};
      }
    }
    note_left_out(report.notes, model, /*drops_items=*/true);
  }
  report.notes.erase(std::ranges::unique(report.notes).begin(), report.notes.end());
  const std::map<std::string, const Catalog*> others = catalogs_of(models[1]);
  for (const auto& [start, catalog] : catalogs_of(models[0])) {
    if (!others.contains(start)) continue;
    const Catalog& other = *others.at(start);
    std::vector<const std::string*> names;
    std::vector<TensorDiff*> compared;
    for (const auto& [name, tensor] : catalog->tensors) {
      if (!other.tensors.contains(name) || other.tensors.at(name).shape != tensor.shape) continue;
      names.push_back(&name);
      compared.push_back(&rows.at(start + name));
    }
    compare_values(*catalog, other, names, compared, budget, progress);
    catalog->check_unchanged();
    other.check_unchanged();
  }
  for (auto& [name, row] : rows) report.tensors.push_back(std::move(row));
  return report;
}

}  // namespace
}  // namespace checkpoint

DiffReport diff(const Path& a, const Path& b, const DiffOptions& options) {
  return checkpoint::diff_models(a, b, options);
}

}  // namespace restride
