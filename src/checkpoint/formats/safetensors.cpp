#include "checkpoint/formats/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>

#include "checkpoint/formats/json.h"
#include "core/arithmetic.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/typed_elements.h"
#include "core/shape.h"

namespace restride::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";

int64_t size_bytes(const StoredTensor& tensor) {
  return product(tensor.shape) * itemsize(tensor.dtype);
}

Metadata parse_metadata(const Json& json, const Path& path) {
  Metadata metadata;
  if (json.is_null()) return metadata;
  if (!json.is_object() || !std::ranges::all_of(json, &Json::is_string)) {
    bad_file(path, "__metadata__ is {}; it must map strings to strings", excerpt(json));
  }
  for (const auto& [key, value] : json.items()) metadata.emplace(key, value.get<std::string>());
  return metadata;
}

StoredTensor parse_tensor(const std::string& name, const Json& json, const Path& path) {
  const auto refuse = [&](const char* field, std::string_view rule) {
    bad_file(path, "tensor {} has {} {}; {}", quote(name), field, excerpt(member(json, field)),
             rule);
  };
  const auto* dtype_name = member(json, "dtype").get_ptr<const std::string*>();
  const auto* dtype = dtype_name == nullptr
                          ? kDTypes.end()
                          : std::ranges::find(kDTypes, *dtype_name, &DTypeTraits::safetensors);
  if (dtype == kDTypes.end() || dtype_name->empty())
    refuse("dtype", "that is not one that restride reads");
  const Dims shape = as_dims(member(json, "shape")).value_or(Dims{-1});
  if (!try_numel(shape)) {
    refuse("shape", "it must be up to 16 sizes, none negative, with a product below 2^58");
  }
  const Dims range = as_dims(member(json, "data_offsets")).value_or(Dims());
  if (range.size() != 2) refuse("data_offsets", "they must be two byte offsets");
  StoredTensor tensor{name, dtype->dtype, shape, range[0]};
  if (range[1] - range[0] != size_bytes(tensor)) {
    refuse("data_offsets", fmt::format("its dtype and shape need {} bytes", size_bytes(tensor)));
  }
  return tensor;
}

[[noreturn]] void refuse_other_format(const Path& path, int64_t size, std::string_view start,
                                      uint64_t length) {
  if (start.starts_with("PK\x03\x04") ||
      (start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && length > kMaxJsonBytes)) {
    bad_file(
        path,
        "is damaged: it starts with a pickle. DCP's safetensors writer does that to items that "
        "are not tensors, so save the tensors alone; a file of torch.save must end in .pt");
  }
  if (start == "version ") bad_file(path, "is a Git LFS pointer; run 'git lfs pull'");
  if (length > kMaxJsonBytes) {
    bad_file(
        path,
        "declares a header of {} bytes, over the limit of {}; it is damaged or not safetensors",
        length, kMaxJsonBytes);
  }
  bad_file(path, "is truncated: it declares a header of {} bytes, and has {} in all", length, size);
}

}  // namespace

std::string_view safetensors_name(DType dtype) { return traits_of(dtype).safetensors; }

Header parse_header(std::string_view json, int64_t data_bytes, const Path& path) {
  const Json root = parse_json(json, path, "the header");
  if (!root.is_object())
    bad_file(path, "the header is {}; it must be a JSON object", excerpt(root));
  Header header{.tensors = {},
                .metadata = parse_metadata(member(root, kMetadataKey), path),
                .data_start = kLengthBytes + std::ssize(json)};
  header.tensors.reserve(root.size());
  for (const auto& [name, entry] : root.items()) {
    if (name != kMetadataKey) header.tensors.push_back(parse_tensor(name, entry, path));
  }
  std::ranges::sort(header.tensors, {},
                    [](const StoredTensor& t) { return std::pair(t.offset_bytes, size_bytes(t)); });
  int64_t end = 0;
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.offset_bytes != end) {
      bad_file(path,
               "tensor {} starts at byte {} and the one before ends at {}; data must have no {}",
               quote(tensor.name), tensor.offset_bytes, end,
               tensor.offset_bytes < end ? "overlap" : "gap");
    }
    end += size_bytes(tensor);
  }
  if (end != data_bytes) {
    bad_file(path, "{}: the header describes {} bytes of data, and {} follow it",
             end > data_bytes ? "is truncated" : "has trailing bytes", end, data_bytes);
  }
  return header;
}

Header read_header(const Path& path, int64_t size,
                   FunctionRef<std::string(int64_t, int64_t)> read) {
  if (size < kLengthBytes) bad_file(path, "is truncated: {} bytes cannot hold a header", size);
  const std::string start = read(0, kLengthBytes);
  const auto length = load_unaligned<uint64_t>(std::as_bytes(std::span(start)).data());
  if (length > static_cast<uint64_t>(std::min(kMaxJsonBytes, size - kLengthBytes))) {
    refuse_other_format(path, size, start, length);
  }
  const auto json_bytes = static_cast<int64_t>(length);
  return parse_header(read(kLengthBytes, json_bytes), size - kLengthBytes - json_bytes, path);
}

Header read_header(const Path& path) {
  const File file(path, File::Mode::kRead);
  return read_header(path, file.size(),
                     [&](int64_t offset, int64_t size) { return file.read_text(offset, size); });
}

std::string encode_header(const Header& header, const Path& path) {
  // Written entry by entry: a document of them all would take ten times the memory.
  std::string text(kLengthBytes, '\0');
  text += fmt::format("{{\"{}\":{}", kMetadataKey, Json(header.metadata).dump());
  for (const StoredTensor& tensor : header.tensors) {
    if (safetensors_name(tensor.dtype).empty() || tensor.name == kMetadataKey) {
      bad_file(path, "cannot hold tensor {} of {}, whose dtype or name safetensors lacks",
               quote(tensor.name), to_string(tensor.dtype));
    }
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        Json(tensor.name).dump(), safetensors_name(tensor.dtype),
                        to_json(tensor.shape).dump(), tensor.offset_bytes,
                        tensor.offset_bytes + size_bytes(tensor));
  }
  text += '}';
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const int64_t length = std::ssize(text) - kLengthBytes;
  if (length > kMaxJsonBytes) {
    bad_file(path, "would have a header of {} bytes; safetensors allows {}", length, kMaxJsonBytes);
  }
  store_unaligned(std::as_writable_bytes(std::span(text)).data(), length);
  return text;
}

}  // namespace restride::checkpoint
