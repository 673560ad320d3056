"""Ordering bugs that users of other systems reported. With `fixed`, each is its corrected twin."""

import contextlib
import inspect
import json
import re
import time

import numpy as np
import pytest

import restride as rs
from helpers import run_python

HOST = "host access with work in flight"
REUSE = "memory reused while in use"


def on(index, value=None):
    x = rs.empty(8, device=f"sim:{index}")
    return x if value is None else x.fill_(value)


def assign(x, y):
    y[...] = x


def one_of_two_producers_is_not_waited_for(fixed):
    """deepspeedai/DeepSpeed#8061"""
    main, s, t = rs.current_stream(), rs.Stream(), rs.Stream()
    bucket = on(0)
    t.wait_stream(main)
    bucket[:4] = 1
    with t:
        bucket[4:] = 1
    s.wait_stream(main)
    if fixed:
        s.wait_stream(t)
    with s:
        return bucket.numpy()


def the_host_reads_too_early(fixed):
    """pytorch/pytorch#127612"""
    host = on(0, 1).to("cpu", non_blocking=True)
    done = rs.current_stream().record_event()
    done.query()
    if fixed == 1:
        done.synchronize()
    while fixed == 2 and not done.query():
        pass
    return host.numpy().copy()


def the_host_rewrites_a_pinned_source(fixed):
    """vllm-project/vllm#25279"""
    host = rs.empty(8, pinned=fixed != 2).fill_(1)
    x = host.to("sim:0", non_blocking=True)
    if fixed == 1:
        rs.current_stream().record_event().synchronize()
    host.fill_(2)
    return x.numpy()


def the_host_rewrites_it_through_numpy(fixed):
    host = rs.empty(8, pinned=fixed != 2).fill_(1).numpy()
    x = on(0).copy_(host, non_blocking=True)
    if fixed == 1:
        rs.synchronize()
    host[5] = 2
    return x.numpy()


def the_halves_of_a_staged_copy_are_unordered(fixed):
    """intel/torchlib-xpu#140"""
    pageable = np.zeros(8, np.float32)
    rs.copy(pageable, on(0, 1), non_blocking=True)
    if fixed:
        rs.current_stream().synchronize()
    stage = rs.empty(8, pinned=True).copy_(pageable)
    return stage.to("sim:1", non_blocking=True).numpy()


def freed_while_a_side_stream_reads(fixed):
    """meta-pytorch/torchrec#4231"""
    main, s = rs.current_stream(), rs.Stream()
    x = on(0, 1)
    s.wait_stream(main)
    with s:
        host = x.to("cpu", non_blocking=True)
    if fixed == 1:
        x.record_stream(s)
    del x
    if fixed == 2:
        main.wait_stream(s)
    on(0, 2)
    s.synchronize()
    return host.numpy()


def a_fresh_block_is_still_busy(fixed):
    """pytorch/pytorch#15568"""
    x, s, main = on(0, 1), rs.Stream(), rs.current_stream("sim:1")
    rs.synchronize()
    on(1, 2)
    y = on(1)
    if fixed:
        s.wait_stream(main)
    s.launch(assign, [x], [y])
    s.synchronize()
    main.wait_stream(s)
    return y.numpy()


def there_is_no_device_guard(fixed):
    """pytorch/pytorch#76586"""
    x, y = on(1, 1), on(1)
    with rs.device(x.device if fixed else None):
        rs.current_stream().launch(assign, [x], [y])
    return y.numpy()


def the_launch_is_not_on_the_current_stream(fixed):
    """vllm-project/vllm#13632"""
    with rs.Stream():
        x, y = on(0, 1), on(0)
        (rs.current_stream() if fixed else rs.Stream()).launch(assign, [x], [y])
        return y.numpy()


