#include "binding/runtime/interop/torch/torch_tensors.h"

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/dlpack.h"
#include "binding/runtime/interop/torch/torch_fields.h"
#include "binding/runtime/interop/torch/torch_framework.h"
#include "binding/runtime/interop/torch/torch_memory.h"
#include "binding/runtime/interop/torch/torch_storage.h"
#include "core/numbers/dtype_traits.h"

namespace restride::python {
namespace {

/// What we use of PyTorch. The references are kept for the life of the process.
struct Torch {
  PyTypeObject* tensor_type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;  // null before PyTorch 2.10
  nb::handle module;
  nb::handle requires_grad;
  nb::handle is_grad_enabled;
  nb::handle is_neg;
  nb::handle is_conj;
  nb::handle increment_version;
  nb::handle untyped_storage;
  /// Each gives a true value while something may be recording PyTorch's ops.
  std::array<nb::handle, 3> recording_hints;
  nb::handle forward_ad;
  const TorchFramework* framework = nullptr;  // null without `api`
};

Torch torch;

void find_torch() {
  const nb::handle module = loaded_module("torch");
  if (!module || !nb::hasattr(module, "Tensor") || !nb::hasattr(module, "autograd")) return;
  nb::object type = module.attr("Tensor");
  torch.module = module.inc_ref();
  torch.requires_grad = nb::getattr(type, "requires_grad").release();
  torch.is_grad_enabled = nb::getattr(module, "is_grad_enabled").release();
  torch.is_neg = nb::getattr(type, "is_neg").release();
  torch.is_conj = nb::getattr(type, "is_conj").release();
  torch.untyped_storage = nb::getattr(type, "untyped_storage").release();
  for (size_t i = 0; const char* name :
                     {"_is_tracing", "_len_torch_dispatch_stack", "_len_torch_function_stack"}) {
    torch.recording_hints[i++] = nb::getattr(module.attr("_C"), name).release();
  }
  torch.forward_ad = nb::getattr(module.attr("autograd"), "forward_ad").release();
  // The public wrapper costs more than a small copy.
  torch.increment_version =
      nb::getattr(module.attr("_C"), "_increment_version",
                  module.attr("autograd").attr("graph").attr("increment_version"))
          .release();
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::ExchangeApi::kCapsule) != 0) {
    const auto* api = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::ExchangeApi::kCapsule));
    if (api->version.major == dlpack::kVersion.major && api->borrow != nullptr) torch.api = api;
  }
  if (torch.api != nullptr) torch.framework = new TorchFramework(module, *torch.api);
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

bool ask(nb::handle method, nb::handle tensor) {
  return own(PyObject_CallOneArg(method.ptr(), tensor.ptr())).is(Py_True);
}

bool torch_records_gradients() { return torch.is_grad_enabled().is(Py_True); }

bool may_be_recorded() {
  static const nb::handle kLevel = PyUnicode_InternFromString("_current_level");
  for (const nb::handle hint : torch.recording_hints) {
    const bool is_plain =
        PyCFunction_Check(hint.ptr()) && PyCFunction_GET_FLAGS(hint.ptr()) == METH_NOARGS;
    const nb::object answer = own(is_plain ? PyCFunction_GET_FUNCTION(hint.ptr())(nullptr, nullptr)
                                           : PyObject_CallNoArgs(hint.ptr()));
    if (PyLong_AsLong(answer.ptr()) != 0) return true;
  }
  return PyLong_AsLong(PyDict_GetItem(PyModule_GetDict(torch.forward_ad.ptr()), kLevel.ptr())) >= 0;
}

void refuse_if_recorded(std::string_view op, nb::handle tensor) {
  static nb::handle find_reason;  // the GIL guards it
  if (!find_reason)
    find_reason =
        nb::getattr(nb::module_::import_("restride._recording"), "objection_to").release();
  if (const nb::object reason = find_reason(tensor); !reason.is_none())
    fail<NeedsRecording>("{}: {}", op, nb::str(reason).c_str());
}

