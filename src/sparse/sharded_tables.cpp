#include "sparse/sharded_tables.h"

#include <cmath>
#include <map>
#include <set>

#include "core/numbers/dtype_traits.h"
#include "core/text.h"
#include "restride/checkpoint/checkpoint.h"
#include "restride/ops/ops.h"
#include "sparse/lookup.h"
#include "sparse/placement.h"
#include "sparse/quantize.h"

namespace restride::sparse {
namespace {

using tasks::RowType;

/// A table is encoded this much at a time, so that it never exists whole in its original dtype.
constexpr int64_t kSlabBytes = 16 * kMiB;
constexpr int64_t kTableAlignment = 128;

/// Where a table's weights come from.
class Source {
 public:
  Source(const std::string& subject, const Table& table,
         std::map<std::string, Checkpoint>& checkpoints)
      : tensor_(std::get_if<Tensor>(&table.weights)) {
    if (tensor_ != nullptr) return;
    const auto& [path, name] = std::get<StoredTensor>(table.weights);
    checkpoint_ = &checkpoints.try_emplace(path, path).first->second;
    RESTRIDE_CHECK(checkpoint_->contains(name), "{} is {} of {}, which has no such tensor", subject,
                   quote(name), quote(path));
    name_ = name;
  }

  Dims shape() const { return tensor_ != nullptr ? tensor_->shape() : checkpoint_->shape(name_); }
  DType dtype() const { return tensor_ != nullptr ? tensor_->dtype() : checkpoint_->dtype(name_); }

  void for_each_slab(FunctionRef<void(int64_t first_row, const Tensor& rows)> visit) const {
    const int64_t rows = shape()[0];
    const int64_t step = std::max<int64_t>(kSlabBytes / (shape()[1] * itemsize(dtype())), 1);
    for (int64_t row = 0; row < rows; row += step) {
      const int64_t end = std::min(row + step, rows);
      visit(row, tensor_ != nullptr ? tensor_->slice(0, row, end)
                                    : checkpoint_->read(name_, {{row, end}}));
    }
  }