# The sequence, its report, and how many twins it has.
CASES = [
    (one_of_two_producers_is_not_waited_for, "read after write", 1),
    (the_host_reads_too_early, HOST, 2),
    (the_host_rewrites_a_pinned_source, HOST, 2),
    (the_host_rewrites_it_through_numpy, HOST, 2),
    (the_halves_of_a_staged_copy_are_unordered, HOST, 1),
    (freed_while_a_side_stream_reads, REUSE, 2),
    (a_fresh_block_is_still_busy, REUSE, 1),
    (there_is_no_device_guard, "launch on the wrong device", 1),
    (the_launch_is_not_on_the_current_stream, "read after write", 1),
]
NAMES = [case[0].__name__ for case in CASES]


@pytest.mark.parametrize(("sequence", "kind", "twins"), CASES, ids=NAMES)
def test_the_bug_is_reported_and_its_twins_are_not(sequence, kind, twins):
    lines, first = inspect.getsourcelines(sequence)
    reports = set()
    for seed, max_delay in [(seed, 100) for seed in range(10)] + [(0, 0)] * 5:
        with (
            pytest.raises(rs.RaceError, match=kind) as caught,
            rs.simulate(2, seed=seed, max_delay=max_delay),
        ):
            sequence(0)
        reports.add(str(caught.value))
        for twin in range(1, twins + 1):
            with rs.simulate(2, seed=seed, max_delay=max_delay):
                assert sequence(twin).tolist() == [1] * 8
    (report,) = reports
    assert any(
        first < int(n) < first + len(lines) for n in re.findall(r"test_races.py:(\d+)", report)
    )


@pytest.mark.parametrize("sequence", [case[0] for case in CASES], ids=NAMES)
def test_the_bug_gives_wrong_data_and_a_seed_replays_it(sequence):
    def run(seed):
        with rs.simulate(2, seed=seed, check=False, max_delay=100):
            return sequence(0).tobytes()

    results = [run(seed) for seed in range(20)]
    assert results == [run(seed) for seed in range(20)]
    assert results[0] != np.ones(8, np.float32).tobytes()


def test_seeds_give_different_orders():
    def order(seed):
        ran = []
        with rs.simulate(seed=seed, max_delay=100):
            for i, stream in enumerate([rs.Stream() for _ in range(3)] * 3):
                stream.launch(lambda i=i: ran.append(i))
        assert all(ran.index(i) < ran.index(i + 3) for i in range(6))
        return tuple(ran)

    assert order(0) == (2, 5, 8, 1, 4, 7, 0, 3, 6)
    assert order(7) == order(7)
    assert len({order(seed) for seed in range(20)}) > 5


@pytest.mark.parametrize("joined", [False, True])
def test_memory_is_not_released_under_a_peers_write(joined):
    """pytorch/pytorch#196257. Without the join, emptying the cache cannot know of the write."""
    expected = (
        contextlib.nullcontext() if joined else pytest.raises(rs.RaceError, match="empty_cache")
    )
    with expected, rs.simulate(2):
        x, y = on(0, 1), on(1)
        rs.current_stream("sim:0").launch(assign, [x], [y])
        if joined:
            rs.current_stream("sim:1").wait_stream(rs.current_stream("sim:0"))
        del y
        rs.empty_cache()
        assert rs.memory_reserved("sim:1") == 0


def test_a_launch_may_not_reach_past_the_wiring():
    with pytest.raises(rs.RaceError, match="no peer access to sim:2"), rs.simulate(3, "line"):
        rs.current_stream().launch(assign, [on(0, 1)], [on(2)])


def test_correct_programs_are_silent():
    with rs.simulate(2):
        # deepspeedai/DeepSpeed#3426: down and up again on one stream.
        x = on(0, 3)
        y = x.to("cpu", non_blocking=True).to("sim:0", non_blocking=True)
        # pytorch/pytorch#172562: record_stream is no write, and empty tensors do not alias.
        with rs.Stream() as s:
            y.record_stream(s)
            x[:0] = 1
            rs.zeros(0, device="sim:0")
        rs.zeros(0, device="sim:0")
        # One stream may free and reallocate with work pending.
        first = on(0, 4).clone()
        on(0, 5)
        assert (y.numpy() == 3).all() and (first.numpy() == 4).all()
        # Readers share.
        for _ in range(2):
            with rs.Stream():
                x.clone()


