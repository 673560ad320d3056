#include "../fuzz/header_fuzzer.h"
#include "checkpoint/folder/model_folder.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/mapping/target.h"
#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/verify.h"
#include "restride/checkpoint/reshard.h"
#include "support.h"

namespace restride::test {
namespace {

namespace fs = std::filesystem;

TEST(HeaderParser, SurvivesMutations) {
  const std::vector<std::string> tokens = {"0",
                                           "-1",
                                           "1e3",
                                           "4611686018427387904",
                                           "18446744073709551615",
                                           "99999999999999999999",
                                           "null",
                                           "[]",
                                           "{}",
                                           "[",
                                           "\"",
                                           "\\\"",
                                           ",",
                                           "\\u0000",
                                           "\\u001b",
                                           "\xff",
                                           "\n",
                                           "0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,"};
  Random random(5);
  int accepted = 0;
  for (const Path& seed : list_folder(FUZZ_SEEDS)) {
    const std::string original = read_json_text(seed);
    ASSERT_TRUE(fuzz_header(original, kFuzzDataBytes)) << seed;
    for (int i = 0; i < 10'000; ++i) {
      std::string text = original;
      for (int64_t edits = random.between(1, 2); edits > 0; --edits) {
        size_t at = random.between(0, std::ssize(text) - 1);
        if (random.one_in(2)) at = std::min(text.find_first_of("01234", at), text.size() - 1);
        text.replace(at, random.between(0, 1),
                     random.one_in(3) ? std::to_string(random.between(0, 9)) : random.pick(tokens));
      }
      accepted += fuzz_header(text, kFuzzDataBytes) ? 1 : 0;
    }
  }
  EXPECT_GT(accepted, 300) << "the mutations must reach beyond the JSON syntax";
}

TEST(TpSplit, QueriesStayWithTheirKeyValueHeads) {
  const TpSplit queries{.segments = {{.heads = 6, .groups = 2}}};
  const TpSplit keys{.segments = {{.heads = 2, .replicate = true}}};
  const std::vector<Interval> expected = {{0, 1}, {1, 2}, {2, 3}, {3, 5}, {5, 6}};
  for (int64_t rank = 0; rank < 5; ++rank) {
    EXPECT_EQ(queries.indices(5, rank), IndexSet(expected[rank]));
    EXPECT_EQ(keys.indices(5, rank), IndexSet(rank < 3 ? Interval{0, 1} : Interval{1, 2}));
  }
}

class Checkpoints : public testing::Test {
 protected:
  Checkpoints() {
    Header header;
    std::string data;
    for (const auto& [name, shape] : std::map<std::string, Dims>{{"rows", {720, 301}},
                                                                 {"columns", {3, 144'000}},
                                                                 {"cube", {5, 48, 7}},
                                                                 {"scalar", {}},
                                                                 {"void", {0, 4}}}) {
      header.tensors.push_back({name, DType::kFloat32, shape, std::ssize(data)});
      for (int64_t i = 0; i < product(shape); ++i) {
        const auto value = static_cast<float>(data.size());
        data.append(reinterpret_cast<const char*>(&value), sizeof(value));
      }
    }
    folder_.write("src/model.safetensors", encode_header(header, "") + data);
    const std::string fused =
        R"("segments": [{"heads": 8, "groups": 2}, {"heads": 2, "replicate": true}, {"heads": 2, "replicate": true}])";
    folder_.write("rules.json", R"([{"match": "rows", "dim": 0, )" + fused +
                                    R"(}, {"match": "c*", "dim": 1, )" + fused + "}]");
  }

  Path convert(const Path& source, const std::string& to, ReshardOptions options = {}) {
    options.to = to;
    options.rules = folder_ / "rules.json";
    options.max_memory_bytes = kMiB;
    options.verify = true;
    const Path output = folder_ / std::to_string(outputs_++);
    reshard(source, output, options);
    return output;
  }

  std::string verdict(const Path& output) const {
    return find_difference(open_weights(source_).catalog, open_weights(output).catalog,
                           WorkBudget::within(kMiB), {})
        .value_or("the same");
  }

  TempFolder folder_;
  Path source_ = folder_ / "src";
  int outputs_ = 0;
};

TEST_F(Checkpoints, AnyLayoutConvertsToAnyOther) {
  const std::vector<std::string> layouts = {"full", "tp=2", "tp=5", "fsdp=3", "fsdp=4,tp=3"};
  for (const std::string& first : layouts) {
    const Path middle = convert(source_, first);
    for (const std::string& second : layouts) {
      EXPECT_EQ(verdict(convert(middle, second)), "the same") << first << " to " << second;
    }
  }
}

TEST_F(Checkpoints, EditedWeightsAreQuantizedAndDequantizedAsTheScalarCodeDoes) {
  // One width for the row kernels, and one for the formulas. Both end in short blocks.
  folder_.write("rules.json", R"([{"transpose": "rows"},
                                  {"pad": "rows", "dim": 1, "multiple": 32},
                                  {"rename": "rows", "to": "layers.0.a.weight"},
                                  {"trim": "columns", "dim": 1, "size": 1001},
                                  {"rename": "columns", "to": "layers.0.b.weight"}])");
  const Path codes = convert(source_, "fsdp=3", {.quantize = "fp8"});
  EXPECT_EQ(Checkpoint(codes).shape("layers.0.a.weight_scale_inv"), (Dims{3, 6}));
  folder_.write("rules.json", R"([{"transpose": "layers.0.a.weight"}])");
  const Checkpoint values(convert(codes, "fsdp=2", {.dtype = DType::kBFloat16}));
  EXPECT_EQ(values.shape("layers.0.a.weight"), (Dims{736, 301}));
  EXPECT_EQ(values.dtype("layers.0.b.weight"), DType::kBFloat16);
}

TEST(Boxes, ARangeOfNumbersIsAFewBoxes) {
  const std::vector<Box> expected = {{{0, 1}, {1, 2}}, {{1, 0}, {1, 3}}, {{2, 0}, {1, 2}}};
  EXPECT_EQ(boxes_of({3, 3}, {1, 8}), expected);
  EXPECT_EQ(boxes_of({4, 5, 6}, {0, 120}), std::vector{Box::whole({4, 5, 6})});
}

TEST(Boxes, RangesMustRiseWithinTheTensor) {
  const auto region = [](std::vector<std::pair<int64_t, int64_t>> columns) {
    return to_string(
        region_of({2, 8}, {.sizes = {2, 4}, .ranges = {{{0, 2}}, std::move(columns)}}));
  };
  EXPECT_EQ(region({{0, 2}, {4, 6}}), "[0:2, 0:2 4:6]");
  EXPECT_TRUE(contains(message_of([&] { region({{4, 6}, {0, 2}}); }), "0:2 of dimension 1"));
  EXPECT_TRUE(contains(message_of([&] { region({{5, 9}}); }), "5:9 of dimension 1"));
  EXPECT_TRUE(contains(message_of([&] { region({{0, 3}}); }), "in place of (2, 3)"));
}

/// Counts the reads of the local files under "counted://".
class CountingStore : public Store {
 public:
  std::vector<FolderEntry> list(const Path& folder) override {
    std::vector<FolderEntry> entries;
    if (!is_folder(local(folder))) return entries;
    for (const Path& own : list_folder(local(folder)))
      entries.push_back({own.filename(), is_folder(own)});
    return entries;
  }
  std::unique_ptr<StoredFile> open(const Path& file) override {
    return std::make_unique<CountedFile>(open_file(local(file)), *this);
  }