 private:
  const Tensor* tensor_;
  const Checkpoint* checkpoint_ = nullptr;
  std::string name_;
};

void check_options(const std::string& subject, const Table& table, int64_t ranks) {
  RESTRIDE_CHECK(table.pooling == PoolingMode::kSum || table.pooling == PoolingMode::kMean,
                 "{} must pool by sum or by mean", subject);
  RESTRIDE_CHECK(std::isfinite(table.load) && table.load >= 0,
                 "{} has the load {}; it must be finite and not negative", subject, table.load);
  RESTRIDE_CHECK(!table.dtype || *table.dtype <= SparseType::kFp8,
                 "{} has a dtype that does not exist", subject);
  RESTRIDE_CHECK(table.sharding != TableSharding::kRowWise || table.ranks.empty(),
                 "{} has ranks; a row-wise table is on all of them", subject);
  RESTRIDE_CHECK(table.sharding == TableSharding::kColumnWise || table.ranks.size() <= 1,
                 "{} has {} ranks; only a column-wise table can have several", subject,
                 table.ranks.size());
  std::set<int64_t> seen;
  for (const int64_t rank : table.ranks) {
    RESTRIDE_CHECK(0 <= rank && rank < ranks && seen.insert(rank).second,
                   "{} has the rank {}; they must be distinct, and in [0, {})", subject, rank,
                   ranks);
  }
}

TableSpec spec_of(const std::string& subject, const Table& table, const Source& source) {
  const Dims& shape = source.shape();
  const DType dtype = source.dtype();
  RESTRIDE_CHECK(shape.size() == 2, "{} has shape {}; it must have 2 dimensions", subject,
                 to_string(shape));
  RESTRIDE_CHECK(is_floating(dtype) || (dtype == DType::kUInt8 && table.dtype),
                 "{} is {}; it must be floats, or uint8 rows with the dtype that they hold",
                 subject, to_string(dtype));
  const bool is_half = dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  const RowType type = table.dtype ? static_cast<RowType>(*table.dtype)
                                   : (is_half ? float_type("", "", dtype) : RowType::kFloat32);
  const int bits = tasks::bits_of(type);
  const int64_t width =
      dtype == DType::kUInt8 ? (shape[1] - tasks::header_bytes(type)) * 8 / bits : shape[1];
  RESTRIDE_CHECK(0 < width && width <= kMostColumns, "{} has {} columns; it must have 1 to {}",
                 subject, width, kMostColumns);
  RESTRIDE_CHECK(
      dtype == DType::kUInt8 ? tasks::row_bytes(type, width) == shape[1] : width * bits % 8 == 0,
      "{} has shape {}; its rows must be whole values of {} bits in whole bytes", subject,
      to_string(shape), bits);
  const auto features = static_cast<double>(std::max<size_t>(table.features.size(), 1));
  return {shape[0], width, type, table.load * features, table.sharding, table.ranks};
}

/// [rows, bytes], as the lookup reads them.
Tensor encode(const char* op, const Tensor& rows, RowType type, Where where) {
  if (rows.dtype() == DType::kUInt8) return rows;
  if (tasks::is_quantized(type)) {
    const Tensor floats = itemsize(rows.dtype()) == 2 ? rows : rows.to(DType::kFloat32);
    TaskCall call(op, where, {{"weights", floats}});
    return quantize_rows(
        call, floats, {tasks::bits_of(type), /*has_wide_header=*/false, /*has_header_first=*/true});
  }
  const DType dtype = type == RowType::kFloat8
                          ? DType::kFloat8E4M3FN
                          : float_dtype(op, "dtype", static_cast<SparseType>(type));
  const Tensor cast = contiguous(rows, {dtype});
  return {cast.storage(), Layout::contiguous({cast.shape()[0], cast.shape()[1] * itemsize(dtype)}),
          DType::kUInt8};
}

/// A piece's rows in its rank's memory.
struct Slot {
  TablePiece piece;
  int64_t offset_bytes;
  int64_t pitch;
};

/// Every piece has the scale and the bias of the whole row, so that it gives the same values.
void store(const Tensor& memory, const Slot& slot, RowType type, int64_t first_row,
           const Tensor& encoded) {
  const Interval rows = intersect(slot.piece.rows, {first_row, first_row + encoded.shape()[0]});
  if (rows.empty()) return;
  const Tensor from = encoded.slice(0, rows.begin - first_row, rows.end - first_row);
  const auto move = [&](int64_t to, int64_t begin, int64_t end) {
    copy(memory.as_strided(
             {rows.size(), end - begin}, {slot.pitch, 1},
             slot.offset_bytes + (rows.begin - slot.piece.rows.begin) * slot.pitch + to),
         from.slice(1, begin, end));
  };
  const int64_t header = tasks::header_bytes(type);
  const Interval columns = slot.piece.columns;
  if (columns.begin == 0) return move(0, 0, tasks::row_bytes(type, columns.end));
  move(0, 0, header);
  move(header, tasks::row_bytes(type, columns.begin), tasks::row_bytes(type, columns.end));
}

Tensor held_by_executor(const Tensor& memory) {
  runtime::Storage storage = *memory.storage();
  storage.kind = runtime::Storage::Kind::kWrapped;
  storage.owner = memory.storage();
  return {std::make_shared<runtime::Storage>(std::move(storage)), memory.layout(), memory.dtype()};
}

class Loader {
 public:
  Loader(ShardedTables& result, std::span<const Table> tables, const Mesh& mesh)
      : result_(result), tables_(tables), devices_(mesh.devices()) {
    const char* const op = result.op;
    RESTRIDE_CHECK(!tables.empty(), "{}: the list of tables is empty; give at least one", op);
    RESTRIDE_CHECK(!devices_.empty(),
                   "{}: the mesh is over a group; it must be over this process's devices", op);
    for (Device& device : devices_) {
      RESTRIDE_CHECK(device.type == devices_.front().type,
                     "{}: the mesh has {} and {}; it needs one device type", op,
                     to_string(devices_.front()), to_string(device));
      is_gpu_ = runtime::Runtime::of(device)->backend().is_discrete();
    }
    for (const Table& table : tables) add_table(table);
  }

  void load(Where where) {
    const std::vector<PlacedTable> placed = place_tables(specs_, std::ssize(devices_));
    const std::vector<std::vector<Slot>> slots = allocate(placed);
    size_t feature = 0;
    for (size_t t = 0; t < tables_.size(); ++t) {
      sources_[t].for_each_slab([&](int64_t first_row, const Tensor& rows) {
        const Tensor encoded = encode(result_.op, rows, specs_[t].type, where);
        for (const Slot& slot : slots[t])
          store(result_.ranks[slot.piece.rank].memory, slot, specs_[t].type, first_row, encoded);
      });
      for (size_t i = 0; i < std::max<size_t>(tables_[t].features.size(), 1); ++i, ++feature) {
        for (const Slot& slot : slots[t])
          add_member(feature, specs_[t], placed[t].is_row_wise, slot);
      }
    }
    for (RankTables& rank : result_.ranks) {
      current_stream(rank.device).synchronize();
      rank.memory = held_by_executor(rank.memory);
    }
  }

