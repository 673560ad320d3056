#include "shim.h"

#include <array>
#include <cstring>

namespace restride::shim {
namespace {

Bridge* the_bridge = nullptr;
std::array<int, c10::NumScalarTypes> dtype_codes;

void raise_for_pytorch(Bridge::Failure failure, const std::string& message) {
  TORCH_CHECK_WITH(OutOfMemoryError, failure != Bridge::Failure::kOutOfMemory, message);
  TORCH_CHECK(false, message);
}

int find_code(at::ScalarType type) {
  try {
    return bridge().find_dtype(c10::getDtypeNames(type).first);
  } catch (const std::exception&) {
    return kOpaque;  // it has no name
  }
}

}  // namespace

Bridge& bridge() { return *the_bridge; }

int dtype_code(at::ScalarType type) { return dtype_codes[static_cast<size_t>(type)]; }

View view_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto* const base = static_cast<const std::byte*>(impl.storage().data());
  const auto size = static_cast<int64_t>(impl.itemsize());
  return {.data = base == nullptr ? nullptr
                                  : const_cast<std::byte*>(base) + impl.storage_offset() * size,
          .device = impl.is_cpu() ? kHost : impl.device().index(),
          .dtype = dtype_code(tensor.scalar_type()),
          .itemsize = size,
          .shape = {impl.sizes().data(), impl.sizes().size()},
          .strides = {impl.strides().data(), impl.strides().size()}};
}

View view_of_bytes(const void* data, int device, const int64_t& size) {
  static constexpr int64_t kStride = 1;
  return {.data = const_cast<void*>(data),
          .device = device,
          .shape = {&size, 1},
          .strides = {&kStride, 1}};
}

torch::Library& sim_library(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

std::string_view short_name(const c10::OperatorHandle& op) {
  constexpr std::string_view kPrefix = "aten::";
  const std::string_view name = op.operator_name().name;
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

/// Called once, from C. Returns null, or what went wrong.
extern "C" [[gnu::visibility("default")]] const char* restride_start_shim(Bridge* bridge) {
  the_bridge = bridge;
  bridge->raise = raise_for_pytorch;
  for (size_t type = 0; type < dtype_codes.size(); ++type) {
    dtype_codes[type] = find_code(static_cast<at::ScalarType>(type));
  }
  try {
    torch::Library& library = sim_library("aten");
    static auto* const own =
        new torch::Library(torch::Library::DEF, "_restride_sim", std::nullopt, __FILE__, __LINE__);
    register_device();
    register_memory(library, *own);
    register_generators(*own);
    register_host_watch(*own);
    register_copies(library);
    register_arithmetic(library);
    register_fallback(library, *own);
    register_autocast();
    return nullptr;
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
}

}  // namespace restride::shim
