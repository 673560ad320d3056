#pragma once

// Embedding tables that are spread over the devices of one process, for inference.

#include <memory>
#include <string>
#include <variant>

#include "restride/distributed/mesh.h"
#include "restride/sparse/ops.h"

namespace restride::sparse {

/// A tensor of a safetensors file, or of anything else that `restride reshard` reads.
struct StoredTensor {
  std::string path;
  std::string name;
};

enum class TableSharding : uint8_t { kAuto, kTableWise, kRowWise, kColumnWise };

struct Table {
  std::string name;
  /// [rows, dim] floats, which are copied. Or uint8 rows that have `dtype` already, as the lookup
  /// reads them: quantized ones with their scale and bias first.
  std::variant<Tensor, StoredTensor> weights;
  /// How it is stored; by default as it is given. kFp8 has 4 exponent bits and a bias of 7.
  std::optional<SparseType> dtype{};
  /// Those that look it up. By default one, with the table's name.
  std::vector<std::string> features{};
  PoolingMode pooling = PoolingMode::kSum;
  TableSharding sharding = TableSharding::kAuto;
  /// The rank of a table-wise table, or those of a column-wise one. By default restride chooses.
  std::vector<int64_t> ranks{};
  /// The ids that a sample has in each of its features, on average. It only guides the placement.
  double load = 1;
};

/// A box of a table, and the rank of the mesh that holds it.
struct TableShard {
  std::string table;
  int64_t rank = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
};

struct ShardedTables;

/// What both collections have. They are immutable, and copies share their tables.
///
/// A batch is `ids` and `lengths` on any one device: for each feature in order, each sample's bag.
/// A call waits for them, enqueues its work on the devices' current streams, and gives a result
/// that is ready in its turn on the output device's. That is `device`, or else the batch's. The id
/// -1 stands for a row of zeros; another bad id is an error, as in the ops.
class RESTRIDE_API TableCollection {
 public:
  const std::vector<std::string>& features() const;
  /// Of each feature.
  const std::vector<int64_t>& dims() const;
  const std::vector<TableShard>& shards() const;

 protected:
  explicit TableCollection(std::shared_ptr<const ShardedTables> tables)
      : tables_(std::move(tables)) {}
  const ShardedTables& tables() const { return *tables_; }

 private:
  std::shared_ptr<const ShardedTables> tables_;
};

/// Gives each id's row: [ids, dim]. All tables have one dim.
class RESTRIDE_API EmbeddingCollection : public TableCollection {
 public:
  EmbeddingCollection(const std::vector<Table>& tables, const Mesh& mesh,
                      DType output_dtype = DType::kFloat32, Where where = Where::current());

  Tensor operator()(const Tensor& ids, const Tensor& lengths,
                    std::optional<Device> device = std::nullopt,
                    Where where = Where::current()) const;
};

/// Pools each bag: [samples, the features' dims side by side]. A row-wise table's shards are summed
/// apart, in float32, so its last bits may differ from the unsharded ones.
class RESTRIDE_API EmbeddingBagCollection : public TableCollection {
 public:
  EmbeddingBagCollection(const std::vector<Table>& tables, const Mesh& mesh,
                         DType output_dtype = DType::kFloat32, Where where = Where::current());

  /// `weights` are float32, one for each id.
  Tensor operator()(const Tensor& ids, const Tensor& lengths,
                    const std::optional<Tensor>& weights = std::nullopt,
                    std::optional<Device> device = std::nullopt,
                    Where where = Where::current()) const;
};

}  // namespace restride::sparse
