"""Real training runs: their checkpoints become models, and they resume on other ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import restride as rs
from helpers import RESTRIDE, ROOT, cli, run_python

pytestmark = pytest.mark.long
PROGRAMS = str(Path(__file__).with_name("training_programs.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
IDS = torch.arange(3, 12)[None]


def launch(ranks, *arguments, launcher=TORCHRUN, option="--nproc-per-node", **options):
    command = [*launcher, f"{option}={ranks}", PROGRAMS, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-5000:]
    return done


def assert_same_logits(folder, whole, config, dtype):
    auto = transformers.AutoModelForCausalLM
    loaded, faults = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values()) and loaded.dtype == dtype
    trained = auto.from_config(transformers.AutoConfig.from_pretrained(config), dtype=dtype).eval()
    trained.load_state_dict(torch.load(whole))
    assert torch.equal(loaded(IDS).logits, trained(IDS).logits)


def test_gpt2_from_fsdp2_to_transformers(tmp_path):
    launch(2, "gpt2", tmp_path)
    name = "openai-community/gpt2"
    flags = f"--to full --select model --config {name} --dtype bf16 --verify".split()
    done = cli("reshard", "ckpt/step-100", "out/hf", *flags, cwd=tmp_path)
    assert done.returncode == 0 and "DCP, 2 ranks -> full" in done.stdout, done.stderr
    assert_same_logits(tmp_path / "out/hf", tmp_path / "whole.pt", name, torch.bfloat16)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out/hf")("Hello")[
        "input_ids"
    ] == [15496]


def test_llama_from_fsdp2_and_tp_to_transformers(tmp_path):
    launch(4, "llama_with_tp", tmp_path)
    config = tmp_path / "config"
    for name, select in [("ckpt/step-100", "model"), ("ours", "model"), ("verl", None)]:
        output = tmp_path / "out" / name
        rs.reshard(tmp_path / name, output, select=select, config=config, verify=True)
        assert_same_logits(output, tmp_path / "whole.pt", config, torch.float32)
    assert cli("diff", tmp_path / "ckpt/step-100", tmp_path / "ours").returncode == 0


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_a_run_on_four_ranks_resumes_on_three(tmp_path, device):
    checked = {"launcher": [RESTRIDE, "check", "--alias=cuda"], "option": "--nproc"}
    for ranks, name in [(4, "stop"), (3, "resume")]:
        if device == "cpu":
            launch(ranks, name, tmp_path)
        else:
            assert "no race found" in launch(ranks, name, tmp_path, "cuda", **checked).stderr
    stopped, resumed = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("stop", "resume")
    )
    assert list(resumed.values()) == [resumed["DCP to DCP"]] * 4
    # Three ranks sum in another order than four.
    assert resumed["DCP to DCP"] == pytest.approx(stopped["unbroken"], rel=1e-5)


def test_deepspeeds_checkpoints_give_what_its_own_script_does(tmp_path):
    # It lies apart, because transformers and accelerate would import it.
    if not (folder := ROOT / ".venv/deepspeed").exists():
        pytest.skip("DeepSpeed is not installed; `make test-long-checkpoints` installs it")
    path = f"{folder}/bin:{os.environ['PATH']}"
    env = os.environ | {"PYTHONPATH": str(folder), "DS_ACCELERATOR": "cpu", "PATH": path}
    launch(3, "zero", tmp_path, env=env)
    code = """if True:
        import sys, torch
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read
        for stage in "123":
            torch.save(read(f"{sys.argv[1]}/{stage}"), f"{sys.argv[1]}/{stage}.pt")
    """
    run_python(code, tmp_path, env=env)
    for stage in "123":
        report = rs.reshard(tmp_path / stage, tmp_path / "out" / stage, verify=True)
        assert report.source_layout == f"ZeRO-{stage}, 3 ranks"
        assert os.listdir(tmp_path / "out" / stage) == ["model.safetensors"]
        ours, theirs = (
            load_file(tmp_path / "out" / stage / "model.safetensors"),
            torch.load(tmp_path / f"{stage}.pt"),
        )
        # At stage 1 the script leaves the frozen parameter out.
        assert ours.keys() == {*theirs, "lm_head.weight", "seen", "transformer.wpe.weight"}
        assert all(ours[name].tolist() == x.tolist() for name, x in theirs.items())


def test_a_hub_model_loads_into_its_class():
    import restride.torch as rst

    name = "distilbert/distilgpt2"
    expected = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    model = transformers.AutoModelForCausalLM.from_config(expected.config).eval()
    rst.load(model.state_dict(), name)
    assert torch.equal(model(IDS).logits, expected(IDS).logits)
