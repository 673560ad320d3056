from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, final

from restride._core import Mesh

# An rs.Tensor, a NumPy array, a PyTorch tensor or another DLPack producer.
_Array: TypeAlias = Any
_Type: TypeAlias = object  # FBGEMM's code or enum, a name, or a dtype
_Path: TypeAlias = str | PathLike[str]

def block_bucketize_sparse_features(
    lengths: _Array,
    indices: _Array,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: _Array,
    my_size: int,
    weights: _Array | None = None,
    batch_size_per_feature: _Array | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[_Array] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: _Array | None = None,
    keep_orig_idx_per_feature: _Array | None = None,
) -> tuple[_Array, ...]: ...
def block_bucketize_sparse_features_inference(
    lengths: _Array,
    indices: _Array,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: _Array,
    my_size: int,
    weights: _Array | None = None,
    batch_size_per_feature: _Array | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[_Array] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: _Array | None = None,
    keep_orig_idx_per_feature: _Array | None = None,
) -> tuple[_Array, ...]: ...
def populate_bucketized_permute(
    lengths: _Array, bucketized_lengths: _Array, bucket_mapping: _Array
) -> _Array: ...
def permute_1D_sparse_data(
    permute: _Array,
    lengths: _Array,
    values: _Array,
    weights: _Array | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[_Array, _Array, _Array]: ...
def permute_2D_sparse_data(
    permute: _Array,
    lengths: _Array,
    values: _Array,
    weights: _Array | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[_Array, _Array, _Array]: ...
def invert_permute(permute: _Array) -> _Array: ...
def expand_into_jagged_permute(
    permute: _Array, input_offset: _Array, output_offset: _Array, output_size: int
) -> _Array: ...
def permute_pooled_embs(
    pooled_embs: _Array,
    offset_dim_list: _Array,
    permute_list: _Array,
    inv_offset_dim_list: _Array,
    inv_permute_list: _Array,
) -> _Array: ...
def asynchronous_complete_cumsum(t_in: _Array) -> _Array: ...
def asynchronous_inclusive_cumsum(t_in: _Array) -> _Array: ...
def asynchronous_exclusive_cumsum(t_in: _Array) -> _Array: ...
def offsets_range(offsets: _Array, range_size: int) -> _Array: ...
def jagged_index_select(
    values: _Array, lengths: _Array, indices: _Array, num_dense_output_rows: int | None = None
) -> list[_Array]: ...
def jagged_index_select_2d_forward(
    values: _Array,
    indices: _Array,
    input_offsets: _Array,
    output_offsets: _Array,
    num_dense_output_rows: int,
) -> _Array: ...
def jagged_to_padded_dense(
    values: _Array,
    offsets: Sequence[_Array],
    max_lengths: Sequence[int],
    padding_value: complex = 0,
) -> _Array: ...
def dense_to_jagged(
    dense: _Array, x_offsets: Sequence[_Array], total_L: int | None = None
) -> tuple[_Array, list[_Array]]: ...
def bounds_check_indices(
    rows_per_table: _Array,
    indices: _Array,
    offsets: _Array,
    bounds_check_mode: int,
    warning: _Array,
    weights: _Array | None = None,
    B_offsets: _Array | None = None,
    max_B: int = -1,
    b_t_map: _Array | None = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None: ...
def FloatToFused8BitRowwiseQuantized(t: _Array) -> _Array: ...
def HalfToFused8BitRowwiseQuantized(t: _Array) -> _Array: ...
def FloatOrHalfToFused8BitRowwiseQuantized(t: _Array) -> _Array: ...
def Fused8BitRowwiseQuantizedToFloat(input: _Array) -> _Array: ...
def Fused8BitRowwiseQuantizedToHalf(input: _Array) -> _Array: ...
def Fused8BitRowwiseQuantizedToFloatOrHalf(
    input: _Array,
    output_dtype: _Type = 0,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> _Array: ...
def FloatToFusedNBitRowwiseQuantizedSBHalf(input: _Array, bit_rate: int) -> _Array: ...
def HalfToFusedNBitRowwiseQuantizedSBHalf(input: _Array, bit_rate: int) -> _Array: ...
def FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(input: _Array, bit_rate: int) -> _Array: ...
def FusedNBitRowwiseQuantizedSBHalfToFloat(input: _Array, bit_rate: int) -> _Array: ...
def FusedNBitRowwiseQuantizedSBHalfToHalf(input: _Array, bit_rate: int) -> _Array: ...
def FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    input: _Array, bit_rate: int, output_dtype: _Type = 0, scale_bias_last: bool = True
) -> _Array: ...
def int_nbit_split_embedding_codegen_lookup_function(
    dev_weights: _Array,
    uvm_weights: _Array,
    weights_placements: _Array,
    weights_offsets: _Array,
    weights_tys: _Array,
    D_offsets: _Array,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: _Array,
    offsets: _Array,
    pooling_mode: int | str,
    indice_weights: _Array | None,
    output_dtype: _Type = 1,
    lxu_cache_weights: _Array | None = None,
    lxu_cache_locations: _Array | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    fp8_exponent_bits: int | None = -1,
    fp8_exponent_bias: int | None = -1,
) -> _Array: ...

@final
class Table:
    def __init__(
        self,
        name: str,
        weights: _Array | _Path | tuple[_Path, str],
        *,
        dtype: _Type = None,
        features: Iterable[str] | None = None,
        pooling: Literal["sum", "mean"] = "sum",
        sharding: Literal["auto", "table_wise", "row_wise", "column_wise"] = "auto",
        ranks: Iterable[int] | None = None,
        load: float = 1.0,
    ) -> None: ...
    @property
    def name(self) -> str: ...

@final
class TableShard:
    table: str
    rank: int
    first_row: int
    rows: int
    first_column: int
    columns: int

@final
class EmbeddingCollection:
    features: list[str]
    dims: list[int]
    shards: list[TableShard]
    def __init__(
        self, tables: Iterable[Table], mesh: Mesh, output_dtype: object = "float32"
    ) -> None: ...
    def __call__(self, ids: _Array, lengths: _Array, *, device: object = None) -> _Array: ...

@final
class EmbeddingBagCollection:
    features: list[str]
    dims: list[int]
    shards: list[TableShard]
    def __init__(
        self, tables: Iterable[Table], mesh: Mesh, output_dtype: object = "float32"
    ) -> None: ...
    def __call__(
        self, ids: _Array, lengths: _Array, weights: _Array | None = None, *, device: object = None
    ) -> _Array: ...
