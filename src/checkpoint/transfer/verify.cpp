#include "checkpoint/transfer/verify.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/quantized/reference.h"
#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/source_files.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/element.h"

namespace restride::checkpoint {
namespace {

/// Where the elements with row-major numbers in `band` lie in one shard. They are consecutive
/// there, from element `first` on; `runs` has their numbers.
struct BandPart {
  int64_t first = 0;
  int64_t count = 0;
  std::vector<Interval> runs;
};

class ShardWalk {
 public:
  ShardWalk(const plan::Region& region, const Dims& shape, Interval band)
      : region_(region), shape_(shape), band_(band) {}

  BandPart find() && {
    int64_t held = 1;
    for (const plan::IndexSet& indices : region_) held *= indices.size();
    if (held > 0) walk(0, 0, product(shape_), held);
    return std::move(part_);
  }

 private:
  /// The block of `size` elements from number `base` has fixed indices before `dim`, and the shard
  /// holds `held` of them.
  void walk(int dim, int64_t base, int64_t size, int64_t held) {
    if (held == size) return add({base, base + size});
    const int64_t step = size / shape_[dim];
    const int64_t held_per_step = held / region_[dim].size();
    for (const Interval indices : region_[dim].intervals()) {
      if (held_per_step == step) {
        add({base + indices.begin * step, base + indices.end * step});
        continue;
      }
      const int64_t skipped = std::clamp((band_.begin - base) / step, indices.begin, indices.end);
      part_.first += (skipped - indices.begin) * held_per_step;
      for (int64_t i = skipped; i < indices.end && base + i * step < band_.end; ++i) {
        walk(dim + 1, base + i * step, step, held_per_step);
      }
    }
  }

  void add(Interval run) {
    part_.first += std::clamp(band_.begin, run.begin, run.end) - run.begin;
    run = {std::max(run.begin, band_.begin), std::min(run.end, band_.end)};
    if (run.empty()) return;
    part_.runs.push_back(run);
    part_.count += run.size();
  }

  const plan::Region& region_;
  const Dims& shape_;
  Interval band_;
  BandPart part_;
};

bool is_nan(DType dtype, const std::byte* element) {
  const Scalar scalar = decode_element(dtype, element);
  const auto* value = std::get_if<double>(&scalar.value);
  return value != nullptr && std::isnan(*value);
}

/// Stops all threads.
struct Difference : Error {
  using Error::Error;
};

/// One side of the comparison.
struct Side {
  const Catalog& catalog;
  SourceFiles files;

  explicit Side(const Catalog& of) : catalog(of), files(of) {}
};

class BandChecker {
 public:
  BandChecker(const Side& source, const Side& output) : source_(source), output_(output) {}

  void check(const std::string& name, Interval band) {
    const CatalogTensor& from = source_.catalog.tensors.at(name);
    const CatalogTensor& to = output_.catalog.tensors.at(name);
    std::span<std::byte> expected = original_.first(band.size() * itemsize(from.dtype));
    read_source(from, band, expected.data());
    if (to.dtype != from.dtype) expected = cast(expected, from.dtype, to.dtype);
    compare(output_, name, band, expected,
            to.dtype != from.dtype || source_.catalog.is_computed(from));
  }

 private:
  void read_source(const CatalogTensor& tensor, Interval band, std::byte* out) {
    const int64_t size = itemsize(tensor.dtype);
    for_each_run(source_, tensor, band,
                 [&](const StoredShard&, Interval run, const std::byte* stored) {
                   std::memcpy(out + (run.begin - band.begin) * size, stored, run.size() * size);
                 });
  }

  Layout read_view(const Side& side, const StoredShard& piece, const Layout& view,
                   int64_t element_bytes, std::span<std::byte> bytes) {
    const Computed* const computed = side.catalog.computed(piece);
    if (computed == nullptr) return side.files.read(piece, view, element_bytes, bytes, window_);
    if (!codec_) {
      // Its inputs are read while this one's buffers are in use.
      codec_.emplace(
          std::bind_front(&BandChecker::read_source, std::make_shared<BandChecker>(side, side)));
    }
    const ComputedView part(*computed, piece, view);
    codec_->compute(*computed, part.box, bytes.data());
    return part.of_packed_box();
  }

