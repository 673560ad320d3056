#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "binding/sparse/sparse_arguments.h"
#include "core/text.h"
#include "restride/sparse/collections.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;
using sparse::Table;
using sparse::TableShard;

std::string to_text(std::string_view what, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) wrong_type("Table", what, value, "a string");
  return nb::cast<std::string>(value);
}

std::variant<Tensor, sparse::StoredTensor> to_weights(const std::string& name, nb::handle weights) {
  if (is_tensor(weights)) return to_tensor("Table", weights, Use::kKeep);
  const bool is_pair = nb::isinstance<nb::tuple>(weights) && nb::len(weights) == 2;
  std::filesystem::path path;
  if (!nb::try_cast(is_pair ? nb::object(weights[0]) : nb::borrow(weights), path)) {
    wrong_type("Table", "weights", weights, "a tensor, a path, or a pair of a path and a name");
  }
  return sparse::StoredTensor{path, is_pair ? to_text("the stored name", weights[1]) : name};
}

void make_table(Table* self, nb::handle name, nb::handle weights, nb::handle dtype,
                nb::handle features, nb::handle pooling, nb::handle sharding, nb::handle ranks,
                double load) {
  constexpr std::array<std::string_view, 4> kShardings = {"auto", "table_wise", "row_wise",
                                                          "column_wise"};
  const SparseCall call("Table");
  const std::string text = to_text("name", name);
  Table table{.name = text,
              .weights = to_weights(text, weights),
              .pooling = call.pooling("pooling", pooling),
              .sharding = static_cast<sparse::TableSharding>(
                  to_choice("Table", "sharding", sharding, kShardings)),
              .load = load};
  if (!dtype.is_none()) table.dtype = call.type("dtype", dtype);
  if (!ranks.is_none()) table.ranks = to_ints("Table", "ranks", ranks);
  if (!features.is_none()) {
    for (const nb::handle feature : to_items("Table", "features", features))
      table.features.push_back(to_text("a feature", feature));
  }
  new (self) Table(std::move(table));
}

template <class Collection>
nb::class_<Collection> bind_collection(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<Collection>(module, name, doc)
      .def(
          "__init__",
          [name](Collection* self, nb::handle tables, nb::handle mesh, nb::handle output_dtype) {
            std::vector<Table> own;
            for (const nb::handle table : to_items(name, "tables", tables)) {
              if (!nb::isinstance<Table>(table))
                wrong_type(name, "a table", table, "an rs.sparse.Table");
              own.push_back(nb::cast<const Table&>(table));
            }
            if (!nb::isinstance<Mesh>(mesh)) wrong_type(name, "mesh", mesh, "an rs.Mesh");
            const Mesh& devices = nb::cast<const Mesh&>(mesh);
            const DType dtype = to_dtype(output_dtype);
            without_gil([&] { new (self) Collection(own, devices, dtype); });
          },
          "tables"_a, "mesh"_a, "output_dtype"_a = "float32")
      .def_prop_ro(
          "features", [](const Collection& self) { return self.features(); },
          "The features' names, in the order of the lengths and the output.")
      .def_prop_ro(
          "dims", [](const Collection& self) { return self.dims(); },
          "Each feature's number of columns.")
      .def_prop_ro(
          "shards", [](const Collection& self) { return self.shards(); },
          "Where each piece of each table has been put.");
}

}  // namespace

void bind_sparse_collections(nb::module_& module) {
  nb::class_<Table>(module, "Table", "An embedding table, and how to store and spread it.")
      .def("__init__", make_table, "name"_a, "weights"_a, nb::kw_only(), "dtype"_a = nb::none(),
           "features"_a = nb::none(), "pooling"_a = "sum", "sharding"_a = "auto",
           "ranks"_a = nb::none(), "load"_a = 1.0)
      .def_ro("name", &Table::name, "What the table is called in features, files and errors.");
  nb::class_<TableShard>(module, "TableShard", "A box of a table, and the rank that holds it.")
      .def_ro("table", &TableShard::table, "The table's name.")
      .def_ro("rank", &TableShard::rank, "The rank of the mesh that holds it.")
      .def_ro("first_row", &TableShard::first_row, "Where its rows begin in the table.")
      .def_ro("rows", &TableShard::rows, "How many rows it has.")
      .def_ro("first_column", &TableShard::first_column, "Where its columns begin in the table.")
      .def_ro("columns", &TableShard::columns, "How many columns it has.")
      .def("__repr__", [](const TableShard& self) {
        return fmt::format("{}[{}:{}, {}:{}] on rank {}", quote(self.table), self.first_row,
                           self.first_row + self.rows, self.first_column,
                           self.first_column + self.columns, self.rank);
      });
  bind_collection<sparse::EmbeddingCollection>(module, "EmbeddingCollection",
                                               "Sharded tables that give each id's row.")
      .def(
          "__call__",
          [](const sparse::EmbeddingCollection& self, nb::handle ids, nb::handle lengths,
             nb::handle device) {
            SparseCall call("EmbeddingCollection");
            const std::array in = {call.tensor(ids), call.tensor(lengths)};
            const std::optional<Device> target = to_optional_device(device);
            return call.give(without_gil([&] { return self(in[0], in[1], target); }));
          },
          "ids"_a, "lengths"_a, nb::kw_only(), "device"_a = nb::none());
  bind_collection<sparse::EmbeddingBagCollection>(module, "EmbeddingBagCollection",
                                                  "Sharded tables that pool each bag's rows.")
      .def(
          "__call__",
          [](const sparse::EmbeddingBagCollection& self, nb::handle ids, nb::handle lengths,
             nb::handle weights, nb::handle device) {
            SparseCall call("EmbeddingBagCollection");
            const std::array in = {call.tensor(ids), call.tensor(lengths)};
            const std::optional<Tensor> factors = call.optional(weights);
            const std::optional<Device> target = to_optional_device(device);
            return call.give(without_gil([&] { return self(in[0], in[1], factors, target); }));
          },
          "ids"_a, "lengths"_a, "weights"_a = nb::none(), nb::kw_only(), "device"_a = nb::none());
}

}  // namespace restride::python
