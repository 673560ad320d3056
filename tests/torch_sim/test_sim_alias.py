"""Programs that say "cuda" or "xpu"."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import restride.torch as rst


@pytest.fixture(params=["cuda", "xpu"])
def name(request):
    with rst.simulate(2, alias=request.param):
        yield request.param


def test_every_spelling_of_the_device_reaches_it(name):
    x = torch.arange(2)
    made = [
        torch.arange(2, device=f"{name}:1"),
        torch.tensor([0, 1], device=torch.device(name, 1)),
        x.to(f"{name}:1"),
        x.to(device=1),
        getattr(x, name)(1),
        getattr(x, name)(f"{name}:1", non_blocking=True),
        ThreadPoolExecutor().submit(x.to, f"{name}:1").result(),
    ]
    with torch.device(f"{name}:1"):
        made.append(torch.arange(2))
    with getattr(torch, name).device(1):
        made.append(getattr(x, name)())
    for y in made:
        assert y.device == torch.device(f"{name}:1") and y.device.type == name
        assert getattr(y, f"is_{name}") and y.tolist() == [0, 1]


def test_the_module_answers_for_the_devices(name):
    module = getattr(torch, name)
    assert module.is_available() and module.device_count() == 2
    side, done = module.Stream(f"{name}:1"), module.Event()
    with module.stream(side):
        x = torch.ones(256, device=name)
        done.record()
        assert isinstance(module.current_stream(), module.Stream)
    module.current_stream(1).wait_event(done)
    assert x.sum().item() == 256 and module.memory.max_memory_allocated(1) >= 1024
    assert isinstance(side, module.streams.Stream) and torch.Stream in type(side).mro()
    assert module.get_device_properties(f"{name}:1").total_memory == module.mem_get_info(1)[1]


def test_cudas_capability_says_whether_there_is_bfloat16():
    for has_bfloat16, major in ((True, 8), (False, 7)):
        with rst.simulate(1, alias="cuda", has_bfloat16_conversions=has_bfloat16):
            assert torch.cuda.get_device_capability() == (major, 0)
            assert torch.cuda.get_device_properties(0).major == major


def test_training_with_autocast_and_files(name):
    model = getattr(torch.nn.Linear(4, 4), name)()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(name, 4.0)
    before = model.weight.clone()
    with torch.autocast(name):
        y = model(torch.rand(2, 4, device=name, generator=torch.Generator(name)))
    assert y.dtype == torch.float16 and scaler.is_enabled()
    scaler.scale(y.sum()).backward()
    scaler.step(optimizer)
    assert (model.weight < before).all()
    file = io.BytesIO()
    torch.save(before, file)
    file.seek(0)
    assert torch.load(file, map_location=f"{name}:1").device.index == 1


def test_the_manual_lists_what_an_alias_covers(sim):
    text = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    assert [name for name in torch.sim.__all__ if f"`{name}`" not in text] == []


def test_the_names_are_given_back():
    def surface():
        return [torch.cuda.is_available, torch.cuda.Stream, torch.Stream, torch.device.type]

    before = surface()
    with rst.simulate(2, alias="cuda"):
        assert all(a is not b for a, b in zip(surface(), before, strict=True))
    assert all(a is b for a, b in zip(surface(), before, strict=True))
    with rst.simulate(1):
        assert torch.ones(1, device="sim").device.type == "sim"
