#include <algorithm>
#include <map>

#include "core/box.h"
#include "core/numbers/element.h"
#include "core/system/host.h"
#include "core/system/settings.h"
#include "core/text.h"
#include "support.h"

namespace restride::test {
namespace {

TEST(Chunk, LatePiecesAreShortOrEmpty) {
  const std::vector<Interval> expected = {{0, 2}, {2, 4}, {4, 5}, {5, 5}};
  for (int64_t i = 0; i < 4; ++i) EXPECT_EQ(chunk(5, 4, i), expected[i]);
  EXPECT_EQ(unravel(7, {2, 4}), (Dims{1, 3}));
}

TEST(Layout, RefusesSizesThatWouldOverflow) {
  EXPECT_TRUE(
      contains(message_of([] { Layout::contiguous({1 << 30, 1 << 30, 1 << 30}); }), "too large"));
  EXPECT_TRUE(contains(message_of([] { Layout::contiguous({0, INT64_MAX}); }), "too large"));
  EXPECT_TRUE(
      contains(message_of([] { Layout::contiguous({2, -1}); }), "(2, -1) has a negative size"));
  EXPECT_TRUE(contains(message_of([] { Layout({3}, {INT64_MIN}); }), "beyond 2^58"));
  EXPECT_TRUE(contains(message_of([] { Layout({1 << 20}, {int64_t{1} << 50}); }), "beyond 2^58"));
  EXPECT_TRUE(contains(message_of([] { Dims::filled(17, 1); }), "at most 16"));
}

TEST(Layout, SliceTakesExtremeBounds) {
  const Layout row = Layout::contiguous({5});
  EXPECT_EQ(offsets_of(row.slice(0, INT64_MIN, INT64_MAX, INT64_MAX)), std::vector<int64_t>{0});
  EXPECT_EQ(offsets_of(row.slice(0, INT64_MAX, INT64_MIN, INT64_MIN)), std::vector<int64_t>{4});
  EXPECT_EQ(offsets_of(row.slice(0, -2, std::nullopt, -2)), (std::vector<int64_t>{3, 1}));
}

/// Whether some strides give `offsets` in `shape`. They would have to be these.
bool is_expressible(const std::vector<int64_t>& offsets, const Dims& shape) {
  Dims strides = Layout::contiguous(shape).strides();
  for (int d = 0; d < shape.size(); ++d)
    strides[d] = shape[d] == 1 ? 0 : offsets[strides[d]] - offsets[0];
  return offsets_of(Layout(shape, strides, offsets[0])) == offsets;
}

TEST(Layout, ReshapeIsAViewExactlyWhenStridesCanDoIt) {
  Random random(1);
  int views = 0;
  for (int i = 0; i < 2000; ++i) {
    Layout layout =
        Layout::contiguous({random.between(1, 4), random.between(1, 6), random.between(1, 4)});
    layout = layout.slice(random.between(0, 2), 0, 4, random.between(1, 2));
    if (random.one_in(2)) layout = layout.permute(random.permutation(3));
    if (random.one_in(4)) layout = layout.flip({random.between(0, 2)});
    Dims shape;
    int64_t left = layout.numel();
    for (int d = 0; d < 3; ++d) {
      const int64_t size = random.between(1, 6);
      if (left % size != 0) continue;
      shape.push_back(size);
      left /= size;
    }
    shape.push_back(left);
    const std::optional<Layout> view = layout.reshape(shape);
    ASSERT_EQ(view.has_value(), is_expressible(offsets_of(layout), shape))
        << layout.shape() << layout.strides() << shape;
    if (!view) continue;
    ++views;
    ASSERT_EQ(offsets_of(*view), offsets_of(layout));
  }
  EXPECT_GT(views, 500);
  EXPECT_LT(views, 1900);
}

TEST(FillValue, MustFitTheDType) {
  const auto fits = [](DType dtype, const Scalar& value) {
    return message_of([&] { encode_fill_value("pad", dtype, value); }) == "nothing thrown";
  };
  EXPECT_TRUE(fits(DType::kUInt8, 255) && fits(DType::kInt8, -128) && fits(DType::kInt32, 1.5));
  EXPECT_TRUE(fits(DType::kUInt64, UINT64_MAX) && fits(DType::kInt64, INT64_MIN));
  EXPECT_TRUE(fits(DType::kFloat16, -HUGE_VAL) && fits(DType::kFloat8E4M3FN, std::nan("")));
  EXPECT_FALSE(fits(DType::kUInt8, 256) || fits(DType::kUInt8, -1) ||
               fits(DType::kInt64, UINT64_MAX));
  EXPECT_FALSE(fits(DType::kInt32, std::nan("")) || fits(DType::kInt64, 0x1p63));
  EXPECT_FALSE(fits(DType::kFloat16, 1e9) || fits(DType::kFloat8E4M3FN, 500));
  EXPECT_FALSE(fits(DType::kFloat8E5M2FNUZ, HUGE_VAL) ||
               fits(DType::kFloat32, std::complex<double>(0, 1)));
}

TEST(Text, Sizes) {
  EXPECT_EQ(parse_size("256MiB"), 256 * kMiB);
  EXPECT_EQ(parse_size(" 1.5 GB "), 1'500'000'000);
  EXPECT_EQ(parse_size("64m"), 64 * kMiB);
  EXPECT_EQ(parse_size("12"), 12);
  for (const char* bad : {"", "MiB", "-1", "1X", "1MiBs", "nan", "inf", "1e30", "1,5G"}) {
    EXPECT_EQ(parse_size(bad), std::nullopt) << bad;
  }
}

TEST(Text, QuoteDisarmsControlCharacters) {
  EXPECT_EQ(quote("a\x1b[2J\nb\xc2\x9b é"), "'a\\x1b[2J\\x0ab\\x9b é'");
  EXPECT_LT(quote(std::string(100'000, 'x')).size(), 500);
}

TEST(Settings, ReadsOtherProgramsVariablesLeniently) {
  const auto parse = [](const std::map<std::string, const char*>& variables) {
    return parse_settings(
        [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
  };
  EXPECT_EQ(parse({{"OMP_NUM_THREADS", "6,2"}}).num_threads, 6);
  EXPECT_EQ(parse({{"OMP_NUM_THREADS", "many"}}).num_threads, std::nullopt);
  EXPECT_EQ(parse({{"LOCAL_WORLD_SIZE", "8"}}).ranks_on_host, 8);
  EXPECT_EQ(parse({{"LOCAL_WORLD_SIZE", "0"}}).ranks_on_host, 1);
  EXPECT_EQ(parse({{"RESTRIDE_CACHED_MEMORY", "0"}}).cached_memory_bytes, 0);
  EXPECT_TRUE(contains(message_of([&] { parse({{"RESTRIDE_CACHED_MEMORY", "lots"}}); }), "'lots'"));
}

TEST(Cgroups, TheTightestAncestorWins) {
  const TempFolder folder;
  folder.write("self", "0::/pod/job\n");
  folder.write("root/pod/job/cpu.max", "max 100000\n");
  folder.write("root/pod/job/memory.max", "1000\n");
  folder.write("root/pod/cpu.max", "250000 100000\n");
  folder.write("root/memory.max", "5000\n");
  const CgroupLimits limits = read_cgroup_limits(folder / "self", folder / "root");
  EXPECT_EQ(limits.cpus, 3);
  EXPECT_EQ(limits.memory_bytes, 1000);
}

TEST(Cgroups, VersionOne) {
  const TempFolder folder;
  folder.write("self", "4:cpu,cpuacct:/docker/abc\n3:memory:/\n");
  folder.write("root/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  folder.write("root/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  folder.write("root/memory/memory.limit_in_bytes", "9223372036854771712\n");
  const CgroupLimits limits = read_cgroup_limits(folder / "self", folder / "root");
  EXPECT_EQ(limits.cpus, 2);
  EXPECT_EQ(limits.memory_bytes, std::nullopt);
}

}  // namespace
}  // namespace restride::test
