"""Weight sync when a side is late, stalls, dies or restarts, and when a stranger comes."""

import contextlib
import json
import os
import random
import signal
import socket
import stat
import struct
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import restride as rs
import restride.torch as rst
from helpers import distinct
from processes import on_all
from sync_programs import (
    TOKEN,
    Way,
    check,
    free_port,
    in_background,
    open_server,
    open_trainer,
    resources,
    start_trainers,
    step,
    sync,
    sync_here,
    take,
    train,
)
from sync_programs import way as way

SMALL = {"rows": (64, 600), "norm": (5,)}


def test_a_timeout_leaves_both_sides_usable(start, tmp_path):
    server = start()
    server(open_server, tmp_path / "w")
    with pytest.raises(rs.TimeoutError, match=r"receive: within 0.1 s, no sender answered at '/"):
        server(take, 0.1)
    trainers = start_trainers(start, tmp_path / "store", 2)
    on_all(trainers, open_trainer, tmp_path / "w", 1)
    with pytest.raises(TimeoutError, match="no version came"):
        server(take, 0.1)
    for trainer in trainers:
        trainer.begin(step, 0.2)
    for trainer in trainers:
        with pytest.raises(rs.TimeoutError, match=r"0 of 1 receivers.*1 more are connected"):
            trainer.result()
    assert sync(trainers, [server]) == 1


def test_a_server_that_polls_misses_no_version(tmp_path):
    sender = rst.WeightSender({"w": distinct(4)}, tmp_path / "w")
    receiver = rst.WeightReceiver({"w": torch.zeros(4)}, tmp_path / "w")
    sending, seen = in_background(lambda: [sender.send(30) for _ in range(50)]), []
    while not sending.done():
        with contextlib.suppress(rs.TimeoutError):
            seen.append(receiver.receive(0))
    assert seen == sending.result() == list(range(1, 51))


def test_with_no_receivers_asked_for_a_late_server_gets_the_next_version(tmp_path):
    sent, state = distinct(4), {"w": torch.zeros(4)}
    sender = rst.WeightSender({"w": sent}, tmp_path / "w", receivers=0)
    assert [sender.send(), sender.send(), sender.delivered] == [1, 2, 0]
    receiving = in_background(rst.WeightReceiver(state, tmp_path / "w").receive, 30)
    while not sender.delivered and not receiving.done():
        time.sleep(0.01)
        sent += 1
        version = sender.send()
    assert receiving.result() == version and torch.equal(state["w"], sent)


ROUNDS = [2, pytest.param(15, marks=pytest.mark.long)]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_servers_that_are_killed_at_random_do_not_take_the_trainer_down(way, rounds):
    chance, trainers, steady = random.Random(0), way.trainers(receivers=1), way.server()
    for _ in range(rounds):
        victim = way.server()
        sync(trainers, [victim])
        victim.begin(lambda me: me.receiver.receive())
        for trainer in trainers:
            trainer.begin(send_or_time_out, 0.3)
        time.sleep(chance.uniform(0, 0.01))
        victim.kill()
        for trainer in trainers:
            trainer.result()
        sync(trainers, [steady])


def send_or_time_out(me, timeout):
    with contextlib.suppress(rs.TimeoutError):
        me.version = me.sender.send(timeout)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_trainer_that_is_killed_at_random_is_found_again(way, rounds):
    chance, server = random.Random(1), way.server()
    for _ in range(rounds):
        trainers = way.trainers(receivers=1)
        assert sync(trainers, [server]) == 1
        on_all(trainers, train, 2)
        server.begin(take_or_keep, 1)
        for trainer in trainers:
            trainer.begin(lambda me: me.sender.send())
        time.sleep(chance.uniform(0, 0.01))
        for trainer in chance.sample(trainers, 2):
            trainer.kill()
        assert server.result() in ("taken", "kept", "told")


def take_or_keep(me, version):
    try:
        take(me, 0.3)
    except rs.PeerLostError as error:
        assert "parts of two versions" in str(error)
        return "told"
    except rs.TimeoutError:
        check(me, version)
        return "kept"
    return "taken"


