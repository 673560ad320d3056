"""Faults that users of other systems reported, in plain PyTorch, and their corrected twins."""

import inspect
import re

import pytest
import torch

import restride as rs
import restride.torch as rst

# Each takes the name of a fix, or None. The lines that race are marked.
FAULTS = {}


def fault(kind, *fixes):
    def note(program):
        FAULTS[program] = (kind, fixes)
        return program

    return note


def ready(device="sim:0"):
    x = torch.arange(8.0).to(device)
    torch.accelerator.synchronize(device)
    return x


def current(index=0):
    return torch.accelerator.current_stream(index)


@fault("read after write", "wait")
def a_reduction_waits_for_one_of_two_producers(fix):
    producer, reducer = torch.Stream("sim:0"), torch.Stream("sim:0")
    bucket = torch.empty(8, device="sim:0")
    producer.wait_stream(current())
    bucket[:4].fill_(1)
    with producer:
        bucket[4:].fill_(2)  # first
    reducer.wait_stream(current())
    if fix:
        reducer.wait_stream(producer)
    with reducer:
        return bucket.sum().item() == 12  # second


@fault("host access with work in flight", "event", "poll", "stream", "device")
def the_host_reads_a_download_too_early(fix):
    host = ready().to("cpu", non_blocking=True)  # first
    done = current().record_event()
    if fix == "event":
        done.synchronize()
    while fix == "poll" and not done.query():
        pass
    if fix == "stream":
        current().synchronize()
    if fix == "device":
        torch.accelerator.synchronize()
    return host.sum().item() == 28  # second


@fault("host access with work in flight", "wait")
def the_host_exports_a_download_too_early(fix):
    host = ready().to("cpu", non_blocking=True)  # first
    if fix:
        current().synchronize()
    return host.numpy()[7] == 7  # second


@fault("host access with work in flight", "wait")
def the_host_indexes_a_download_too_early(fix):
    host = ready().to("cpu", non_blocking=True)  # first
    last = host[7]
    if fix:
        current().synchronize()
    return last.item() == 7  # second


@fault("host access with work in flight", "wait", "pageable")
def the_host_rewrites_the_source_of_an_upload(fix):
    host = torch.ones(8, pin_memory=fix != "pageable")
    x = host.to("sim:0", non_blocking=True)  # first
    if fix == "wait":
        current().record_event().synchronize()
    host.fill_(2)  # second
    return x.sum().item() == 8


@fault("host access with work in flight", "wait")
def the_halves_of_a_staged_copy_are_unordered(fix):
    x, host, stage = ready(), torch.zeros(8), torch.empty(8, pin_memory=True)
    host.copy_(x, non_blocking=True)  # first
    if fix:
        current().synchronize()
    stage.copy_(host)  # second
    return stage.to("sim:1", non_blocking=True).sum().item() == 28


@fault("memory reused while in use", "record_stream", "wait")
def a_tensor_is_freed_while_a_side_stream_reads_it(fix):
    side, host = torch.Stream("sim:0"), torch.empty(8, pin_memory=True)
    x = torch.ones(8, device="sim:0")
    side.wait_stream(current())
    with side:
        host.copy_(x, non_blocking=True)  # first
    if fix == "record_stream":
        x.record_stream(side)
    del x
    if fix == "wait":
        current().wait_stream(side)
    torch.full((8,), 2.0, device="sim:0")  # second
    torch.accelerator.synchronize()
    return host.sum().item() == 8


@fault("memory reused while in use", "record_stream")
def a_storage_is_emptied_while_a_side_stream_reads_it(fix):
    side, x = torch.Stream("sim:0"), ready()
    with side:
        y = x.sin()  # first
    if fix:
        x.record_stream(side)
    x.untyped_storage().resize_(0)
    torch.full((8,), 2.0, device="sim:0")  # second
    torch.accelerator.synchronize()
    return torch.equal(y.cpu(), torch.arange(8.0).sin())


@fault("memory reused while in use", "wait")
def a_fresh_block_is_still_busy(fix):
    x, side = ready("sim:1"), torch.Stream("sim:1")
    x.exp()  # first
    y = torch.empty(8, device="sim:1")
    if fix:
        side.wait_stream(current(1))
    with side:
        y.copy_(x)  # second
    current(1).wait_stream(side)
    return y.sum().item() == 28