  void for_each_run(const Side& side, const CatalogTensor& tensor, Interval band,
                    FunctionRef<void(const StoredShard&, Interval, const std::byte*)> visit) {
    const int64_t element_bytes = itemsize(tensor.dtype);
    for (const StoredShard& piece : tensor.pieces) {
      const BandPart part = ShardWalk(*piece.region, tensor.shape, band).find();
      const std::span<std::byte> bytes = stored_.first(part.count * element_bytes);
      if (piece.strides != nullptr || side.catalog.computed(piece) != nullptr) {
        gather(side, piece, {part.first, part.first + part.count}, element_bytes, bytes.data());
      } else if (part.count > 0) {
        side.files.read(piece.file, piece.offset_bytes + part.first * element_bytes, bytes);
      }
      const std::byte* next = bytes.data();
      for (const Interval run : part.runs) {
        visit(piece, run, next);
        next += run.size() * element_bytes;
      }
    }
  }

  /// The elements of a strided or computed shard that have these row-major numbers within it.
  void gather(const Side& side, const StoredShard& piece, Interval numbers, int64_t element_bytes,
              std::byte* next) {
    const Layout stored = piece.layout();
    const plan::Region all = plan::to_region(Box::whole(stored.shape()));
    for (const Box& box : boxes_of(stored.shape(), numbers)) {
      const std::span<std::byte> bytes = strided_.first(product(box.shape) * element_bytes);
      const Layout read =
          read_view(side, piece, local_view(stored, all, box), element_bytes, bytes);
      Dims index = Dims::filled(box.shape.size(), 0);
      do {
        int64_t at = 0;
        for (int d = 0; d < index.size(); ++d) at += index[d] * read.strides()[d];
        std::memcpy(next, &bytes[at * element_bytes], element_bytes);
        next += element_bytes;
      } while (next_index(index, box.shape));
    }
  }

  std::span<std::byte> cast(std::span<const std::byte> values, DType from, DType to) {
    const int64_t from_bytes = itemsize(from);
    const int64_t to_bytes = itemsize(to);
    const int64_t count = std::ssize(values) / from_bytes;
    const std::span<std::byte> result = cast_.first(count * to_bytes);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&result[i * to_bytes],
                  encode_element(to, decode_element(from, &values[i * from_bytes])).data(),
                  to_bytes);
    }
    return result;
  }

  /// A cast promises a NaN for a NaN, but not which one.
  void compare(const Side& side, const std::string& name, Interval band,
               std::span<const std::byte> expected, bool any_nan) {
    const CatalogTensor& tensor = side.catalog.tensors.at(name);
    const int64_t size = itemsize(tensor.dtype);
    for_each_run(
        side, tensor, band, [&](const StoredShard& piece, Interval run, const std::byte* stored) {
          const std::byte* wanted = &expected[(run.begin - band.begin) * size];
          if (std::memcmp(stored, wanted, run.size() * size) == 0) return;
          for (int64_t i = run.begin; i < run.end; ++i, stored += size, wanted += size) {
            if (std::memcmp(stored, wanted, size) == 0 ||
                (any_nan && is_nan(tensor.dtype, stored) && is_nan(tensor.dtype, wanted))) {
              continue;
            }
            fail<Difference>("{}: element {} of tensor {} differs",
                             quote(side.catalog.path_of(piece).native()),
                             to_string(unravel(i, tensor.shape)), quote(name));
          }
        });
  }

  const Side& source_;
  const Side& output_;
  ByteBuffer original_;
  ByteBuffer cast_;
  ByteBuffer stored_;
  ByteBuffer strided_;
  ByteBuffer window_;
  std::optional<ScalarCodec> codec_;
};

/// Row-major numbers of a tensor's elements.
struct Stretch {
  const std::string* name;
  Interval numbers;
};