 private:
  void add_table(const Table& table) {
    const std::string subject = fmt::format("{}: table {}", result_.op, quote(table.name));
    RESTRIDE_CHECK(table_names_.insert(table.name).second,
                   "{} is there twice; names must be distinct", subject);
    check_options(subject, table, std::ssize(devices_));
    const TableSpec& spec = specs_.emplace_back(
        spec_of(subject, table, sources_.emplace_back(subject, table, checkpoints_)));
    RESTRIDE_CHECK(result_.pools || spec.width == specs_.front().width,
                   "{} has {} columns and the first one {}; without pooling all need as many",
                   subject, spec.width, specs_.front().width);
    for (const std::string& name :
         table.features.empty() ? std::vector{table.name} : table.features) {
      RESTRIDE_CHECK(feature_names_.insert(name).second,
                     "{} has the feature {}, which is there already; names must be distinct",
                     subject, quote(name));
      result_.features.push_back(name);
      result_.dims.push_back(spec.width);
      result_.columns.push_back(result_.columns.back() + spec.width);
      result_.are_means.push_back(result_.pools && table.pooling == PoolingMode::kMean);
    }
  }

  std::vector<std::vector<Slot>> allocate(std::span<const PlacedTable> placed) {
    std::vector<int64_t> sizes(devices_.size());
    std::vector<std::vector<Slot>> slots(tables_.size());
    for (size_t t = 0; t < tables_.size(); ++t) {
      for (const TablePiece& piece : placed[t].pieces) {
        const int64_t pitch =
            round_up(tasks::row_bytes(specs_[t].type, piece.columns.size()), is_gpu_ ? 16 : 4);
        int64_t& size = sizes[piece.rank];
        RESTRIDE_CHECK(piece.rows.size() <= (kMaxElements - size) / pitch,
                       "{}: table {} has {} rows; a rank's bytes must stay below 2^58", result_.op,
                       quote(tables_[t].name), specs_[t].rows);
        slots[t].push_back({piece, size, pitch});
        size = round_up(size + piece.rows.size() * pitch, kTableAlignment);
        if (piece.rows.empty()) continue;
        result_.shards.push_back({tables_[t].name, piece.rank, piece.rows.begin, piece.rows.size(),
                                  piece.columns.begin, piece.columns.size()});
      }
    }
    for (size_t rank = 0; rank < devices_.size(); ++rank) {
      result_.ranks.push_back(
          {devices_[rank], empty({sizes[rank]}, DType::kUInt8, devices_[rank])});
    }
    return slots;
  }

  void add_member(size_t feature, const TableSpec& spec, bool is_row_wise, const Slot& slot) {
    RankTables& rank = result_.ranks[slot.piece.rank];
    (is_row_wise ? rank.by_rows : rank.whole)
        .push_back(
            {feature,
             slot.piece.columns.begin,
             {.rows = static_cast<const uint8_t*>(rank.memory.data_ptr()) + slot.offset_bytes,
              .pitch = slot.pitch,
              .first_id = slot.piece.rows.begin,
              .num_rows = slot.piece.rows.size(),
              .readable_bytes = rank.memory.numel() - slot.offset_bytes,
              .width = static_cast<int32_t>(slot.piece.columns.size()),
              .type = spec.type,
              .is_mean = !is_row_wise && result_.are_means[feature],
              .number = static_cast<int64_t>(feature),
              .table_rows = spec.rows}});
  }

  ShardedTables& result_;
  std::span<const Table> tables_;
  std::vector<Device> devices_;
  bool is_gpu_ = false;
  std::set<std::string> table_names_;
  std::set<std::string> feature_names_;
  std::map<std::string, Checkpoint> checkpoints_;
  std::vector<Source> sources_;
  std::vector<TableSpec> specs_;
};

}  // namespace

std::shared_ptr<const ShardedTables> load_tables(const char* op, bool pools,
                                                 std::span<const Table> tables, const Mesh& mesh,
                                                 DType output_dtype, Where where) {
  const runtime::CallScope scope(where);
  float_type(op, "output_dtype", output_dtype);
  auto result = std::make_shared<ShardedTables>(ShardedTables{op, pools, output_dtype});
  Loader(*result, tables, mesh).load(where);
  return result;
}

}  // namespace restride::sparse
