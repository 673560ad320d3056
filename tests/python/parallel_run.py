"""Runs shards as tensor and expert parallelism do, with a thread for each rank.

A rank is transformers' own model, unedited. Its local heads and units are the model's first, and
the others have weights of zero. So a rank knows nothing of where its shard lay in the whole.
"""

import fnmatch
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file, save_file

from model_zoo import SIZES

# The proportions of fused parts, by the models' own code. With 4 query and 2 key/value heads.
SEGMENTS = {
    "*.gqkv_proj.*": [1, 1, 1, 1],
    "*.c_attn.*": [1, 1, 1],
    "*.self_attn.qkv_proj.*": [2, 1, 1],
    "model.*.query_key_value.*": [2, 1, 1],
    "*.wqkv.*": [2, 1, 1],
    "*.gate_up_proj*": [1, 1],
    "*.input_linear.*": [1, 1],
    "*.experts.fc1.*": [1, 1],
}


def segments_of(name, shape, model_type):
    if model_type == "gpt_oss":  # its gate and up units alternate
        return [1]
    if ".experts." in name and ".lora_" in name:
        widths = SIZES["moe_intermediate_size"], SIZES["intermediate_size"]
        return [1, 1] if any(2 * width in shape for width in widths) else [1]
    return next((own for key, own in SEGMENTS.items() if fnmatch.fnmatch(name, key)), [1])


def among_experts(name, local, whole, index):
    """Puts a rank's stacked experts at their own numbers."""
    experts = SIZES["num_experts"]
    if ".experts." in name and ".lora_B." in name and local.shape[1] != whole[1]:
        by_expert = local.unflatten(1, (whole[1] // experts, -1)).permute(2, 0, 1)
        return among_experts("", by_expert, [experts], index).permute(1, 2, 0).flatten(1)
    is_stacked = whole[:1] == [experts] or (".experts." in name and ".lora_A." in name)
    if not is_stacked or len(local) == whole[0]:
        return local
    placed = local.new_zeros(whole[0], *local.shape[1:])
    placed[index * len(local) : (index + 1) * len(local)] = local
    return placed


def padded(local, whole, segments):
    for dim, (own, size) in enumerate(zip(local.shape, whole, strict=True)):
        if own != size:
            parts = local.split([own * share // sum(segments) for share in segments], dim)
            more = size // own - 1
            local = torch.cat([x for part in parts for x in [part] + [0 * part] * more], dim)
    return local


def write_ranks(source, shards, tp, model_type, weights="model.safetensors"):
    """A folder for each rank, like `source`, from the rank's own shard."""
    shapes = {name: list(x.shape) for name, x in load_file(source / weights).items()}
    ranks = [load_file(file) for file in sorted(shards.glob("shard-*.safetensors"))]
    for rank, own in enumerate(ranks):
        tensors = {}
        for name, whole in shapes.items():
            if name not in own:  # another rank's expert
                assert ".experts." in name
                tensors[name] = torch.zeros(whole)
            elif SIZES["vocab_size"] in whole and list(own[name].shape) != whole:
                # Each rank looks up and predicts its own tokens.
                dim = whole.index(SIZES["vocab_size"])
                tensors[name] = torch.cat([other[name] for other in ranks[:tp]], dim)
            else:
                local = among_experts(name, own[name], whole, rank // tp)
                tensors[name] = padded(local, whole, segments_of(name, whole, model_type))
        folder = shards.with_name(f"{shards.name}-rank{rank}")
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / weights, {"format": "pt"})
        yield folder


def cut_dims(weight):
    """The dimensions along which a rank's weight has whole slices of zeros."""
    others = [[other for other in range(weight.ndim) if other != d] for d in range(weight.ndim)]
    largest = [weight.abs().amax(dims) if dims else weight for dims in others]
    return {dim for dim, own in enumerate(largest) if (own == 0).any()}


class Ranks:
    def __init__(self, models, tp):
        self.models, self.tp = models, tp
        self.barrier = threading.Barrier(len(models))
        self.offered = [None] * len(models)
        for rank, model in enumerate(models):
            for name, module in model.named_modules():
                self.connect(rank, name, module)

    def gather(self, rank, x, over_tp, over_ep=False):
        self.offered[rank] = x
        self.barrier.wait()
        ep, tp = divmod(rank, self.tp)
        parts = [
            theirs
            for other, theirs in enumerate(self.offered)
            if (over_ep or other // self.tp == ep) and (over_tp or other % self.tp == tp)
        ]
        self.barrier.wait()
        return parts

    def all_reduce(self, rank, module, bias, over_tp, over_ep=False):
        if bias is not None and over_tp and rank % self.tp:
            bias.data.zero_()  # it is added once
        module.register_forward_hook(lambda _, __, y: sum(self.gather(rank, y, over_tp, over_ep)))

    def on_all_units(self, rank, module, method="forward"):
        """For what spans the heads or the units of all ranks, such as a norm."""
        whole = getattr(module, method)

        def gathered(x):
            width = x.shape[-1] // self.tp
            y = whole(torch.cat(self.gather(rank, x[..., :width], over_tp=True), -1))
            return y.roll(-(rank % self.tp) * width, -1)

        setattr(module, method, gathered)

    def connect(self, rank, name, module):
        weight = getattr(module, "weight", None)
        stacked = [x for x in module.parameters() if x.ndim == 3]
        if name.endswith("experts") and stacked:
            dims = set().union(*map(cut_dims, stacked))
            bias = getattr(module, "down_proj_bias", None)
            self.all_reduce(rank, module, bias, over_tp=bool(dims - {0}), over_ep=0 in dims)
        elif name.endswith(("q_norm", "k_norm")) and weight is not None and weight.ndim == 1:
            owner = self.models[rank].get_submodule(name.rpartition(".")[0])
            linear = getattr(owner, f"{name[-6]}_proj", None)
            spans_heads = getattr(linear, "out_features", 0) == len(weight) > SIZES["head_dim"]
            if spans_heads and 0 in cut_dims(linear.weight) and len(weight) != owner.head_dim:
                self.on_all_units(rank, module)
        elif name.endswith("_sub_norm"):
            self.on_all_units(rank, module)
        elif hasattr(module, "_gaussian_topk"):
            self.on_all_units(rank, module, "_gaussian_topk")
        elif isinstance(weight, torch.Tensor) and weight.ndim == 2:
            inputs = 0 if type(module).__name__ == "Conv1D" else 1
            if inputs in cut_dims(weight) and not isinstance(module, torch.nn.Embedding):
                self.all_reduce(rank, module, getattr(module, "bias", None), over_tp=True)

    def run(self, function):
        def of_rank(model):
            try:
                with torch.no_grad():
                    return function(model)
            except threading.BrokenBarrierError:
                return None
            except Exception:
                self.barrier.abort()
                raise

        with ThreadPoolExecutor(len(self.models)) as pool:
            return list(pool.map(of_rank, self.models))
