"""FBGEMM's schemas, and how restride serves each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._functorch import eager_transforms

import restride as rs
from restride.torch.sparse import _fakes as fakes
from restride.torch.sparse import _gradients as gradients

Function = Callable[..., Any]
DEVICE_KEYS = ("CPU", "CUDA", "XPU")
SIM_KEYS = ("PrivateUse1",)
LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"


class ArgumentError(ValueError, RuntimeError):
    """restride's ValueError, as the RuntimeError that PyTorch's ops raise."""


def _has_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_floats, value))
    return isinstance(value, torch.Tensor) and bool(value.is_floating_point())


@dataclass(frozen=True)
class Op:
    name: str
    schema: str
    kernel: Function
    # Without one, the kernel only calls other ops, and takes their namespace first.
    fake: Function | None
    gradient: gradients.Gradient | None = None

    def define(self, library: Any) -> None:
        library.define(self.name + self.schema, tags=[torch.Tag.pt2_compliant_tag])
        namespace = getattr(torch.ops, library.ns)
        if self.fake is None:
            library.impl(self.name, partial(self.kernel, namespace), "CompositeImplicitAutograd")
            return
        name = f"{library.ns}::{self.name}"
        torch.library.register_fake(name, self.fake, lib=library)
        if self.gradient is not None:
            backward = partial(self.gradient.backward, namespace)
            torch.library.register_autograd(
                name, backward, setup_context=self.gradient.save, lib=library
            )

    def serve(self, library: Any, keys: Sequence[str] = DEVICE_KEYS) -> None:
        for key in keys if self.fake else ():
            library.impl(self.name, self._run, key, allow_override=True)

    def _run(self, *args: Any) -> Any:
        # torch.func takes the tangents off before a kernel could see them.
        if eager_transforms.JVP_NESTING and torch._C._is_fwd_grad_enabled() and _has_floats(args):
            raise ArgumentError(
                f"{self.name}: torch.func.jvp would drop its tangent; use reverse mode, or call "
                "it from a torch.autograd.Function with a jvp"
            )
        # The dispatcher has seen to autograd already.
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            return self.kernel(*args)
        except (ValueError, IndexError) as error:
            raise ArgumentError(*error.args) from None
        finally:
            torch._C._set_grad_enabled(was_enabled)


def _target(inputs: list[Any], device: Any) -> Any:
    """Inputs on the CPU stay there, whatever the target."""
    return "cpu" if all(x.is_cpu for x in inputs) else device


def _all_to_one(inputs: list[Any], device: Any) -> list[Any]:
    return rs.all_to_one_device(inputs, _target(inputs, device))


def _sum_to_one(inputs: list[Any], device: Any) -> Any:
    return rs.sum_reduce_to_one(inputs, _target(inputs, device))


def _merge(inputs: list[Any], size: int, device: Any, cat_dim: int = 1) -> Any:
    if device.type == "meta":
        return fakes.merge(inputs, size, device, cat_dim)
    merged = rs.merge_pooled_embeddings(inputs, size, _target(inputs, device), cat_dim)
    return merged if device.type == "cpu" else merged.to(device)


def _lookup(*args: Any) -> Any:
    rows = rs.sparse.int_nbit_split_embedding_codegen_lookup_function(*args)
    if args[16:17] != (fakes.INT4,):
        return rows
    # PyTorch counts the values of this dtype, and stores two in a byte.
    packed = torch._empty_affine_quantized(
        (len(rows), 2 * rows.shape[1]), dtype=torch.quint4x2, device=rows.device
    )
    rows.new_empty(0).set_(packed.untyped_storage(), 0, rows.shape).copy_(rows)
    return packed


def _own(name: str, schema: str, fake: Function, gradient: Any = None) -> Op:
    return Op(name, schema, getattr(rs.sparse, name), fake, gradient)


def _bucketize(suffix: str, option: str, result: str) -> Op:
    schema = (
        "(Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, "
        "SymInt my_size, Tensor? weights=None, Tensor? batch_size_per_feature=None, "
        f"SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, {option}bool keep_orig_idx=False, "
        "Tensor? total_num_blocks=None, Tensor? keep_orig_idx_per_feature=None) "
        f"-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?{result})"
    )
    return _own(
        f"block_bucketize_sparse_features{suffix}", schema, partial(fakes.bucketize, bool(suffix))
    )


_PERMUTE = (
    "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
    "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
_POOLED = (
    "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, "
    "Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"
)
_PADDED = "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0) -> Tensor"
_JAGGED = "(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> "
_SOURCES = ("Float", "Half", "FloatOrHalf")
_TARGETS = (("Float", fakes.FP32), ("Half", fakes.FP16))

OPS = (
    Op(
        "all_to_one_device",
        "(Tensor[] input_tensors, Device target_device) -> Tensor[]",
        _all_to_one,
        fakes.all_to_one,
    ),
    Op(
        "sum_reduce_to_one",
        "(Tensor[] input_tensors, Device target_device) -> Tensor",
        _sum_to_one,
        fakes.sum_to_one,
    ),
    Op(
        "merge_pooled_embeddings",
        "(Tensor[] pooled_embeddings, SymInt uncat_dim_size, Device target_device, "
        "SymInt cat_dim=1) -> Tensor",
        _merge,
        fakes.merge,
        gradients.MERGE,
    ),
    _bucketize("", "", ""),
    _bucketize("_inference", "bool return_bucket_mapping=False, ", ", Tensor?"),
    _own(
        "populate_bucketized_permute",
        "(Tensor lengths, Tensor bucketized_lengths, Tensor bucket_mapping) -> Tensor",
        lambda lengths, bucketized_lengths, bucket_mapping: fakes.like(bucket_mapping),
    ),
    *(
        _own(name, _PERMUTE, partial(fakes.permute, ndim), gradients.permute(name))
        for ndim, name in ((1, "permute_1D_sparse_data"), (2, "permute_2D_sparse_data"))
    ),
    _own("invert_permute", "(Tensor permute) -> Tensor", fakes.like),
    _own(
        "expand_into_jagged_permute",
        "(Tensor permute, Tensor input_offset, Tensor output_offset, SymInt output_size) -> Tensor",
        lambda permute, input_offset, output_offset, size: input_offset.new_empty(size),
    ),
    *(
        Op(
            f"permute_pooled_embs{suffix}",
            _POOLED,
            rs.sparse.permute_pooled_embs,
            fakes.like,
            gradients.POOLED,
        )
        for suffix in ("", "_auto_grad", "_split", "_auto_grad_split")
    ),
    _own("asynchronous_complete_cumsum", "(Tensor t_in) -> Tensor", fakes.complete_cumsum),
    _own("asynchronous_inclusive_cumsum", "(Tensor t_in) -> Tensor", fakes.like),
    _own("asynchronous_exclusive_cumsum", "(Tensor t_in) -> Tensor", fakes.like),
    _own(
        "segment_sum_csr",
        "(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor",
        lambda batch_size, csr_seg, values: values.new_empty(csr_seg.numel() - 1),
    ),
    _own(
        "offsets_range",
        "(Tensor offsets, SymInt range_size) -> Tensor",
        lambda offsets, size: offsets.new_empty(size),
    ),
    _own(
        "jagged_index_select",
        "(Tensor values, Tensor lengths, Tensor indices, int? num_dense_output_rows=None) "
        "-> Tensor[]",
        fakes.select,
        gradients.SELECT,
    ),
    _own(
        "jagged_index_select_2d_forward",
        "(Tensor values, Tensor indices, Tensor input_offsets, Tensor output_offsets, "
        "int num_dense_output_rows) -> Tensor",
        lambda values, *others: values.new_empty(others[-1], values.shape[1]),
        gradients.SELECT_FORWARD,
    ),
    Op(
        "jagged_to_padded_dense_forward",
        _PADDED,
        rs.sparse.jagged_to_padded_dense,
        fakes.padded,
        gradients.PADDED,
    ),
    Op(
        "jagged_to_padded_dense",
        _PADDED,
        lambda ops, *args: ops.jagged_to_padded_dense_forward(*args),
        None,
    ),
    Op(
        "dense_to_jagged_forward",
        _JAGGED + "Tensor",
        lambda *args: rs.sparse.dense_to_jagged(*args)[0],
        fakes.jagged,
        gradients.JAGGED,
    ),
    Op(
        "dense_to_jagged",
        _JAGGED + "(Tensor, Tensor[])",
        lambda ops, *args: (ops.dense_to_jagged_forward(*args), args[1]),
        None,
    ),
    _own(
        "bounds_check_indices",
        "(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, int bounds_check_mode, "
        "Tensor(c!) warning, Tensor(d!)? weights=None, Tensor? B_offsets=None, SymInt max_B=-1, "
        "Tensor? b_t_map=None, int info_B_num_bits=-1, int info_B_mask=-1, "
        "int bounds_check_version=1, bool prefetch_pipeline=False) -> ()",
        lambda *args: None,
    ),
    Op(
        LOOKUP,
        "(Tensor dev_weights, Tensor uvm_weights, Tensor weights_placements, "
        "Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, SymInt total_D, "
        "int max_int2_D, int max_int4_D, int max_int8_D, int max_float16_D, int max_float32_D, "
        "Tensor indices, Tensor offsets, int pooling_mode, Tensor? indice_weights, "
        "int output_dtype=1, Tensor? lxu_cache_weights=None, Tensor? lxu_cache_locations=None, "
        "int? row_alignment=None, int? max_float8_D=0, int? fp8_exponent_bits=-1, "
        "int? fp8_exponent_bias=-1) -> Tensor",
        _lookup,
        fakes.lookup,
    ),
    *(
        _own(f"{kind}ToFused8BitRowwiseQuantized", "(Tensor t) -> Tensor", fakes.to_bytes)
        for kind in _SOURCES
    ),
    *(
        _own(
            f"{kind}ToFusedNBitRowwiseQuantizedSBHalf",
            "(Tensor input, int bit_rate) -> Tensor",
            fakes.to_bits,
        )
        for kind in _SOURCES
    ),
    *(
        _own(
            f"Fused8BitRowwiseQuantizedTo{kind}",
            "(Tensor input) -> Tensor",
            partial(fakes.from_bytes, code=code),
        )
        for kind, code in _TARGETS
    ),
    *(
        _own(
            f"FusedNBitRowwiseQuantizedSBHalfTo{kind}",
            "(Tensor input, int bit_rate) -> Tensor",
            partial(fakes.from_bits, code=code),
        )
        for kind, code in _TARGETS
    ),
    _own(
        "Fused8BitRowwiseQuantizedToFloatOrHalf",
        "(Tensor input, int output_dtype=0, bool scale_bias_last=True, "
        "bool quant_padding_float_type=True) -> Tensor",
        fakes.from_bytes,
    ),
    _own(
        "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
        "(Tensor input, int bit_rate, int output_dtype=0, bool scale_bias_last=True) -> Tensor",
        fakes.from_bits,
    ),
)

# Its ops go away with it.
_library = torch.library.Library("restride", "FRAGMENT")


def register() -> None:
    for op in OPS:
        op.define(_library)
        op.serve(_library)


def serve_on_sim() -> None:
    for op in OPS:
        op.serve(_library, SIM_KEYS)
