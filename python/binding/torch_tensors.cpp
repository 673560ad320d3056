#include "torch_tensors.h"

#include "core/dtype_traits.h"
#include "dlpack.h"
#include "torch_lender.h"

namespace restride::python {
namespace {

/// What we use of PyTorch. The references are kept for the life of the process.
struct Torch {
  PyTypeObject* tensor_type = nullptr;
  const dlpack::ExchangeApi* api = nullptr;  // null before PyTorch 2.10
  nb::handle module;
  nb::handle requires_grad;
  nb::handle is_neg;
  nb::handle is_conj;
  nb::handle increment_version;
  const TorchLender* lender = nullptr;  // null without `api`
};

Torch torch;

void find_torch() {
  const nb::handle module = loaded_module("torch");
  if (!module || !nb::hasattr(module, "Tensor") || !nb::hasattr(module, "autograd")) return;
  nb::object type = module.attr("Tensor");
  torch.module = module.inc_ref();
  torch.requires_grad = nb::getattr(type, "requires_grad").release();
  torch.is_neg = nb::getattr(type, "is_neg").release();
  torch.is_conj = nb::getattr(type, "is_conj").release();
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
  if (torch.api != nullptr) torch.lender = new TorchLender(module, *torch.api);
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

bool ask(nb::handle method, nb::handle tensor) {
  return own(PyObject_CallOneArg(method.ptr(), tensor.ptr())).is(Py_True);
}

bool requires_grad(nb::handle tensor) {
  PyObject* const property = torch.requires_grad.ptr();
  return own(Py_TYPE(property)->tp_descr_get(property, tensor.ptr(), nullptr)).is(Py_True);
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

Tensor view_of(std::string_view op, nb::handle object, Use use, bool keep) {
  if (torch.api == nullptr) return from_dlpack_producer(op, object.attr("detach")());
  dlpack::View view{};
  if (torch.api->borrow(object.ptr(), &view) != 0) refuse_sharing(op);
  const bool is_gpu = view.device_type == dlpack::kCuda || view.device_type == dlpack::kOneApi;
  const bool is_lent =
      is_gpu && use != Use::kKeep && torch.lender->defer_reuse(object, gpu_of(view));
  dlpack::Versioned* managed = nullptr;
  if ((keep || is_gpu) && !is_lent && torch.api->share(object.ptr(), &managed) != 0)
    refuse_sharing(op);
  Tensor tensor =
      managed != nullptr ? from_dlpack_tensor(op, managed) : from_dlpack_view(op, view, {});
  if (is_gpu) tensor.storage()->lender = torch.lender;
  if (is_lent) tensor.storage()->kind = Storage::Kind::kLent;
  return tensor;
}

}  // namespace

bool is_torch(nb::handle object) {
  if (torch.tensor_type == nullptr) find_torch();
  return torch.tensor_type != nullptr && PyObject_TypeCheck(object.ptr(), torch.tensor_type) != 0;
}

bool torch_records_gradients() {
  if (torch.tensor_type == nullptr) find_torch();
  return torch.tensor_type != nullptr && nb::cast<bool>(torch.module.attr("is_grad_enabled")());
}

bool torch_has(DeviceType type) {
  static std::array<bool, kDeviceTypes.size()> all{};  // the GIL guards it
  bool& is_known_to = all.at(static_cast<size_t>(type));
  if (is_known_to) return true;
  // torch.sim exists only once it has been asked for.
  const nb::object module = nb::getattr(torch.module, to_python(to_string(type)), nb::none());
  is_known_to = !module.is_none() && nb::cast<bool>(module.attr("is_available")());
  return is_known_to;
}

Tensor from_torch(std::string_view op, nb::handle object, Use use, bool keep) {
  if (Py_TYPE(object.ptr()) != torch.tensor_type) refuse_wrappers(op, object);
  RESTRIDE_CHECK(use == Use::kRaw || !requires_grad(object) || !torch_records_gradients(),
                 "{}: the tensor requires a gradient, and restride would cut its graph; pass "
                 "x.detach(), or call under torch.no_grad()",
                 op);
  Tensor tensor = view_of(op, object, use, keep);
  if (ask(torch.is_neg, object) || (is_complex(tensor.dtype()) && ask(torch.is_conj, object))) {
    RESTRIDE_CHECK(use == Use::kRead,
                   "{}: the tensor is a lazy conjugate or negation, so its memory does not hold "
                   "its values; pass x.resolve_conj().resolve_neg()",
                   op);
    return view_of(op, object.attr("resolve_conj")().attr("resolve_neg")(), Use::kKeep,
                   /*keep=*/true);
  }
  // Lets autograd notice that a tensor it saved has been overwritten.
  if (use == Use::kWrite)
    own(PyObject_CallOneArg(torch.increment_version.ptr(), nb::make_tuple(object).ptr()));
  return tensor;
}

nb::object to_torch(const Tensor& tensor) {
  if (torch.api == nullptr) return torch.module.attr("from_dlpack")(tensor);
  if (tensor.device().type >= DeviceType::kCuda) {
    if (nb::object own = torch.lender->hand_over(tensor)) return own;
  }
  void* object = nullptr;
  if (torch.api->adopt(to_dlpack_tensor(tensor), &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace restride::python
