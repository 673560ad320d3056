// libFuzzer drives this in CI; checkpoint_test.cpp drives it with seeded mutations.

#include "header_fuzzer.h"

#include <cstdlib>

#include "../cpp/layers.h"
#include "checkpoint/formats/shard_metadata.h"

namespace restride::test {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check_shard(const StoredTensor& tensor, const ShardInfo& shard) {
  require(local_shape(shard.region) == tensor.shape &&
          shard.global_shape.size() == tensor.shape.size());
  for (int d = 0; d < tensor.shape.size(); ++d) {
    for (const Interval interval : shard.region[d].intervals()) {
      require(0 <= interval.begin && interval.end <= shard.global_shape[d]);
    }
  }
}

}  // namespace

bool fuzz_header(std::string_view json, int64_t data_bytes) {
  try {
    Header header = parse_header(json, data_bytes, "fuzz");
    int64_t end = 0;
    for (const StoredTensor& tensor : header.tensors) {
      require(tensor.offset_bytes == end);
      end += product(tensor.shape) * itemsize(tensor.dtype);
    }
    require(end == data_bytes);
    const Header again = parse_header(encode_header(header, "fuzz").substr(8), data_bytes, "again");
    require(again.tensors.size() == header.tensors.size() && again.metadata == header.metadata);
    if (const std::optional<ShardMetadata> sharding = take_shard_metadata(header, "fuzz")) {
      for (size_t i = 0; i < header.tensors.size(); ++i)
        check_shard(header.tensors[i], sharding->shards.at(i));
    }
    return true;
  } catch (const ValueError& error) {
    const std::string_view message = error.what();
    require(message.starts_with("'fuzz': ") &&
            message.find_first_of("\n\x1b") == std::string_view::npos);
    return false;
  }
}

}  // namespace restride::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  restride::test::fuzz_header({reinterpret_cast<const char*>(data), size},
                              restride::test::kFuzzDataBytes);
  return 0;
}