std::optional<std::string> compare_tensors(const Catalog& source, const Catalog& output,
                                           const std::vector<Stretch>& stretches, WorkBudget budget,
                                           const ProgressFn& progress) {
  // Sized for the list of runs, which can be longer than the elements themselves.
  int64_t band_size = budget.slab_bytes / static_cast<int64_t>(sizeof(Interval));
  if (source.is_remote() || output.is_remote()) {
    budget = budget.for_network();
    band_size = budget.slab_bytes / static_cast<int64_t>(sizeof(float));
  }
  std::vector<const std::string*> names;
  std::vector<int64_t> bands;
  int64_t total_bytes = 0;
  for (const auto& [name, numbers] : stretches) {
    names.push_back(name);
    bands.push_back(ceil_div(numbers.size(), band_size));
    total_bytes += numbers.size() * itemsize(source.tensors.at(*name).dtype);
  }
  source.locate(names, progress);
  output.locate(names, progress);
  const Side source_side(source);
  const Side output_side(output);
  std::vector<BandChecker> checkers(budget.threads, BandChecker(source_side, output_side));
  try {
    run_slabs(bands, {budget.threads, total_bytes, progress},
              [&](int64_t worker, size_t tensor, int64_t index) {
                const auto& [name, numbers] = stretches[tensor];
                const int64_t first = numbers.begin + index * band_size;
                const Interval band{first, std::min(first + band_size, numbers.end)};
                checkers[worker].check(*name, band);
                return band.size() * itemsize(source.tensors.at(*name).dtype);
              });
  } catch (const Difference& difference) {
    return difference.what();
  }
  return std::nullopt;
}

bool has_replicas(const CatalogTensor& tensor) {
  int64_t unseen = product(tensor.shape);
  return std::ranges::any_of(tensor.pieces, [&](const StoredShard& piece) {
    return (unseen -= product(plan::local_shape(*piece.region))) < 0;
  });
}

void compare_replicas(const Catalog& catalog, const std::vector<Stretch>& stretches,
                      WorkBudget budget, const ProgressFn& progress) {
  if (stretches.empty()) return;
  if (const auto difference = compare_tensors(catalog, catalog, stretches, budget, progress)) {
    fail("{} from its replica in another shard; take all the shards from one save", *difference);
  }
}

/// Each process's share of every tensor.
Stretch share_of(const std::string& name, const CatalogTensor& tensor, Share share) {
  return {&name, chunk(product(tensor.shape), share.size, share.rank)};
}

}  // namespace

std::optional<std::string> find_difference(const Catalog& source, const Catalog& output,
                                           WorkBudget budget, const ProgressFn& progress,
                                           Share share) {
  if (output.tensors.size() != source.tensors.size()) {
    return fmt::format("it has {} tensors, not {}", output.tensors.size(), source.tensors.size());
  }
  std::vector<Stretch> stretches;
  for (const auto& [name, from] : source.tensors) {
    const auto to = output.tensors.find(name);
    if (to == output.tensors.end() || to->second.shape != from.shape ||
        (to->second.dtype != from.dtype &&
         !(is_floating(from.dtype) && is_floating(to->second.dtype)))) {
      return fmt::format("it lacks tensor {} of shape {}", quote(name), to_string(from.shape));
    }
    stretches.push_back(share_of(name, from, share));
  }
  return compare_tensors(source, output, stretches, budget, progress);
}

void check_replicas(const Catalog& catalog, WorkBudget budget, const ProgressFn& progress,
                    Share share) {
  std::vector<Stretch> stretches;
  for (const auto& [name, tensor] : catalog.tensors) {
    if (has_replicas(tensor)) stretches.push_back(share_of(name, tensor, share));
  }
  compare_replicas(catalog, stretches, budget, progress);
}

void check_replicas(const Catalog& catalog, const Catalog& wanted, WorkBudget budget,
                    const ProgressFn& progress) {
  if (catalog.is_one_run) return;
  std::vector<Stretch> stretches;
  for (const auto& [name, tensor] : wanted.tensors) {
    if (!has_replicas(catalog.tensors.at(name))) continue;
    const plan::Region all = plan::to_region(Box::whole(tensor.shape));
    for (const StoredShard& piece : tensor.pieces) {
      if (product(plan::local_shape(*piece.region)) == 0) continue;
      const Layout view = local_view(Layout::contiguous(tensor.shape), all, bounds(*piece.region));
      stretches.push_back({&name, {view.offset(), view.max_offset() + 1}});
    }
  }
  compare_replicas(catalog, stretches, budget, progress);
}

}  // namespace restride::checkpoint
