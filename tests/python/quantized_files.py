"""Quantized checkpoints, made by each format's own library.

Each maker writes a model to `folder`, and gives the tensors as that library dequantizes them.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import ROOT, save
from model_zoo import tiny_model

# The MLP has 5 blocks of 128, so that 2 ranks get 3 and 2.
WIDE = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 640, "num_hidden_layers": 2}


def wide_model(model_type="llama", dtype=torch.bfloat16, **changes):
    return tiny_model(model_type, **WIDE | changes).to(dtype)


def linear_layers(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name
    }


def save_with(folder, model, tensors, declaration):
    state = model.state_dict()
    for name in linear_layers(model):
        del state[f"{name}.weight"]
    config = model.config.to_dict() | {"quantization_config": declaration}
    save(folder, state | {name: x.contiguous() for name, x in tensors.items()}, config)


def transformers_fp8(folder, scale_fmt="float"):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = wide_model()
    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    weights = {f"{name}.weight": own.weight.data for name, own in linear_layers(model).items()}
    save_with(folder, model, quantizer.convert(weights), config.to_dict())
    return loaded_fp8(folder).state_dict()


def loaded_fp8(folder):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=config, dtype=torch.bfloat16)


def transformers_mxfp4(folder):
    model = wide_model("gpt_oss", head_dim=16, intermediate_size=160, layer_types=None)
    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        shape = experts, outputs, inputs // 32
        # transformers quantizes only on a GPU, but any bytes are codes.
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(115, 125, shape, dtype=torch.uint8)
    declaration = {"quantization_config": {"quant_method": "mxfp4"}}
    save(folder, state, model.config.to_dict() | declaration)
    config = transformers.Mxfp4Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=config, dtype=torch.bfloat16).state_dict()


def calibrate(module):
    """Sets a module's scales from the extremes of its weight."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = module.weight.data, module.quantization_scheme.weights
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    extremes = [f(blocks, (1, 3)).view_as(module.weight_scale) for f in (torch.amin, torch.amax)]
    for name, x in module.named_parameters():
        if name.startswith("input_") and name.endswith("scale"):
            x.data.fill_(0.5)
    whole = getattr(module, "weight_global_scale", None)
    if whole is not None:
        whole.data.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(*extremes, args, global_scale=whole)
    module.weight_scale.data.copy_(scale)
    module.weight_zero_point.data.copy_(zero)


def compressed_tensors(folder, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = wide_model()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in linear_layers(model).values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: x for name, x in model.state_dict().items() if name.endswith(".weight")}


def group_scales(weight, bits, groups):
    """Outputs by groups, for the packers that take them ready made."""
    own = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    least = torch.stack([x.amin(1) for x in own], 1)
    scales = ((torch.stack([x.amax(1) for x in own], 1) - least) / (2**bits - 1)).half().float()
    zeros = (-least / scales).round().clamp(0, 2**bits - 1)
    zeros[::7] = 0  # which GPTQ's first format must store as -1
    return scales, zeros


def gptq(folder, bits, group_size=128, desc_act=False, format="gptq"):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    model, tensors = wide_model(dtype=torch.float16), {}
    expected = model.state_dict()
    config = QuantizeConfig(bits=bits, group_size=group_size, sym=False, desc_act=desc_act)
    for name, linear in linear_layers(model).items():
        outputs, inputs = linear.weight.shape
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        groups = (order // (group_size if group_size > 0 else inputs)).int()
        packed = TorchLinear(bits, group_size, False, desc_act, inputs, outputs)
        packed.pack_original(linear, *group_scales(linear.weight.data, bits, groups), groups)
        packed.post_init()
        expected[f"{name}.weight"] = packed.dequantize_weight().T
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        tensors |= packed.state_dict(prefix=f"{name}.")
    declaration = {"quant_method": "gptq", "bits": bits, "group_size": group_size}
    declaration |= {"desc_act": desc_act, "checkpoint_format": format}
    save_with(folder, model, tensors, declaration)
    (folder / "quantize_config.json").write_text(json.dumps(declaration))
    return expected


def awq(folder):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, tensors = wide_model(dtype=torch.float16), {}
    expected = model.state_dict()
    for name, linear in linear_layers(model).items():
        groups = torch.arange(linear.in_features) // 128
        scales, zeros = (x.T.half() for x in group_scales(linear.weight.data, 4, groups))
        own = WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales, zeros=zeros)
        expected[f"{name}.weight"] = dequantize_gemm(own.qweight, own.qzeros, own.scales, 4, 128).T
        tensors |= own.state_dict(prefix=f"{name}.")
    save_with(folder, model, tensors, transformers.AwqConfig().to_dict())
    return expected


def modelopt_nvfp4(folder):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, tensors = wide_model(), {}
    expected = model.state_dict()
    for name, linear in linear_layers(model).items():
        codes, scale, whole = NVFP4QTensor.quantize(linear.weight.data, 16)
        expected[f"{name}.weight"] = codes.dequantize(
            scale=scale, double_scale=whole, block_sizes={-1: 16}
        )
        tensors[f"{name}.weight"] = codes._quantized_data
        tensors |= {f"{name}.weight_scale": scale, f"{name}.weight_scale_2": whole}
        tensors[f"{name}.input_scale"] = torch.tensor(0.5)
    save_with(folder, model, tensors, None)
    declaration = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declaration))
    return expected


SCHEMES = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W4A16 W4A16_ASYM W8A16 W3A16 W2A16 NVFP4 MXFP4 MXFP8"
COMMON = {
    "block FP8": (transformers_fp8,),
    "block FP8 with exponents": (transformers_fp8, "ue8m0"),
    "gpt-oss": (transformers_mxfp4,),
} | {name: (compressed_tensors, name) for name in SCHEMES.split()}
# Their libraries are in a folder of their own, and run in another process.
APART = {
    "GPTQ": (gptq, 4),
    "GPTQ v2": (gptq, 4, 32, False, "gptq_v2"),
    "GPTQ 2 bits": (gptq, 2),
    "GPTQ 3 bits": (gptq, 3),
    "GPTQ 8 bits in one group": (gptq, 8, -1),
    "GPTQ reordered": (gptq, 4, 128, True),
    "AWQ": (awq,),
    "ModelOpt": (modelopt_nvfp4,),
}


def make(name, root):
    maker, *args = (COMMON | APART)[name]
    expected = {key: x.contiguous().clone() for key, x in maker(root / name, *args).items()}
    save_file(expected, root / f"{name}.expected")


def run_with_makers(script, *args):
    if not (folder := ROOT / ".venv/makers").exists():
        pytest.skip("the libraries that make these files are not installed; make test-long does it")
    env = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, script, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def made(name, root):
    """The model's folder, and what its library makes of it."""
    if not (root / name).exists():
        run_with_makers(__file__, root) if name in APART else make(name, root)
    return root / name, load_file(root / f"{name}.expected")


if __name__ == "__main__":
    for own in APART:
        make(own, Path(sys.argv[1]))
