"""torch.sim and torch.accelerator."""

import threading

import pytest
import torch
from torch import accelerator

import restride as rs
import restride.torch as rst


def test_devices_are_counted_selected_and_restored(sim):
    assert accelerator.current_accelerator() == torch.device("sim")
    assert torch.sim.is_available() and torch.sim.device_count() == accelerator.device_count() == 2
    for guard in (accelerator.device_index, torch.sim.device):
        with guard(1), guard(None):
            assert torch.ones(1, device="sim").device.index == rs.current_device("sim") == 1
        assert torch.sim.current_device() == 0
    with torch.sim.device_of(torch.ones(1, device="sim:1")):
        torch.sim.synchronize(0)
        assert accelerator.current_device_index() == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: accelerator.set_device_index(2),
        lambda: accelerator.device_index(2).__enter__(),
        lambda: accelerator.synchronize(2),
        lambda: accelerator.current_stream(2),
        lambda: accelerator.get_memory_info(2),
        lambda: torch.Stream("sim:2"),
        lambda: torch.ones(1, device="sim:2"),
        lambda: torch.ones(1).to("sim:100"),
        lambda: torch.sim.set_device(2),
        lambda: torch.sim.get_device_properties(2),
        lambda: torch.sim.get_rng_state(2),
    ],
)
def test_an_index_out_of_range_raises(sim, call):
    with pytest.raises(RuntimeError, match="device index is out of range"):
        call()
    assert torch.sim.current_device() == 0


def test_properties_follow_the_options():
    with rst.simulate(3, "line", has_bfloat16_conversions=False, total_memory=1 << 30):
        properties = torch.sim.get_device_properties()
        assert properties == torch.sim.get_device_properties("sim:0")
        assert properties.name == torch.sim.get_device_name()
        assert torch.sim.get_device_capability(1)["total_memory"] == 1 << 30
        assert torch.sim.is_bf16_supported() and not torch.sim.is_bf16_supported(False)
        assert [torch.sim.can_device_access_peer(0, peer) for peer in (1, 2)] == [True, False]
    assert not torch.sim.is_available() and not torch.sim.is_bf16_supported()


def test_streams_nest_and_restore_both_devices(sim):
    before = [torch.sim.current_stream(i) for i in range(2)]
    assert before == [torch.sim.default_stream(i) for i in range(2)]
    near, far = torch.Stream(), torch.sim.Stream(1, priority=-1)
    assert far.priority == -1 and isinstance(far, torch.Stream)
    with near, torch.sim.stream(far), torch.sim.stream(None), far:
        assert torch.sim.current_device() == 1
        assert [accelerator.current_stream(i) for i in range(2)] == [near, far]
        assert rs.current_stream("sim:1").stream_id == far.stream_id
    assert torch.sim.current_device() == 0
    assert [torch.sim.current_stream(i) for i in range(2)] == before


@pytest.mark.parametrize("make", [torch.Event, lambda **options: torch.sim.Event(**options)])
def test_events_have_ids_and_times(sim, make):
    start, end, untimed = make(enable_timing=True), make(enable_timing=True), make()
    assert start.event_id == 0 and start.query()
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    start.record()
    torch.ones(4, device="sim")
    end.record()
    untimed.record()
    assert len({0, start.event_id, end.event_id}) == 3
    assert not end.query()
    untimed.synchronize()
    assert end.query() and start.elapsed_time(end) >= 0
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_memory_is_counted_for_each_device(sim):
    x = torch.ones(256, device="sim:1")
    assert [torch.sim.memory_allocated(i) for i in range(2)] == [0, 1024]
    assert accelerator.memory_stats(1)["active_bytes.all.current"] == 1024
    free, total = torch.sim.mem_get_info(1)
    assert total - free == torch.sim.memory_reserved(1) == 2 << 20
    del x
    torch.sim.empty_cache()
    assert (torch.sim.memory_reserved(1), torch.sim.max_memory_allocated(1)) == (0, 1024)
    torch.sim.reset_peak_memory_stats(1)
    torch.sim.reset_accumulated_memory_stats(1)
    assert not any(torch.sim.memory_stats(1).values())


def test_memory_runs_out(sim):
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4096\.00 GiB"):
        torch.empty(1 << 40, device="sim")
    torch.sim.set_per_process_memory_fraction(1 / 1024)
    assert torch.sim.get_per_process_memory_fraction() == 1 / 1024
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 23, device="sim")
    with pytest.raises(ValueError, match="fraction"):
        torch.sim.set_per_process_memory_fraction(1.5)


def test_each_device_has_a_generator_that_draws_the_cpus_numbers(sim):
    torch.manual_seed(7)
    state = torch.sim.get_rng_state(1)
    draws = [torch.rand(5, device=device).tolist() for device in ("sim:0", "sim:1", "cpu")]
    assert draws[0] == draws[1] == draws[2] != torch.rand(5, device="sim:1").tolist()
    torch.sim.manual_seed_all(8)
    torch.sim.set_rng_state(state)
    assert torch.sim.initial_seed() == 7
    assert torch.rand(5, device="sim").tolist() == draws[0]
    own = torch.Generator("sim").manual_seed(7)
    assert torch.rand(5, device="sim", generator=own).tolist() == draws[0]
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(5, device="sim", generator=torch.Generator())


def test_a_download_that_does_not_block_is_pinned(sim):
    x = torch.arange(4, device="sim")
    host = x.to("cpu", non_blocking=True)
    torch.sim.synchronize()
    assert host.is_pinned() and host[1:].is_pinned() and not x.cpu().is_pinned()
    assert host.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_copy_that_does_not_block_outlives_a_released_host_storage(direction, pinned):
    size, gate = 1 << 24, threading.Event()  # the allocator unmaps this much when it is freed
    with rst.simulate(1):
        expected = torch.arange(size, dtype=torch.int32)
        host = torch.empty_like(expected, pin_memory=pinned).copy_(expected)
        on_device = torch.zeros_like(host, device="sim")
        rs.current_stream("sim:0").launch(gate.wait)
        target, source = (on_device, host) if direction == "upload" else (host, on_device)
        try:
            target.copy_(source, non_blocking=True)
            host.untyped_storage().resize_(0)
            others = [torch.full_like(expected, -1) for _ in range(2)]
        finally:
            gate.set()
        assert torch.equal(on_device.cpu(), expected * (direction == "upload"))
    assert all(other.max() == -1 for other in others)


def test_tensors_and_streams_end_with_their_simulation():
    with rst.simulate(1):
        x, stream = torch.ones(4, device="sim"), torch.Stream("sim")
    for use in (x.cpu, stream.synchronize, lambda: torch.ones(1, device="sim")):
        with pytest.raises(RuntimeError, match="no simulation is running"):
            use()
    with rst.simulate(1):
        for use in (x.cpu, x.sin):
            with pytest.raises(RuntimeError, match="ended"):
                use()


def test_an_inner_call_joins_the_running_simulation(sim):
    with rst.simulate(1):
        x = torch.ones(2, device="sim:1")
    assert x.tolist() == [1, 1]
    with pytest.raises(rs.DeviceError, match="one runs at a time"):
        rst.simulate(3)


@pytest.mark.parametrize("options", [{"devices": 0}, {"peer_access": "x"}, {"alias": "mps"}])
def test_bad_options_start_nothing(options):
    with pytest.raises(ValueError, match="simulate"):
        rst.simulate(**options)
    assert rs.device_count("sim") == 0
