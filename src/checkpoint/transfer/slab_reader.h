#pragma once

// Reads boxes of a tensor, whichever shards hold them.

#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/device_buffers.h"
#include "checkpoint/transfer/source_files.h"

namespace restride::checkpoint {

/// A box that lies within one of the live catalog's tensors.
Tensor live_view(const Catalog& catalog, const CatalogTensor& tensor, const Box& box);

/// Which boxes to take from which shards of a tensor. It serves all tensors that are cut alike.
struct SourceBoxes {
  /// Only those that touch `wanted`. A live catalog needs none.
  SourceBoxes(const Catalog& catalog, const CatalogTensor& tensor, const Box& wanted);
  SourceBoxes() = default;

  SourceBoxes within(const Box& wanted) const;

  std::map<size_t, std::vector<Box>> of_shard;
  /// Shards that overlap in part are read together with what they share, at most this many times.
  int64_t excess = 1;
};

/// The elements of a small tensor of integers.
std::vector<int64_t> read_integers(const Catalog& catalog, const std::string& name);

/// One thread's buffers. What it returns is packed, and lasts until its next read.
class SlabReader {
 public:
  SlabReader(const Catalog& catalog, const SourceFiles& files) : catalog_(catalog), files_(files) {}

  /// Into `out` if that is not empty and the elements need no rearranging.
  void read(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab,
            std::span<std::byte> out = {});
  /// A region within the slab, cast. Into `out` unless that is empty.
  std::span<const std::byte> assemble(const plan::Region& wanted, DType dtype,
                                      std::span<std::byte> out = {});
  /// If the slab is all of one weight that is stored transposed, reads its codes and scales, for
  /// the reads of its parts to come. Else gives false.
  bool read_codes_ahead(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab);
  /// Makes a slab on a GPU, in `out`, if all of it is quantized or dequantized. Else gives false.
  bool compute_on_gpu(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab,
                      const Tensor& out);
  /// Waits for the GPU.
  void finish() { device_buffers_.finish(); }

 private:
  /// A box of the slab, and where it lies in `input_`.
  struct Loaded {
    plan::Region region;
    Layout layout;
  };

  bool read_packed(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab,
                   std::span<std::byte> out);
  void read_by_shard(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab);

  /// As SourceFiles::read, for a computed shard too.
  Layout read_shard(const StoredShard& shard, const Layout& view, std::span<std::byte> bytes);
  Tensor fetch(const CatalogTensor& input, const Box& box, Device device);
  void compute(const Computed& computed, const Box& box, const Tensor& out);

  const Catalog& catalog_;
  const SourceFiles& files_;
  ByteBuffer input_buffer_;
  ByteBuffer output_buffer_;
  ByteBuffer window_;
  DeviceBuffers device_buffers_;
  DType dtype_ = DType::kUInt8;
  std::span<std::byte> input_;
  std::vector<Loaded> loaded_;
  /// For the inputs of computed tensors.
  std::unique_ptr<SlabReader> inputs_;
  std::map<std::vector<const plan::Region*>, SourceBoxes> input_boxes_;
  std::map<const CatalogTensor*, std::pair<Box, Tensor>> read_ahead_;
};

}  // namespace restride::checkpoint
