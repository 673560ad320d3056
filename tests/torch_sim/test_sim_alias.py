"""Programs that say "cuda" or "xpu"."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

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
        assert f"{y.device} {y.device!r}" == f"{name}:1 device(type='{name}', index=1)"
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


def test_a_saved_file_names_the_alias_and_opens_without_the_simulation():
    file = io.BytesIO()
    with rst.simulate(2, alias="cuda"):
        x = torch.arange(3, device="cuda:1")
        torch.save([x, x.device], file)
        loaded, device = torch.load(io.BytesIO(file.getvalue()))
        assert loaded.device == device == x.device and loaded.tolist() == [0, 1, 2]
    tags = []
    file.seek(0)
    loaded, device = torch.load(file, lambda storage, tag: tags.append(tag) or storage)
    assert (tags, str(device), loaded.tolist()) == (["cuda:1"], "cuda:1", [0, 1, 2])


def test_parameters_stay_the_same_objects_on_the_way_there_and_back(name):
    def train(move):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
        for _ in range(3):
            move(model)(move(torch.arange(5))).square().sum().backward()
            optimizer.step()
            model.cpu()
        assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
        return model.state_dict()

    assert_close(train(lambda x: getattr(x, name)()), train(lambda x: x))
    weight = torch.nn.Parameter(torch.arange(2.0))
    weight.data = weight.data.to(name)
    assert weight.device.type == name and weight.tolist() == [0, 1]


def test_backward_and_custom_ops_may_name_the_device(name):
    @torch.library.custom_op(f"test_alias::shift_on_{name}", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(2, device=name)

    x = torch.ones(2, device=name, requires_grad=True)
    x.register_hook(lambda grad: grad * torch.tensor([2, 3], device=name))
    x.sum().backward()
    assert x.grad.tolist() == [2, 3]
    if not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this PyTorch cannot keep a mode on inside an op")
    assert shift(x.grad).tolist() == [3, 4]


def test_custom_fwd_casts(name):
    class Same(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=name, cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast(name):
        assert Same.apply(torch.ones(2, 2, device=name).half()).dtype == torch.float32


def test_what_means_cuda_by_default_means_the_devices():
    with rst.simulate(2, alias="cuda"):
        assert torch.amp.GradScaler().is_enabled()
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == torch.bfloat16
        with torch.random.fork_rng(devices=[0]):
            drawn = torch.rand(3, device="cuda")
        assert torch.equal(torch.rand(3, device="cuda"), drawn)


@pytest.mark.filterwarnings("error")
def test_cudas_housekeeping_works():
    with rst.simulate(2, alias="cuda"):
        x = torch.ones(1024, device="cuda")
        torch.nn.functional.mse_loss(x, x), torch.nn.functional.smooth_l1_loss(x, x)
        torch.cuda._sleep(10), torch.cuda.ipc_collect(), torch.cuda.reset_max_memory_allocated()
        assert torch.cuda.max_memory_allocated() == 4096 and "4.1 kB" in torch.cuda.memory_summary()
        side = torch.cuda.Stream()
        assert torch.cuda.ExternalStream(side.cuda_stream) == side != torch.cuda.current_stream()


def test_data_parallel_has_the_cpus_gradients(name):
    def gradients(model, x):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()), torch.randn(5, 3)
    expected = gradients(model, x)
    devices = []
    model.register_forward_hook(lambda _, inputs, y: devices.append(y.device.index))
    for given in (x, x.to(name)):
        actual = gradients(torch.nn.DataParallel(model.to(name)), given)
        assert_close(actual, expected, check_device=False)
    assert sorted(devices) == [0, 0, 1, 1]


def test_compiled_code_and_flex_attention_run_uncompiled():
    def attend(bias, x):
        return flex_attention(x, x, x, lambda score, b, h, i, j: score + bias[i, j])

    torch.manual_seed(0)
    bias, x = torch.randn(4, 4, requires_grad=True), torch.randn(1, 2, 4, 8, requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, bias)
    with rst.simulate(1, alias="cuda"):
        actual = torch.compile(attend, fullgraph=True)(bias.cuda(), x.cuda()).cpu()
        assert_close(
            *([y, *torch.autograd.grad(y.square().sum(), (bias, x))] for y in (actual, expected))
        )
        assert list(torch.compile(torch.nn.PReLU()).state_dict()) == ["_orig_mod.weight"]


def test_the_manual_lists_what_an_alias_covers(sim):
    text = (Path(__file__).parents[2] / "docs/reference/checking.md").read_text()
    assert [name for name in torch.sim.__all__ if f"`{name}`" not in text] == []


def test_the_names_are_given_back():
    def surface():
        return [
            torch.cuda.is_available,
            torch.cuda.Stream,
            torch.Stream,
            torch.device.type,
            torch.device.__str__,
            torch.distributed.split_group,
        ]

    before = surface()
    with rst.simulate(2, alias="cuda"):
        assert all(a is not b for a, b in zip(surface(), before, strict=True))
    assert all(a is b for a, b in zip(surface(), before, strict=True))
    with rst.simulate(1):
        assert (
            torch.ones(1, device="sim").device.type == "sim" and str(torch.device("sim")) == "sim"
        )