@fault("read after write", "guard")
def the_current_device_is_not_the_tensors(fix):
    side = torch.Stream("sim:1")
    x = ready("sim:1").exp()  # first
    with torch.accelerator.device_index(1 if fix else None):
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        return x.log().round().sum().item() == 28  # second


@fault("read after write", "current")
def an_op_goes_to_another_stream_than_the_current(fix):
    pool, default = torch.Stream("sim:0"), current()
    with torch.Stream("sim:0") as own:
        x = torch.ones(8, device="sim:0")  # first
        with own if fix else pool:
            y = x.cumsum(0)  # second
        default.wait_stream(pool)
        default.wait_stream(own)
    return y[-1].item() == 8


@fault("write after read", "wait")
def a_library_op_reads_what_a_side_stream_overwrites(fix):
    side, x = torch.Stream("sim:0"), ready()
    y = torch.nn.functional.layer_norm(x, [8])  # first
    if fix:
        side.wait_stream(current())
    with side:
        x.view(2, 4)[:, 1].zero_()  # second
    torch.accelerator.synchronize()
    return y[1].item() < y[2].item()


@fault("read after write", "wait")
def a_side_stream_reads_a_gradient(fix):
    side, x = torch.Stream("sim:0"), ready().requires_grad_()
    x.square().sum().backward()  # first
    if fix:
        side.wait_stream(current())
    with side:
        return x.grad.sum().item() == 56  # second


def marked_line(program, mark):
    lines, start = inspect.getsourcelines(program)
    return start + next(i for i, line in enumerate(lines) if line.endswith(f"# {mark}\n"))


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_fault_is_reported_with_the_programs_lines(program):
    with pytest.raises(rs.RaceError), rst.simulate(devices=2) as simulation:
        program(None)
    report = simulation.races[0]
    assert report.startswith(FAULTS[program][0])
    for mark in ("first", "second"):
        line = f"{__file__}:{marked_line(program, mark)}"
        assert re.search(rf"^  {mark}:.* at {re.escape(line)}\b", report, re.M), report


@pytest.mark.parametrize("peer_access", ["all", "none"])
@pytest.mark.parametrize(
    ("program", "fix"),
    [
        pytest.param(program, fix, id=f"{program.__name__}-{fix}")
        for program, (_, fixes) in FAULTS.items()
        for fix in fixes
    ],
)
def test_a_twin_is_silent_and_right(program, fix, peer_access):
    with rst.simulate(devices=2, peer_access=peer_access):
        assert program(fix)


def test_a_result_may_be_dropped_under_a_peers_write(sim):
    x = ready()
    x.to("sim:1")
    torch.accelerator.empty_cache()
    assert torch.sim.memory_reserved(1) == 0
    assert x.to("sim:1").tolist() == list(range(8))


def test_one_stream_may_download_and_upload_one_buffer(sim):
    host = ready().to("cpu", non_blocking=True)
    assert host.to("sim:0", non_blocking=True).tolist() == list(range(8))


def test_record_stream_and_empty_tensors_touch_nothing(sim):
    side = torch.Stream("sim:0")
    x, none = torch.ones(8, device="sim:0"), torch.ones(0, device="sim:0")
    with side:
        x.record_stream(side)
        none.sin_().add_(1)
    assert x.sum().item() == 8


def test_one_stream_may_reuse_memory_with_work_pending(sim):
    x = ready()
    total = sum((x + i).sum() for i in range(5))
    assert total.item() == 5 * 28 + 80


def test_two_streams_may_write_interleaved_views(sim):
    x = ready()
    with torch.Stream("sim:0"):
        x[::2].neg_()
    x[1::2].sign_()
    torch.accelerator.synchronize()
    assert x.tolist() == [0, 1, -2, 1, -4, 1, -6, 1]


def test_a_pinned_source_may_be_freed_during_its_upload(sim):
    xs = [torch.full((8,), i).pin_memory().to("sim:1", non_blocking=True) for i in range(4)]
    assert [x.tolist() for x in xs] == [[i] * 8 for i in range(4)]