  std::atomic<int64_t> reads = 0;
  std::atomic<int64_t> bytes = 0;
  bool is_remote = false;

 private:
  struct CountedFile : StoredFile {
    CountedFile(std::unique_ptr<StoredFile> opened, CountingStore& of)
        : file(std::move(opened)), store(of) {}

    int64_t size() const override { return file->size(); }
    std::string version() const override { return file->version(); }
    bool is_remote() const override { return store.is_remote; }
    void read(int64_t offset, std::span<std::byte> out) const override {
      ++store.reads;
      store.bytes += std::ssize(out);
      file->read(offset, out);
    }

    std::unique_ptr<StoredFile> file;
    CountingStore& store;
  };

  static Path local(const Path& url) { return url.native().substr(std::ssize("counted://") - 1); }
};

TEST_F(Checkpoints, GapsAreReadOnlyWhereThatIsCheaperThanAnotherCall) {
  const auto store = std::make_shared<CountingStore>();
  register_store("counted", store);
  const auto cost_of = [&](const std::string& name, const std::vector<Slice>& slices) {
    const Checkpoint checkpoint("counted://" + source_.native());
    store->reads = store->bytes = 0;
    const Tensor read = checkpoint.read(name, slices);
    const Tensor whole = Checkpoint(source_).read(name);
    EXPECT_EQ(*static_cast<float*>(read.select(0, 1).data_ptr()),
              *static_cast<float*>(whole.select(0, 1).select(0, slices[1].start).data_ptr()));
    return std::pair<int64_t, int64_t>(store->reads, store->bytes);
  };
  EXPECT_EQ(cost_of("columns", {{0, 3}, {1000, 1100}}), std::pair(int64_t{3}, int64_t{1200}));
  EXPECT_EQ(cost_of("rows", {{0, 10}, {1, 101}}),
            std::pair(int64_t{1}, int64_t{4} * (9 * 301 + 100)));
  store->is_remote = true;
  EXPECT_EQ(cost_of("columns", {{0, 3}, {1000, 1100}}).first, 1);
}

/// "*.matrix" files: a 3 x 4 matrix of floats, in columns.
class MatrixFormat : public checkpoint::Format {
 public:
  std::string name() const override { return "matrix"; }
  std::vector<WeightSet> find(const std::shared_ptr<Folder>& /*folder*/,
                              const std::optional<std::string>& named) const override {
    if (!named || !named->ends_with(".matrix")) return {};
    const auto read = [file = *named](CatalogBuilder& catalog) {
      catalog.add({"m", DType::kFloat32, {3, 4}, {{3, 4}}, file, Location{0, 48, Dims{1, 3}}});
      return CatalogInfo{"columns"};
    };
    return {{{*named}, read}};
  }
};

TEST_F(Checkpoints, AFormatPlugsIn) {
  register_format(std::make_shared<MatrixFormat>());
  const std::vector<float> stored = {0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11};
  folder_.write("own/a.matrix", std::string(reinterpret_cast<const char*>(stored.data()), 48));
  const Path output = convert(folder_ / "own/a.matrix", "fsdp=2");
  const Tensor read = Checkpoint(output).read("m");
  for (int i = 0; i < 12; ++i)
    EXPECT_EQ(static_cast<float*>(read.data_ptr())[i], static_cast<float>(i));
  EXPECT_EQ(diff(folder_ / "own/a.matrix", output).tensors.at(0).count, 0);
  folder_.write("own/short.matrix", "12345");
  EXPECT_TRUE(contains(message_of<ValueError>([&] { inspect(folder_ / "own/short.matrix"); }),
                       "is truncated"));
}

TEST_F(Checkpoints, VerifyFindsOneWrongBitInAnyShard) {
  const Path output = convert(source_, "fsdp=2,tp=3");
  const Catalog catalog = open_weights(output).catalog;
  Random random(6);
  for (const auto& [name, tensor] : catalog.tensors) {
    for (const StoredShard& piece : tensor.pieces) {
      const int64_t size = 4 * product(local_shape(*piece.region));
      if (size == 0) continue;
      const File file(catalog.files[piece.file].path, File::Mode::kUpdate);
      const int64_t at =
          piece.offset_bytes + random.pick<int64_t>({0, size - 1, random.between(0, size - 1)});
      const std::string original = file.read_text(at, 1);
      file.write(at, std::string(1, static_cast<char>(original[0] ^ 1)));
      const std::string message = verdict(output);
      EXPECT_TRUE(contains(message, "of tensor '" + name + "' differs"));
      EXPECT_TRUE(contains(message, file.path().filename()));
      file.write(at, original);
    }
  }
}

TEST_F(Checkpoints, ALargeFullCheckpointGetsAnIndex) {
  const Path output = convert(source_, "full", {.max_file_bytes = 1'000'000});
  EXPECT_TRUE(fs::exists(output / "model-00002-of-00002.safetensors"));
  EXPECT_EQ(read_json_file(output / "model.safetensors.index.json")["weight_map"]["columns"],
            "model-00001-of-00002.safetensors");
  EXPECT_EQ(verdict(output), "the same");
}

TEST_F(Checkpoints, CancellingAtAnyStageLeavesTheEarlierOutput) {
  folder_.write("outputs/model/model.safetensors", "earlier");
  for (const std::string stage : {"write", "verify"}) {
    ReshardOptions options{.to = "fsdp=2", .verify = true, .force = true};
    options.progress = [&](std::string_view now, int64_t done, int64_t) {
      if (now == stage && done > 0) throw Error("cancelled");
    };
    EXPECT_EQ(message_of<Error>([&] { reshard(source_, folder_ / "outputs/model", options); }),
              "cancelled");
    EXPECT_EQ(list_folder(folder_ / "outputs").size(), 1);
    EXPECT_EQ(list_folder(folder_ / "outputs/model"),
              std::vector{folder_ / "outputs/model/model.safetensors"});
  }
}

}  // namespace
}  // namespace restride::test
