#include "binding/runtime/interop/cupy_arrays.h"

#include "binding/runtime/interop/dlpack.h"
#include "core/arithmetic.h"
#include "runtime/interop/framework.h"

namespace restride::python {
namespace {

class CupyFramework final : public runtime::Framework {
 public:
  uintptr_t current_stream(Device device) const override {
    const AcquireGil acquired;
    return nb::cast<uintptr_t>(cuda().attr("get_current_stream")(device.index).attr("ptr"));
  }

  Tensor empty(const Dims& shape, DType dtype, Device device) const override {
    const AcquireGil acquired;
    const nb::object previous = cuda().attr("Device")();
    cuda().attr("Device")(device.index).attr("use")();
    nb::object memory;
    try {
      memory = cuda().attr("alloc")(product(shape) * itemsize(dtype));
    } catch (const nb::python_error& error) {
      previous.attr("use")();
      if (!error.matches(PyExc_MemoryError)) throw;
      throw MemoryError(nb::str(error.value()).c_str());
    }
    previous.attr("use")();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* const data = reinterpret_cast<void*>(nb::cast<uintptr_t>(memory.attr("ptr")));
    Tensor result = Tensor::wrap(data, shape, dtype, {.owner = hold(memory), .device = device});
    result.storage()->kind = runtime::Storage::Kind::kFramework;
    result.storage()->framework = this;
    return result;
  }

 private:
  static nb::object cuda() { return nb::module_::import_("cupy").attr("cuda"); }
};

constinit const CupyFramework kFramework;

}  // namespace

bool is_cupy(nb::handle object) {
  const nb::handle module = loaded_module("cupy");
  return module && nb::hasattr(module, "ndarray") && nb::isinstance(object, module.attr("ndarray"));
}

Tensor from_cupy(std::string_view op, nb::handle object) {
  Tensor tensor = from_dlpack_producer(op, object, /*waits=*/false);
  tensor.storage()->framework = &kFramework;
  return tensor;
}

}  // namespace restride::python