def stop_at_first_write(me):
    """A thread stops the whole process as soon as the state has begun to change."""
    watched = me.state["columns"][0]
    before = watched.clone()

    def watch():
        while torch.equal(watched, before):
            pass
        os.kill(os.getpid(), signal.SIGSTOP)

    in_background(watch)


def test_a_server_that_stalls_while_it_waits_is_dropped_and_gets_the_next_version(way):
    trainers, server = way.trainers(receivers=1), way.server()
    sync(trainers, [server])
    server.begin(take)
    time.sleep(0.3)
    server.stall()
    assert on_all(trainers, step, 1) == [(2, 0)] * 2
    server.resume()
    assert on_all(trainers, step) == [(3, 1)] * 2 and server.result() == 3


@pytest.mark.parametrize("transport", ["shared memory", "single copy", "Gloo"])
def test_a_server_that_stalls_within_a_version_gets_an_error(request, start, tmp_path, transport):
    way, shapes = Way(transport, request, start, tmp_path), {"columns": (6000, 4096)}
    trainers, server = way.trainers(1, shapes=shapes), way.server(shapes)
    for _ in range(5):  # until it has been stopped in time
        sync(trainers, [server])
        server(stop_at_first_write)
        server.begin(take)
        (_, delivered), *_ = on_all(trainers, step, 2)
        server.wait_until_stalled()
        server.resume()
        if delivered == 0:
            break
        server.result()
    with pytest.raises(rs.PeerLostError, match="parts of two versions"):
        server.result()
    with pytest.raises(rs.TimeoutError, match="still has parts of two versions"):
        server(take, 0)
    sync(trainers, [server])


