"""Training runs that save checkpoints, for torchrun.

usage: training_programs.py NAME FOLDER [DEVICE]
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import restride.torch as rst
from tiny_models import tiny_model

NAME, FOLDER, DEVICE = sys.argv[1], Path(sys.argv[2]), [*sys.argv[3:], "cpu"][0]
SAVES = {
    "restride": lambda state, path: rst.save(state, path, async_op=True).result(),
    "DCP": lambda state, path: dcp.save(state, checkpoint_id=path),
}
LOADS = {"restride": rst.load, "DCP": lambda state, path: dcp.load(state, checkpoint_id=path)}


class Run:
    def __init__(self, model, layers, mesh):
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
        self.model, self.mesh, self.steps = model, mesh, 0
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

    def train(self, steps, batch=12):
        """The losses of batches that do not depend on the number of ranks."""
        losses = []
        for _ in range(steps):
            self.steps += 1
            tokens = torch.randint(64, (batch, 8), generator=torch.manual_seed(self.steps))
            own = tokens.chunk(self.mesh.size())[self.mesh.get_local_rank()].to(DEVICE)
            (loss := self.model(own, labels=own).loss).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            dist.all_reduce(loss := loss.detach())
            losses.append(loss.item() / dist.get_world_size())
        return losses

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer, "steps": self.steps}

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **dicts)
        self.steps = state["steps"]

    def save_with_reference(self):
        state = self.state_dict()
        dcp.save(state, checkpoint_id=FOLDER / "ckpt/step-100")
        whole = {name: x.full_tensor() for name, x in state["model"].items()}
        if dist.get_rank() == 0:
            torch.save(whole, FOLDER / "whole.pt")
        return state


def world():
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


def llama_run():
    model = tiny_model("Llama").to(DEVICE)
    return Run(model, model.model.layers, world())


def gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    run = Run(model, model.transformer.h, world())
    run.train(1, batch=2)
    run.save_with_reference()


def llama_with_tp():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model = tiny_model("Llama")
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], plan)
    run = Run(model, model.model.layers, mesh["dp"])
    run.train(2)
    state = run.save_with_reference()
    rst.save(state, FOLDER / "ours")
    (FOLDER / "verl").mkdir(exist_ok=True)
    torch.save(state["model"], FOLDER / f"verl/model_world_size_4_rank_{dist.get_rank()}.pt")
    model.config.save_pretrained(FOLDER / "config")


def stop():
    run = llama_run()
    run.train(3)
    for name, save in SAVES.items():
        save({"run": run}, FOLDER / name)
    report({"unbroken": run.train(3)})


def resume():
    losses = {}
    for saver in SAVES:
        for loader, load in LOADS.items():
            load({"run": (run := llama_run())}, FOLDER / saver)
            losses[f"{saver} to {loader}"] = run.train(3)
    report(losses)


def report(losses):
    if dist.get_rank() == 0:
        (FOLDER / f"{NAME}.json").write_text(json.dumps(losses))


def zero():
    import deepspeed

    for stage in (1, 2, 3):
        sizes = {"vocab_size": 51, "n_embd": 14, "n_layer": 2, "n_head": 2, "n_positions": 11}
        torch.manual_seed(stage)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        model.transformer.wpe.weight.requires_grad_(False)
        model.register_buffer("seen", torch.arange(5))
        trained = [x for x in model.parameters() if x.requires_grad]
        groups = [{"params": [x for x in trained if x.ndim == ndim]} for ndim in (1, 2)]
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        config["zero_optimization"] = {"stage": stage, "sub_group_size": 500}
        optimizer = torch.optim.AdamW(groups)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        tokens = torch.randint(51, (1, 8))
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        engine.save_checkpoint(FOLDER / str(stage))


dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
if DEVICE == "cuda":
    torch.cuda.set_device(dist.get_rank())
globals()[NAME]()
dist.destroy_process_group()
