"""What a receiver gets: every bit, in any sharding, dtype and naming, by every transport."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file, save

import restride as rs
import restride.torch as rst
import sync_programs as programs
from helpers import assert_same_bits, distinct, iota
from model_zoo import tiny_model
from on_devices import CUDA, hostile_devices
from processes import on_all
from quantized_files import wide_model
from sync_programs import TOKEN, in_background, start_trainers, sync, sync_here, transports_of
from sync_programs import way as way

FP8_FOR_VLLM = {"format": "vllm", "quantize": "fp8"}


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def resharded(source, folder, layout, **options):
    """What each rank's file holds after `restride reshard`, with floats as a server has them."""
    rs.reshard(source, folder, layout, **options)
    files = sorted(folder.glob("*.safetensors"))
    return [
        {
            k: x.bfloat16() if x.dtype == torch.float32 and "scale" not in k else x
            for k, x in own.items()
        }
        for own in map(load_file, files)
    ]


def blank(tensors, device="cpu"):
    return {
        k: torch.ones_like(x, dtype=torch.float32, device=device).to(x.dtype)
        for k, x in tensors.items()
    }


def assert_state(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        assert_same_bits(tensor.cpu(), expected[name].cpu())


def test_versions_arrive_whole_by_the_expected_transport(way):
    servers = [way.server(), way.server()]
    trainers = way.trainers(receivers=2)
    assert [sync(trainers, servers) for _ in range(3)] == [1, 2, 3]
    assert transports_of(servers[1]) == way.name.partition(",")[0]


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8"}], ids=["cast", "quantized"])
def test_a_server_that_would_wait_converts_some_chunks_itself(start, tmp_path, options):
    """Each rank has more chunks than slots, and no block is shared between the ranks."""
    shapes = {"layers.0.up_proj.weight": (5120, 4200), "layers.1.up_proj.weight": (2560, 200)}
    trainers, server = start_trainers(start, tmp_path / "store", 2), start()
    on_all(trainers, programs.shard_noise, shapes, tmp_path / "w", tmp_path / "saved")
    (expected,) = resharded(tmp_path / "saved", tmp_path / "out", "full", **options)
    server(programs.open_server_for, save(expected), tmp_path / "w", options)
    transports = set()
    for _ in range(5):
        server.begin(programs.take_into_zeros)
        on_all(trainers, lambda me: me.sender.send(30))
        transports.add(server.result())
    assert "shared memory, single copy" in transports


def test_a_fused_fp8_server_gets_the_bits_of_saving_and_resharding(way, tmp_path):
    """Three ranks cut the rows within blocks."""
    model = wide_model(dtype=torch.float32, intermediate_size=1024, vocab_size=300)
    model.config.save_pretrained(tmp_path / "config")
    trainers = way.ranks(3)
    on_all(
        trainers,
        programs.shard_model,
        model.state_dict(),
        way.device,
        way.address,
        tmp_path / "saved",
    )
    options = FP8_FOR_VLLM | {"config": tmp_path / "config"}
    expected = resharded(tmp_path / "saved", tmp_path / "out", "tp=2", **options)
    assert expected[1]["model.layers.1.self_attn.qkv_proj.weight"].dtype == torch.float8_e4m3fn
    servers = [way.start(1), way.start(1)]
    for rank, server in enumerate(servers):
        where = options | {"layout": "tp=2", "rank": rank}
        server.begin(
            programs.serve_rank, save(blank(expected[rank])), way.device, way.address, where
        )
    assert on_all(trainers, lambda me: me.sender.send(30)) == [1, 1, 1]
    for server, own in zip(servers, expected, strict=True):
        assert_state(load(server.result()), own)


@pytest.mark.parametrize(
    ("model_type", "layout", "options"),
    [
        ("llama", "pp=2,tp=2", {}),
        ("gpt2", "tp=2", {}),
        ("qwen2", "tp=4", {"format": "vllm"}),
        ("mixtral", "ep=2,tp=2", {}),
        ("qwen3_moe", "tp=2", {"format": "vllm"}),
        ("llama", "fsdp=3", {"quantize": "fp8"}),
        ("qwen3_moe", "full", FP8_FOR_VLLM),
    ],
)
def test_a_model_needs_no_config_at_the_servers(tmp_path, device, model_type, layout, options):
    is_wide = "quantize" in options
    model = wide_model(model_type, torch.float32) if is_wide else tiny_model(model_type)
    rst.save(model.state_dict(), tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "config")
    out, config = tmp_path / "out", tmp_path / "config"
    expected = resharded(tmp_path / "saved", out, layout, config=config, **options)
    states = [blank(own, device) for own in expected]
    receivers = [
        rst.WeightReceiver(state, tmp_path / "weights", layout=layout, rank=rank, **options)
        for rank, state in enumerate(states)
    ]
    sync_here(rst.WeightSender(model.to(device), tmp_path / "weights", len(states)), *receivers)
    for state, own in zip(states, expected, strict=True):
        assert_state(state, own)


def test_a_trainer_may_have_stages_fsdp2_tp_and_experts(start, tmp_path):
    shapes = {"up.weight": (12, 10), "up.bias": (12,), "down.weight": (10, 12), "down.bias": (10,)}
    shapes = {
        f"stage{i}.{k}": s for i in (0, 1) for k, s in (shapes | {"experts": (4, 3, 5)}).items()
    }
    weights = {k: distinct(*shape, start=1000 * i) for i, (k, shape) in enumerate(shapes.items())}
    state = blank(weights)
    receiving = in_background(
        rst.WeightReceiver(state, tmp_path / "weights", select="model").receive, 100
    )
    on_all(
        start_trainers(start, tmp_path / "store", 8),
        programs.hold_a_stage,
        weights,
        tmp_path / "weights",
    )
    assert receiving.result() == 1
    assert_state(state, weights)


def test_rules_rename_and_transpose_into_strided_tensors(start, tmp_path):
    rules = {"rules": [{"transpose": "rows"}, {"rename": "columns", "to": "other"}]}
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    trainers = start_trainers(start, tmp_path / "store", 2)
    on_all(trainers, programs.open_trainer, tmp_path / "weights", 1)
    guarded = torch.zeros(700, 2050, 2)
    state = {"rows": torch.zeros(1024, 1501), "other": guarded[..., 1]}
    receiver = rst.WeightReceiver(state, tmp_path / "weights", TOKEN, rules=tmp_path / "rules.json")
    receiving = in_background(receiver.receive, 30)
    on_all(trainers, programs.step)
    assert receiving.result() == 1 and not guarded[..., 0].any()
    assert_state(
        state, {"rows": programs.values_of("rows", 1).T, "other": programs.values_of("columns", 1)}
    )


PLACEMENTS = st.sampled_from([rs.Replicate(), rs.Shard(0), rs.Shard(1), rs.StridedShard(0, 2)])


@settings(max_examples=25)
@given(st.lists(PLACEMENTS, min_size=4, max_size=4), st.integers(1, 20), st.booleans())
def test_dist_tensors_go_from_any_sharding_to_any_other(
    devices, tmp_path, placements, rows, shares
):
    x = iota(rows, 7)
    meshes = [rs.Mesh(own, (2, 2)) for own in (devices[:4], devices[:4] if shares else devices[4:])]
    source = rs.distribute(x, meshes[0], placements[:2])
    target = rs.distribute(np.zeros_like(x, np.float64), meshes[1], placements[2:])
    with rs.WeightSender({"x": source}, tmp_path / "weights") as sender:
        sync_here(sender, rs.WeightReceiver({"x": target}, tmp_path / "weights"))
    expected = rs.distribute(x.astype(np.float64), meshes[1], placements[2:])
    for own, other in zip(target.local(), expected.local(), strict=True):
        assert_same_bits(rs.asarray(own).numpy(), rs.asarray(other).numpy())


def test_the_ranks_of_a_group_send_numpy_arrays(tmp_path):
    state = {"x": np.zeros((9, 4), np.float16), "plain": np.zeros(3, np.float32)}
    address, whole, plain = tmp_path / "weights", iota(9, 4), iota(3)

    def send(g):
        x = rs.distribute(whole, rs.Mesh(g), [rs.Shard(1)])
        return rs.WeightSender({"x": x, "plain": plain}, address).send(30)

    receiving = in_background(rs.WeightReceiver(state, address).receive, 30)
    assert rs.spawn(send, 3) == [1, 1, 1] and receiving.result() == 1
    assert_same_bits(state["x"], whole.astype(np.float16))
    assert_same_bits(state["plain"], plain)


def test_blocks_that_many_ranks_share_go_in_bounded_waves(tmp_path, device):
    name, weight = (
        "layers.0.up_proj.weight",
        torch.randn(2000, 4200, generator=torch.manual_seed(0)),
    )
    rst.save({name: weight}, tmp_path / "saved")
    (expected,) = resharded(tmp_path / "saved", tmp_path / "out", "full", quantize="fp8")
    mesh = rs.Mesh(["cpu" if device == "cpu" else "cuda:0"] * 21)
    sender = rs.WeightSender({name: rs.distribute(weight, mesh, [rs.Shard(0)])}, tmp_path / "w")
    state = blank(expected, device)
    sync_here(sender, rst.WeightReceiver(state, tmp_path / "w", quantize="fp8"))
    assert_state(state, expected)


def test_tensors_that_have_been_reallocated_are_noticed(way):
    trainers, server = way.trainers(receivers=1), way.server()
    sync(trainers, [server])
    for how in ("resized", "replaced", "data", "resized"):
        on_all(trainers, programs.reallocate, how)
        sync(trainers, [server])
    server(lambda me: me.state.update(columns=torch.zeros_like(me.state["columns"])))
    assert sync(trainers, [server]) == 6


class Doubled:
    """Its state dict has tensors of its own making."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"twice": self.value * 2}

    def load_state_dict(self, state):
        self.value = state["twice"] / 2


def test_modules_and_other_stateful_objects_are_followed(tmp_path):
    trained, served = (
        {"model": torch.nn.Linear(3, 2), "more": Doubled(distinct(4))} for _ in range(2)
    )
    for keys in (["model"], ["model", "more"]):
        with rst.WeightSender({k: trained[k] for k in keys}, tmp_path / "w") as sender:
            receiver = rst.WeightReceiver({k: served[k] for k in keys}, tmp_path / "w")
            for number in range(3):
                trained["model"].weight = torch.nn.Parameter(distinct(2, 3, start=number))
                trained["more"].value += 1
                served["model"].bias.data = torch.zeros(2)
                sync_here(sender, receiver)
                assert_state(served["model"].state_dict(), trained["model"].state_dict())
    assert_same_bits(served["more"].value, distinct(4, start=6))


def test_ddp_and_torch_compile_change_no_name(start, tmp_path):
    def send_wrapped(me):
        model = torch.nn.Sequential(torch.compile(torch.nn.Linear(3, 2, False), backend="eager"))
        model[0].weight.data = distinct(2, 3)
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        rst.WeightSender({"model": model}, tmp_path / "w").send(30)

    state = {"model.0.weight": torch.zeros(2, 3)}
    receiving = in_background(rst.WeightReceiver(state, tmp_path / "w").receive, 60)
    on_all(start_trainers(start, tmp_path / "store", 1), send_wrapped)
    assert receiving.result() == 1 and torch.equal(state["model.0.weight"], distinct(2, 3))


def test_a_tied_server_takes_either_name_and_autograd_notices_the_write(tmp_path):
    served = torch.nn.Sequential(torch.nn.Linear(3, 3, False), torch.nn.Linear(3, 3, False))
    served[1].weight = served[0].weight
    loss = served(torch.ones(3)).sum()
    sender = rst.WeightSender({"0.weight": distinct(3, 3)}, tmp_path / "w")
    sync_here(sender, rst.WeightReceiver(served, tmp_path / "w"))
    assert_same_bits(served[1].weight.detach(), distinct(3, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_all_that_does_not_fit_is_listed_and_nothing_is_written(tmp_path):
    sent = {name: distinct(4, 2) for name in ("good", "wide", "codes", "model.Head")}
    sender = rst.WeightSender(sent, tmp_path / "w")
    state = {"good": torch.zeros(4, 2), "wide": torch.zeros(4, 3), "Head": torch.zeros(4, 2)}
    state |= {"codes": torch.zeros(4, 2, dtype=torch.float8_e4m3fn)}
    state |= {f"absent{i}": torch.zeros(1) for i in range(200)}
    with pytest.raises(ValueError, match="receive: 203 tensors do not fit") as refusal:
        rst.WeightReceiver(state, tmp_path / "w").receive(10)
    for part in (
        "lacks 'absent199'",
        "'wide' has shape (4, 3)",
        "it has 'model.Head'",
        "needs scales",
    ):
        assert part in str(refusal.value)
    assert not state["good"].any()
    with pytest.raises(rs.TimeoutError, match=r"0 of 1 receivers.*203 tensors do not fit"):
        sender.send(0.5)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (torch.nan, torch.float8_e4m3fn, "inf or NaN"),
        (torch.inf, torch.float8_e4m3fn, "inf or NaN"),
        (7e4, torch.float16, "inf as float16"),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_an_error(tmp_path, device, value, dtype, message):
    name, weight = "layers.0.up_proj.weight", torch.ones(384, 256, device=device)
    state, where = {name: weight.to(dtype)}, {}
    if dtype != torch.float16:
        state[name + "_scale_inv"], where = torch.zeros(3, 2, device=device), {"quantize": "fp8"}
    sender = rst.WeightSender({name: weight}, tmp_path / "w")
    receiver = rst.WeightReceiver(state, tmp_path / "w", **where)
    weight[300, 200] = value
    with pytest.raises(ValueError, match=f"up_proj.*{message}"):
        sync_here(sender, receiver)
    weight[300, 200] = 1
    assert sync_here(sender, receiver) == 2


def test_a_sender_refuses_a_state_that_has_become_another(tmp_path):
    state = {"w": distinct(4)}
    sender = rst.WeightSender(state, tmp_path / "w", receivers=0)
    state["w"] = distinct(5)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"send: the state had 'w' as float32 \(4,\).*\(5,\)"):
            sender.send()
    state["w"] = distinct(4)
    assert sender.send() == 1


def test_reads_are_spread_over_the_replicas(start, tmp_path):
    def send_own_rank(me):
        state = {f"w{i}": torch.full((4,), float(me.rank)) for i in range(30)}
        rst.WeightSender(state, tmp_path / "w").send(30)

    state = {f"w{i}": torch.zeros(4) for i in range(30)}
    receiving = in_background(rst.WeightReceiver(state, tmp_path / "w").receive, 30)
    on_all(start_trainers(start, tmp_path / "store", 3), send_own_rank)
    assert receiving.result() == 1
    assert sorted(int(own[0]) for own in state.values()) == [0] * 10 + [1] * 10 + [2] * 10


@pytest.mark.parametrize("transport", ["shared memory", "Gloo"])
def test_streams_are_in_order_under_the_checker(request, start, tmp_path, transport):
    way = programs.Way(transport, request, start, tmp_path)
    server = way.start(1)
    server.begin(programs.serve_on_sim, way.address)
    way.start(0)(programs.train_on_sim, way.address)
    assert server.result() == ([[1], [2], [3]], transport)


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_the_checker_finds_work_on_a_stream_that_the_sync_cannot_know(tmp_path, side):
    with pytest.raises(rs.RaceError), hostile_devices("all", 1) as (device,):
        state = {own: rs.zeros((8,), "float32", device=device) for own in ("sender", "receiver")}
        rs.synchronize(device)
        with rs.Stream(device):
            state[side].fill_(1)
        with rs.WeightSender({"x": state["sender"]}, tmp_path / "w") as sender:
            sync_here(sender, rs.WeightReceiver({"x": state["receiver"]}, tmp_path / "w"))


@pytest.mark.cuda
def test_a_graph_sees_each_version_and_the_trainers_stream_is_waited_for(start, tmp_path):
    def train_slowly(me):
        weight = torch.zeros(512, 512, device="cuda")
        sender = rst.WeightSender({"w": weight}, tmp_path / "w")
        with torch.cuda.stream(torch.cuda.Stream()):
            for version in (1, 2, 3):
                torch.cuda._sleep(400_000_000)
                weight.fill_(version)
                sender.send(30)

    def replay(me):
        weight, graph = torch.zeros(512, 512, device="cuda"), torch.cuda.CUDAGraph()
        receiver = rst.WeightReceiver({"w": weight}, tmp_path / "w")
        with torch.cuda.graph(graph):
            total = weight.sum()
        return [(receiver.receive(30), graph.replay(), total.item() / 512**2)[2] for _ in range(3)]

    server = start()
    server.begin(replay)
    start()(train_slowly)
    assert server.result() == [1, 2, 3]