def test_a_child_of_a_killed_trainer_does_not_keep_its_address(start, tmp_path):
    def fork_a_loader(me):
        me.sender = rst.WeightSender({"w": distinct(2)}, tmp_path / "w")
        if (child := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        return child

    trainer = start()
    child = trainer(fork_a_loader)
    try:
        with pytest.raises(ValueError, match="another sender listens"):
            rst.WeightSender({"w": distinct(2)}, tmp_path / "w")
        os.kill(trainer.process.pid, signal.SIGKILL)
        eventually(lambda: rst.WeightSender({"w": distinct(2)}, tmp_path / "w"), ValueError)
    finally:
        os.kill(child, signal.SIGKILL)


def eventually(function, error=AssertionError):
    for _ in range(100):
        with contextlib.suppress(error):
            return function()
        time.sleep(0.05)
    return function()


def reopen_server(me, address):
    me.receiver = rst.WeightReceiver(me.state, address, TOKEN)


def reopen_trainer(me, address):
    me.sender.close()
    dist.barrier()
    me.sender, me.version = rst.WeightSender(me.state, address, 1, TOKEN), 0


@pytest.mark.parametrize(
    ("syncs", "restarts"), [(40, 6), pytest.param(1000, 100, marks=pytest.mark.long)]
)
def test_nothing_leaks_over_syncs_and_restarts(way, syncs, restarts):
    trainers, server = way.trainers(1, shapes=SMALL), way.server(SMALL)

    def run(syncs, restarts):
        for number in range(restarts):
            if number % 2:
                on_all(trainers, reopen_trainer, way.address)
            else:
                server(reopen_server, way.address)
            sync(trainers, [server])
        for _ in range(syncs):
            sync(trainers, [server])

    run(5, 4)
    time.sleep(0.5)
    before = on_all([*trainers, server], resources)
    run(syncs, restarts)

    allowed = {"files": 0, "threads": 2, "mappings": 20, "heap MiB": 4}
    # Each of NCCL's communicators takes and frees tens of MiB, which malloc's arenas then keep.
    allowed |= {"resident MiB": 400 if way.name == "NCCL" else 20}

    def compare():
        for old, new in zip(before, on_all([*trainers, server], resources), strict=True):
            assert all(new[kind] <= old[kind] + most for kind, most in allowed.items()), (old, new)

    eventually(compare)


def test_a_path_is_this_users_alone_and_replaces_no_file(tmp_path):
    deep = tmp_path / ("long" * 40) / "w"
    deep.parent.mkdir()
    with rst.WeightSender({"w": distinct(2)}, deep) as sender:
        assert stat.S_IMODE(deep.stat().st_mode) == 0o600
        sync_here(sender, rst.WeightReceiver({"w": torch.zeros(2)}, deep))
    assert not deep.exists()
    deep.write_text("notes")
    with pytest.raises(ValueError, match="is a file or a folder"):
        rst.WeightSender({"w": distinct(2)}, deep)
    assert deep.read_text() == "notes"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing_even_through_an_open_file(start):
    def knock(me, path):
        os.seteuid(65534)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            return connection.recv(100)

    with (
        tempfile.TemporaryDirectory() as folder,
        rst.WeightSender({"w": distinct(2)}, f"{folder}/w"),
    ):
        for path in (folder, f"{folder}/w"):
            os.chmod(path, 0o777)
        assert start()(knock, f"{folder}/w") == b""


def listening_addresses():
    own = {os.readlink(entry) for entry in os.scandir("/proc/self/fd") if entry.is_symlink()}
    tables = [Path(f"/proc/net/{kind}") for kind in ("tcp", "tcp6")]
    rows = [
        line.split()
        for table in tables
        if table.exists()
        for line in table.read_text().splitlines()[1:]
    ]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_a_port_listens_on_its_interface_and_needs_the_token():
    address, state, before = free_port(), {"w": torch.zeros(2)}, listening_addresses()
    with rst.WeightSender({"w": distinct(2)}, address, token=TOKEN) as sender:
        assert {own.partition(":")[0] for own in listening_addresses() - before} == {"0100007F"}
        with pytest.raises(PermissionError, match="has another token"):
            rst.WeightReceiver(state, address, "a guess").receive(10)
        with pytest.raises(ValueError, match="another sender listens"):
            rst.WeightSender(state, address, token=TOKEN)
        assert not state["w"].any()
        sync_here(sender, rst.WeightReceiver(state, address, TOKEN))
    assert torch.equal(state["w"], distinct(2))


def frame(body):
    text = body if isinstance(body, bytes) else json.dumps(body).encode()
    return struct.pack("II", len(text), 0) + text


def messages_from(connection):
    with connection.makefile("rb") as stream, contextlib.suppress(ConnectionResetError):
        while header := stream.read(8):
            if size := struct.unpack("II", header)[0]:
                yield json.loads(stream.read(size))


def test_a_store_that_serves_already_is_used_and_a_stranger_learns_nothing_from_it():
    host, port = free_port().split(":")
    listener = socket.create_server((host, int(port))).detach()
    store = dist.TCPStore(host, int(port), is_master=True, master_listen_fd=listener)
    state = {"w": torch.zeros(2)}
    with rst.WeightSender({"w": distinct(2)}, f"{host}:{port}", token=TOKEN) as sender:
        (endpoint,) = json.loads(store.get("restride/weights")[64:])["ranks"]
        hello = {"is": "hello", "id": "x", "text": "y", "proof": "0" * 64}
        for words in (frame(hello), frame({"is": "where"}), b"GET / HTTP/1.1\r\n\r\n", frame(b"[")):
            with socket.create_connection(tuple(endpoint), 10) as connection:
                connection.sendall(words)
                assert {own["is"] for own in messages_from(connection)} <= {"challenge", "denied"}
        sync_here(sender, rst.WeightReceiver(state, f"{host}:{port}", TOKEN))
    assert torch.equal(state["w"], distinct(2))


CATALOG = {"is": "catalog", "names": ["w"], "kind_of": [0], "kinds": [["float32", [4], [[0, 4]]]]}
CATALOG |= {"config": "", "probe": "x", "probe_at": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kinds": [["float32", [4], [[0, 5]]]]}, "malformed"),
        ({"kinds": [["float32", [4], [[2, 4, 0, 2]]]]}, "malformed"),
        ({"kinds": [["float32", [2**40, 2**40], [[0, 1], [0, 1]]]]}, "malformed"),
        ({"kinds": [["object", [4], [[0, 4]]]]}, "malformed"),
        ({"kinds": [["float32", [4], [[0, 3]]]]}, r"lacks 'w'.*no rank holds \[3:4\]"),
        ({"kind_of": [1]}, "malformed"),
        ({"names": [["\x1b[2J"]]}, "malformed"),
        ({"config": "{]"}, "not valid JSON"),
    ],
)
def test_a_peers_catalog_is_checked_like_a_files(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    state = {"w": torch.zeros(4)}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("w")
        listener.listen()
        receiving = in_background(rst.WeightReceiver(state, "w").receive, 10)
        with listener.accept()[0] as connection:
            challenge = {
                "is": "challenge",
                "protocol": 1,
                "job": "j",
                "rank": 0,
                "size": 1,
                "text": "",
            }
            for body in (challenge, {"is": "welcome", "proof": ""}, CATALOG | change):
                connection.sendall(frame(body))
            with pytest.raises(ValueError, match=message) as refusal:
                receiving.result()
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize(
    "read",
    [
        [1, [0], [4], [1], 0, "float32"],
        [0, [1], [4], [1], 0, "float32"],
        [0, [0], [2, 2], [1, 1], 0, "float32"],
        [0, [0], [4], [0], 0, "float32"],
        [0, [0], [4], [1], 1, "float8_e4m3fn"],
    ],
)
def test_a_sender_reads_nothing_outside_its_tensors(tmp_path, monkeypatch, read):
    monkeypatch.chdir(tmp_path)
    with (
        rst.WeightSender({"w": distinct(4)}, "w") as sender,
        socket.socket(socket.AF_UNIX) as connection,
    ):
        sending = in_background(sender.send, 10)
        connection.connect("w")
        connection.sendall(
            frame({"is": "hello", "id": "x", "text": "", "proof": ""}) + frame({"is": "ready"})
        )
        for message in messages_from(connection):
            if message["is"] == "offer":
                connection.sendall(
                    frame({"is": "carrier", "kind": 1, "slot_bytes": 2**21})
                    + frame({"is": "verdict", "failure": ""})
                    + frame({"is": "route", "chunks": [[read]]})
                )
        assert message["is"] == "failed" and "malformed" in message["why"]
        assert (sending.result(), sender.delivered) == (1, 0)


W = {"w": torch.zeros(4)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: rst.WeightSender(W, "127.0.0.1:2000"), ValueError, "give both sides a token"),
        (lambda _: rst.WeightReceiver(W, "127.0.0.1:2000", ""), ValueError, "a token"),
        (lambda _: rst.WeightSender(W, "0.0.0.0:2000", token="t"), ValueError, "every interface"),
        (lambda _: rst.WeightSender(W, "127.0.0.1:70000", token="t"), ValueError, "port from 1"),
        (lambda _: rst.WeightSender(W, 2000), TypeError, "must be a path"),
        (
            lambda path: rst.WeightSender(W, path / "w"),
            FileNotFoundError,
            "WeightSender: cannot listen",
        ),
        (lambda path: rst.WeightSender(W, path, -1), ValueError, "receivers is -1"),
        (lambda path: rst.WeightSender(W, path).send(-1), ValueError, "send: the timeout is -1"),
        (lambda path: rst.WeightSender([W], path), TypeError, "must be a dict"),
        (lambda path: rst.WeightReceiver(W, path, layout="tp=2"), ValueError, "both or neither"),
        (
            lambda path: rst.WeightReceiver(W, path, layout="tp=2", rank=2),
            ValueError,
            "rank 2 is outside",
        ),
        (lambda path: rst.WeightReceiver(W | {"step": 1}, path), TypeError, "only tensors"),
        (lambda path: rst.WeightReceiver(W | {"v": W["w"][1:]}, path), ValueError, "share memory"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, call, error, message):
    with pytest.raises(error, match=message):
        call(tmp_path / "w")


def test_closing_ends_a_wait(tmp_path):
    with rst.WeightSender(W, tmp_path / "w") as sender:
        receiver = rst.WeightReceiver({"w": torch.zeros(4)}, tmp_path / "w")
        sync_here(sender, receiver)
        receiving = in_background(receiver.receive)
        receiver.close()
        with pytest.raises(ValueError, match="the receiver is closed"):
            receiving.result(30)
    with pytest.raises(ValueError, match="the sender is closed"):
        sender.send()