/// DTensor and its kind only pose as tensors: their own data pointer leads nowhere.
void refuse_wrappers(std::string_view op, nb::handle object) {
  const nb::handle plain(reinterpret_cast<PyObject*>(torch.tensor_type));
  if (!nb::getattr(object.type(), "__torch_dispatch__")
           .is(nb::getattr(plain, "__torch_dispatch__"))) {
    wrong_type(op, "a tensor", object, "a plain torch.Tensor, with memory of its own");
  }
}

[[noreturn]] void refuse_sharing(std::string_view op) {
  const nb::python_error error;
  const std::string cause = nb::str(error.value()).c_str();
  fail("{}: PyTorch cannot share this tensor; it must be dense and have memory ({})", op,
       cause.substr(0, cause.find('\n')));
}

/// Finding the fields runs ops, which nothing may record.
bool is_lazy(nb::handle tensor, DType dtype, bool is_watched) {
  if (!is_watched && knows_fields()) return TorchFields(tensor).is_lazy();
  return ask(torch.is_neg, tensor) || (is_complex(dtype) && ask(torch.is_conj, tensor));
}

Tensor view_of(std::string_view op, nb::handle object, Use use, Keep keep) {
  dlpack::View view{};
  if (torch.api != nullptr && torch.api->borrow(object.ptr(), &view) != 0) refuse_sharing(op);
  Tensor tensor = torch.api != nullptr ? from_dlpack_view(op, view, {})
                                       : from_dlpack_producer(op, object.attr("detach")());
  check_within_storage(op, object, tensor);
  runtime::Storage& storage = *tensor.storage();
  if (storage.device.type == DeviceType::kSim) return tensor;  // its block is restride's own
  const bool is_gpu = storage.device != Device();
  if (is_gpu) storage.framework = torch.framework;
  if (const auto* const recorder = storage.framework != nullptr && use != Use::kKeep
                                       ? torch.framework->recorder_for(storage.device)
                                       : nullptr) {
    recorder->record(object);
    storage.kind = runtime::Storage::Kind::kFramework;
    if (keep != Keep::kWatched) return tensor;
  }
  if (is_gpu || keep == Keep::kWatched) {
    watch_torch_memory(object, tensor);
  } else if (needs_holding(keep, tensor)) {
    storage.owner =
        keep_host_memory(own(PyObject_CallOneArg(torch.untyped_storage.ptr(), object.ptr())));
  }
  return tensor;
}

std::optional<TorchPlace> place_by_attributes(nb::handle tensor) {
  if (nb::cast<int>(tensor.attr("ndim")) > kMaxDims) return std::nullopt;
  const auto hash_of = [&](const char* name) {
    return static_cast<int32_t>(nb::hash(tensor.attr(name)));
  };
  return TorchPlace{PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
                    {hash_of("device"), 0, hash_of("dtype")},
                    to_dims("a tensor", "its shape", tensor.attr("shape")),
                    to_dims("a tensor", "its strides", tensor.attr("stride")())};
}

}  // namespace

bool is_torch(nb::handle object) {
  if (torch.tensor_type == nullptr) find_torch();
  return torch.tensor_type != nullptr && PyObject_TypeCheck(object.ptr(), torch.tensor_type) != 0;
}

bool requires_grad(nb::handle tensor) {
  PyObject* const property = torch.requires_grad.ptr();
  return own(Py_TYPE(property)->tp_descr_get(property, tensor.ptr(), nullptr)).is(Py_True);
}

bool torch_has(DeviceType type) {
  static std::array<bool, runtime::kMaxDeviceTypes> all{};  // the GIL guards it
  bool& is_known_to = all.at(static_cast<size_t>(type));
  if (is_known_to) return true;
  // torch.sim exists only once it has been asked for.
  const nb::object module = nb::getattr(torch.module, to_python(to_string(type)), nb::none());
  is_known_to = !module.is_none() && nb::cast<bool>(module.attr("is_available")());
  return is_known_to;
}

