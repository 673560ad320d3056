"""Autograd, optimizers, autocast, checkpointing and files."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import restride as rs
import restride.torch as rst
from restride._bench.transformer import trainer

SPLIT = ["sim:0", "sim:1"]


def losses(devices, steps=6, **options):
    step = trainer(devices, 32, 4, 16, **options)
    return [step() for _ in range(steps)]


@pytest.mark.parametrize(("peer_access", "seed"), [("all", 0), ("none", 0), ("all", 3)])
def test_a_transformer_on_two_devices_trains_to_the_cpus_losses(peer_access, seed):
    expected = losses(["cpu", "cpu"])
    assert expected[-1] < expected[0] - 0.1
    with rst.simulate(2, peer_access, seed):
        assert losses(SPLIT) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_draws_the_same_dropout_again(sim, reentrant):
    expected = losses(SPLIT, dropout=0.3)
    assert expected != losses(SPLIT)
    assert losses(SPLIT, dropout=0.3, reentrant=reentrant) == expected


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adam, {"foreach": False}),
        (torch.optim.Adam, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {}),
    ],
)
def test_optimizers_take_the_cpus_steps(sim, kind, options):
    def train(device):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3), nn.GELU())
        x = torch.randn(4, 2, 5).to(device)
        optimizer = kind(model.to(device).parameters(), lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model.cpu().state_dict()

    assert_close(train("sim:1"), train("cpu"))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_match_the_cpus(sim, kind):
    def gradients(layer, x):
        return torch.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))

    torch.manual_seed(0)
    layer, x = kind(3, 4, 2), torch.randn(5, 2, 3)
    ours = gradients(copy.deepcopy(layer).to("sim:1"), x.to("sim:1"))
    assert_close(ours, gradients(layer, x), check_device=False)


def test_backward_follows_the_forwards_streams(sim):
    x = torch.arange(4.0, device="sim:0", requires_grad=True)
    side = torch.Stream("sim:0")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        y = x.square()
    torch.accelerator.current_stream().wait_stream(side)
    y.record_stream(torch.accelerator.current_stream())
    (y.to("sim:1") * 3).sum().backward()
    assert x.grad.tolist() == [0, 6, 12, 18]


def test_autocast_casts_as_on_a_gpu(sim):
    x = torch.rand(4, 4, device="sim:1")
    with torch.autocast("sim"):
        product = x @ x
        assert product.dtype == torch.float16
        assert product.softmax(0).dtype == product.exp().dtype == torch.float32
        assert torch.addcmul(product, x, product).dtype == torch.float32
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(x, x)
    assert_close(product.cpu(), x.cpu().half() @ x.cpu().half())
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16


def test_the_scaler_skips_a_step_that_overflows(sim):
    weight = torch.ones(2, 2, device="sim:1", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.25), torch.amp.GradScaler("sim", 2.0**16)
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("sim"):
            loss = (torch.eye(2, device="sim:1") @ weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight[0, 0].item(), scaler.get_scale()))
    assert seen == [(1, 2**15), (0.75, 2**15)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_its_batches(sim, workers):
    data = torch.arange(12.0).view(6, 2)
    batches = torch.utils.data.DataLoader(data, 2, num_workers=workers, pin_memory=True)
    uploads = [(batch.is_pinned(), batch.to("sim:1", non_blocking=True)) for batch in batches]
    assert all(pinned for pinned, _ in uploads)
    assert torch.equal(torch.cat([x for _, x in uploads]).cpu(), data)


def test_files_keep_devices_dtypes_and_sharing(sim):
    x = torch.arange(6, device="sim:1").view(2, 3)
    saved = [x, x[1], torch.ones(0, device="sim:0"), torch.ones(2, device="sim:0").bfloat16()]
    file = io.BytesIO()
    torch.save(saved, file)

    def load(**options):
        return torch.load(io.BytesIO(file.getvalue()), **options)

    loaded = load()
    assert_close(loaded, saved)
    loaded[1].zero_()
    assert loaded[0].tolist() == [[0, 1, 2], [0, 0, 0]]
    for place in ("cpu", "sim:0"):
        assert_close(load(map_location=place), [tensor.to(place) for tensor in saved])


@pytest.mark.parametrize(
    "save",
    [lambda x: torch.save(x, io.BytesIO()), pickle.dumps, safetensors.torch.save],
    ids=["torch", "pickle", "safetensors"],
)
def test_saving_a_download_reads_it(save):
    with pytest.raises(rs.RaceError, match="'save' reads 16 bytes"), rst.simulate(1) as simulation:
        x = torch.ones(4, device="sim")
        early = x.to("cpu", non_blocking=True)
        torch.accelerator.synchronize()
        save({"x": early})
        is_clean = simulation.races == []
        save({"x": x.to("cpu", non_blocking=True)})
    assert is_clean and "test_sim_training.py" in simulation.races[0]