def test_interleaved_columns_are_apart_until_they_meet():
    with pytest.raises(rs.RaceError, match="1 race\n"), rs.simulate() as simulation:
        x = rs.empty((100, 6), device="sim:0")
        for column in range(3):
            with rs.Stream():
                x[:, column::3] = column
        assert simulation.races == []
        x[99, 4].clone()
        assert "stream 2 of sim:0" in simulation.races[0]


def test_a_wait_binds_to_the_record_at_the_call():
    with pytest.raises(rs.RaceError, match="1 race\n"), rs.simulate():
        s, event = rs.Stream(), rs.Event()
        s.wait_event(event)
        early = on(0, 1)
        event.record()
        s.wait_event(event)
        late = on(0, 1)
        event.record()
        with s:
            early.clone()
            late.clone()


def test_synchronizing_one_device_orders_no_other():
    with pytest.raises(rs.RaceError, match=HOST), rs.simulate(2):
        host = on(1, 1).to("cpu", non_blocking=True)
        rs.synchronize()
        np.asarray(host)


def test_sleeping_is_no_synchronization():
    with pytest.raises(rs.RaceError, match=HOST), rs.simulate(max_delay=0):
        host = on(0, 1).to("cpu", non_blocking=True)
        time.sleep(0.05)
        assert not rs.current_stream().query()
        np.from_dlpack(host)


def test_the_race_is_raised_in_place_of_its_symptom():
    with pytest.raises(rs.RaceError) as caught, rs.simulate():
        assert (one_of_two_producers_is_not_waited_for(False) == 1).all()
    assert isinstance(caught.value.__context__, AssertionError)
    assert rs.device_count("sim") == 0


def test_reports_are_few_and_names_stay_text():
    with pytest.raises(rs.RaceError, match="at least 100 races"), rs.simulate() as simulation:
        x = on(0, 1)
        for i in range(300):
            rs.Stream().launch(id, reads=[x], name=f"\x1b[2J{i // 2}")
    assert len(simulation.races) == 100 and "'\\x1b[2J99'" in simulation.races[-1]


def test_a_trace_has_each_operation_on_its_stream(tmp_path):
    path = tmp_path / "run.json"
    with pytest.raises(rs.RaceError), rs.simulate(2, trace=path):
        x = on(0, 1)
        x.to("sim:1")
        rs.Stream().launch(id, writes=[x], name='a "b"\n')
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    events = json.loads(path.read_text())["traceEvents"]
    streams = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = {e["name"]: e for e in events if e["ph"] == "X"}
    assert {name: streams[e["tid"]] for name, e in slices.items()} == {
        "fill": "the default stream of sim:0",
        "copy": "the default stream of sim:1",
        'a "b"\n': "stream 1 of sim:0",
    }
    assert slices["fill"]["ts"] + slices["fill"]["dur"] <= slices["copy"]["ts"]
    assert "test_races.py:" in slices["copy"]["args"]["source"]
    assert {"race", "waited for the default stream of sim:0"} <= {e["name"] for e in events}
    for bad in (tmp_path, tmp_path / "missing/run.json"):
        with pytest.raises(OSError, match="cannot write the trace"), rs.simulate(trace=bad):
            pass


@pytest.mark.long
def test_memory_stays_bounded_over_a_million_operations():
    growth_kib = run_python("""
import resource
import numpy as np
import restride as rs

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

with rs.simulate(2):
    x, side, host = rs.zeros(250_000, "int8", "sim:0"), rs.Stream(), np.zeros(1, np.int8)
    for i in range(len(x)):
        if i == 50_000:
            before = peak()
        x[i] = 1  # a new box each time, and the host never waits
        temporary = x[i].clone()
        side.wait_stream(rs.current_stream())
        with side:
            temporary.to("sim:1")
        temporary.record_stream(side)
        x[i : i + 1].copy_(host, non_blocking=True)
    print(peak() - before)
""")
    assert int(growth_kib) < 8 * 1024