Tensor from_torch(std::string_view op, nb::handle object, Use use, Keep keep) {
  const bool is_watched = may_be_recorded();
  if (is_watched) refuse_if_recorded(op, object);
  if (Py_TYPE(object.ptr()) != torch.tensor_type) refuse_wrappers(op, object);
  if (use != Use::kRaw && requires_grad(object) && torch_records_gradients()) {
    fail<NeedsRecording>(
        "{}: the tensor requires a gradient, and restride would cut its graph; pass x.detach(), "
        "or call under torch.no_grad()",
        op);
  }
  Tensor tensor = view_of(op, object, use, keep);
  if (is_lazy(object, tensor.dtype(), is_watched)) {
    RESTRIDE_CHECK(use == Use::kRead,
                   "{}: the tensor is a lazy conjugate or negation, so its memory does not hold "
                   "its values; pass x.resolve_conj().resolve_neg()",
                   op);
    return view_of(op, object.attr("resolve_conj")().attr("resolve_neg")(), Use::kKeep,
                   Keep::kWatched);
  }
  // Lets autograd notice that a tensor it saved has been overwritten.
  if (use == Use::kWrite)
    own(PyObject_CallOneArg(torch.increment_version.ptr(), nb::make_tuple(object).ptr()));
  return tensor;
}

void append_alike(std::string_view op, const nb::tuple& objects, Keep keep,
                  std::vector<Tensor>& views) {
  const size_t first = views.size() - 1;
  const nb::handle model = objects[first];
  if (views.size() == objects.size() || !objects[first + 1].type().is(model.type())) return;
  const runtime::Storage& like = *views[first].storage();
  const DType dtype = views[first].dtype();
  // Nothing but its own address may tell one view from the next.
  if (like.owner || like.device.type == DeviceType::kSim || views[first].numel() == 0 ||
      may_be_recorded() || !knows_fields()) {
    return;
  }
  const auto* const recorder =
      like.framework != nullptr ? torch.framework->recorder_for(like.device) : nullptr;
  const bool refuses_gradients = torch_records_gradients();
  Layout layout = views[first].layout();
  for (size_t i = first + 1; i < objects.size(); ++i) {
    const nb::handle object = PyTuple_GET_ITEM(objects.ptr(), i);
    if (!object.type().is(model.type())) return;
    const TorchFields fields(object);
    if (!fields.is_like(TorchFields(model)) ||
        (refuses_gradients && fields.has_autograd_state() && requires_grad(object))) {
      return;
    }
    if (!std::ranges::equal(fields.shape(), layout.shape()) ||
        !std::ranges::equal(fields.strides(), layout.strides())) {
      layout = Layout(Dims(fields.shape()), Dims(fields.strides()));
    }
    auto storage = std::make_shared<runtime::Storage>(like);
    storage->data = static_cast<std::byte*>(address_of(object));
    storage->size_bytes = (layout.max_offset() + 1) * itemsize(dtype);
    if (storage->data == nullptr || layout.numel() == 0) return;
    const Tensor& view = views.emplace_back(std::move(storage), layout, dtype);
    check_within_storage(op, object, view);
    if (recorder != nullptr) {
      recorder->record(object);
    } else if (needs_holding(keep, view)) {
      return views.pop_back();
    }
  }
}

std::optional<TorchPlace> place_of(nb::handle tensor) {
  if (torch.api == nullptr) return place_by_attributes(tensor);
  dlpack::View view{};
  if (torch.api->borrow(tensor.ptr(), &view) != 0 || view.ndim > kMaxDims) {
    PyErr_Clear();
    return std::nullopt;
  }
  return TorchPlace{
      view.data == nullptr ? nullptr : static_cast<std::byte*>(view.data) + view.byte_offset,
      {view.device_type, view.device_id, view.dtype.code << 8 | view.dtype.bits},
      Dims(std::span(view.shape, view.ndim)),
      view.strides != nullptr ? Dims(std::span(view.strides, view.ndim)) : Dims()};
}

nb::object to_torch(const Tensor& tensor) {
  if (nb::object view = as_torch_view(tensor)) return view;
  if (torch.api == nullptr) return torch.module.attr("from_dlpack")(tensor);
  if (tensor.device().type == DeviceType::kCuda || tensor.device().type == DeviceType::kXpu) {
    if (nb::object own = torch.framework->hand_over(tensor)) return own;
  }
  void* object = nullptr;
  if (torch.api->adopt(to_dlpack_tensor(tensor), &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace restride::python
