"""The suite that every store passes, and then what is particular to each."""

import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import restride as rs
import restride.torch as rst
from helpers import (
    add_files,
    assert_holds,
    assert_refused,
    assert_same_bits,
    cli,
    distinct,
    save,
    snapshot,
)
from quantized_files import wide_model
from servers import Quiet, SeaweedFS, hub_of, serving, use_s3
from trainer_files import STATE, save_dcp, write

NUMBERS = itertools.count()


class InMemory:
    """A store as docs/extending.md describes it. It also counts openings and bytes read."""

    def __init__(self):
        self.files, self.opened, self.bytes_read = {}, 0, 0

    def list(self, url):
        rests = [name.removeprefix(f"{url}/") for name in self.files if name.startswith(f"{url}/")]
        return [(rest.partition("/")[0], "/" in rest) for rest in rests]

    def open(store, url):
        if url not in store.files:
            raise FileNotFoundError("no such object")
        store.opened += 1

        class File:
            data = store.files[url]
            size, version = len(data), str(id(data))

            def read(self, offset, size):
                store.bytes_read += size
                return self.data[offset : offset + size]

        return File()

    def create(store, url, size, memory):
        class Writer(list):
            write, abort = list.append, list.clear

            def commit(self):
                assert sum(map(len, self)) == size
                store.files[url] = b"".join(self)

        return Writer()

    def remove(self, url):
        self.files.pop(url, None)


class Place:
    """A new folder in a store, with a way in and out that does not go through restride."""

    def __init__(self, url, put, names):
        self.url, self.put, self.names = url, put, names

    def call(self, function, *args, **keywords):
        return function(*args, **keywords)

    def upload(self, folder, name):
        for file, data in snapshot(folder).items():
            self.put(f"{name}/{file}", data)
        return f"{self.url}/{name}"


def on_files(folder):
    def put(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    return Place(str(folder), put, lambda: sorted(snapshot(folder)))


def in_memory():
    rs.register_store("memory", store := InMemory())
    place = Place(
        "memory://a",
        lambda name, data: store.files.update({f"memory://a/{name}": data}),
        lambda: sorted(name.removeprefix("memory://a/") for name in store.files),
    )
    place.store = store
    return place


def on_s3(server):
    prefix, client = f"run {next(NUMBERS)}+é", server.client()
    return Place(
        f"s3://bucket/{prefix}",
        lambda name, data: client.put_object(Bucket="bucket", Key=f"{prefix}/{name}", Body=data),
        lambda: server.names(prefix),
    )


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    server = SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_s3(monkeypatch, server.endpoint)
        server.start()
        yield server
        server.kill()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its calls run in a new process, because the hub's client reads its endpoint on import."""
    files = {}
    with (
        hub_of({"main": files}, tmp_path / "cache") as (env, fetched),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        for name in os.environ.keys() - env.keys():
            monkeypatch.delenv(name)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        place = Place("hf://a/b", files.__setitem__, lambda: sorted(files))
        place.call = lambda *args, **keywords: child.submit(*args, **keywords).result()
        yield place
    assert fetched


WRITTEN = ["files", "memory", pytest.param("s3", marks=pytest.mark.long)]
also_on_the_hub = pytest.mark.parametrize(
    "place", [*WRITTEN, pytest.param("hub", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(params=WRITTEN)
def place(request, tmp_path):
    if request.param == "s3":
        return on_s3(request.getfixturevalue("seaweedfs"))
    if request.param == "hub":
        return request.getfixturevalue("hub")
    return in_memory() if request.param == "memory" else on_files(tmp_path / "store")


def assert_reads(source, state=STATE, **options):
    checkpoint = rs.Checkpoint(source, **options)
    assert set(checkpoint) == set(state)
    for name, tensor in state.items():
        assert_same_bits(torch.from_dlpack(checkpoint[name][...]), tensor)


def convert(source, destination):
    rs.reshard(source, destination, verify=True)


def assert_loads_a_rank(source):
    rst.load(
        own := {"rows": torch.zeros(5, 6, dtype=torch.float64)}, source, layout="fsdp=3", rank=1
    )
    assert torch.equal(own["rows"], STATE["rows"][5:10].double())


@also_on_the_hub
@pytest.mark.parametrize(
    "format", ["safetensors", "torch.save with an index", "verl", "DCP", "ZeRO-3"]
)
def test_any_format_is_read_from_it(tmp_path, place, format):
    source = add_files(write(format, tmp_path / "source"), "config.json", "docs/a b.md")
    url = place.upload(source, "model")
    place.call(convert, f"{url}/", tmp_path / "out")
    place.call(assert_loads_a_rank, url)
    assert_holds(tmp_path / "out/model.safetensors", STATE)
    assert set(snapshot(tmp_path / "out")) == {"model.safetensors", "config.json", "docs/a b.md"}


@also_on_the_hub
def test_one_file_is_named_and_an_absent_one_is_refused(tmp_path, place):
    url = place.upload(write("torch.save before zip", tmp_path / "source"), "model")
    place.call(assert_reads, f"{url}/weights.pth")
    with pytest.raises(ValueError, match="absent': no such file"):
        place.call(rs.Checkpoint, f"{url}/absent")


@also_on_the_hub
@pytest.mark.parametrize("format", ["safetensors", "torch.save", "DCP"])
def test_a_truncated_file_is_refused_by_its_url(tmp_path, place, format):
    source = write(format, tmp_path / "source")
    largest = max(source.iterdir(), key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    url = place.upload(source, "model")
    with pytest.raises(ValueError, match=f"/model/{largest.name}': is truncated"):
        place.call(convert, url, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("layout", "format"),
    [("full", "safetensors"), ("fsdp=3,tp=4", "safetensors"), ("fsdp=2,tp=2", "dcp")],
)
def test_any_layout_is_written_to_it(tmp_path, place, layout, format):
    state = STATE | {"large": distinct(1200, 4000)}
    source = add_files(write("safetensors", tmp_path / "source", state), "sub/notes.txt")
    (rules := tmp_path / "rules.json").write_text('[{"match": "large", "dim": 1, "segments": 2}]')
    options = {"format": format, "rules": rules, "max_memory": "64MiB", "verify": True}
    report = rs.reshard(source, f"{place.url}/out", layout, **options)
    expected = {*report.files, "sub/notes.txt", *[".metadata"] * (format == "dcp")}
    assert place.names() == sorted(f"out/{name}" for name in expected)
    assert_reads(f"{place.url}/out", state)


@pytest.mark.parametrize("format", ["safetensors", "dcp", "vllm"])
def test_a_mapped_model_is_written_to_it_and_dequantized_from_it(tmp_path, place, format):
    wide_model(tie_word_embeddings=True, intermediate_size=512).save_pretrained(tmp_path / "source")
    options = {"format": format, "quantize": "fp8", "verify": True}
    rs.reshard(tmp_path / "source", f"{place.url}/out", "pp=2,tp=2", **options)
    rs.reshard(tmp_path / "source", tmp_path / "local", quantize="fp8")
    rs.reshard(f"{place.url}/out", tmp_path / "back", dtype="bf16")
    rs.reshard(tmp_path / "local", tmp_path / "expected", dtype="bf16")
    assert cli("diff", tmp_path / "back", tmp_path / "expected").returncode == 0


def test_a_live_state_goes_there_and_back(place):
    rst.save({"model": STATE, "step": 3}, f"{place.url}/step", async_op=True).result()
    state = {"model": {"turned": torch.zeros(7, 9)}, "step": 0}
    rst.load(state, f"{place.url}/step")
    assert state["step"] == 3 and torch.equal(state["model"]["turned"], STATE["turned"])


@pytest.mark.parametrize("fault", ["cancelled", "would become inf"])
def test_a_failure_leaves_nothing(tmp_path, place, fault):
    def progress(stage, done, total):
        if stage == "verify":
            raise ValueError("cancelled")

    values = distinct(3000, 3000) % 1000
    values[-1, -1] = 1 if fault == "cancelled" else 1e6
    source = save(tmp_path / "source", {"w": values}, {})
    with pytest.raises(ValueError, match=fault):
        rs.reshard(
            source, f"{place.url}/out", "fsdp=2", dtype="fp16", verify=True, progress=progress
        )
    assert place.names() == []


def test_what_is_there_is_kept(tmp_path, place):
    place.put("out/thesis.tex", b"work")
    with pytest.raises(ValueError, match=r"thesis|already exists"):
        rs.reshard(save(tmp_path / "source", {"w": distinct(2)}), f"{place.url}/out", force=True)
    assert place.names() == ["out/thesis.tex"]


def test_only_the_wanted_boxes_are_read(tmp_path):
    place, state = in_memory(), {"a": distinct(4000, 500), "b": distinct(4000, 500)}
    for format in ("safetensors", "DCP", "torch.save"):
        url = place.upload(write(format, tmp_path / format, state), format)
        place.store.bytes_read = 0
        rst.load(own := {"b": torch.zeros(500, 500)}, url, layout="fsdp=8", rank=7)
        assert torch.equal(own["b"], state["b"][3500:])
        assert 10**6 <= place.store.bytes_read < 10**6 + 30_000
        place.store.bytes_read = 0
        assert rs.Checkpoint(url)["a"][::1000].shape == (4, 500)
        assert place.store.bytes_read < 50_000


def test_many_ranks_files_are_not_opened_again_for_each_tensor(tmp_path):
    place, state = in_memory(), {f"w{i}": distinct(140, 2, start=1000 * i) for i in range(12)}
    rs.reshard(save(tmp_path / "source", state), tmp_path / "dcp", "fsdp=140", format="dcp")
    rs.reshard(place.upload(tmp_path / "dcp", "dcp"), tmp_path / "out")
    assert_holds(tmp_path / "out/model.safetensors", state)
    assert place.store.opened < 6 * 140


def test_urls_that_cannot_work(tmp_path):
    source = save(tmp_path / "source", {"w": distinct(2)})
    for url, cause in [
        ("gs://b/k", "'s3://'"),
        (Path("s3://b/k"), "lost a slash"),
        ("hf://a/b", "only read"),
    ]:
        with pytest.raises(ValueError, match=cause):
            rs.reshard(source, url)
    with pytest.raises(ValueError, match="is for a name on the hub"):
        rs.Checkpoint(source, revision="v1")


def test_the_hub_has_revisions_and_subfolders(tmp_path):
    def files(name, start):
        save(tmp_path / name, {"w": distinct(2, start=start)}, {"revision": name})
        write(
            "torch.save with an index",
            tmp_path / name / "text/big",
            {"a": distinct(3), "b": distinct(1)},
        )
        return snapshot(tmp_path / name)

    save_dcp(tmp_path / "step", {"model": {"v": distinct(2)}})
    runs = {
        "1": (["a/b", "--revision", "v1"], {"w": distinct(2, start=5)}),
        "2": (["hf://a/b@main/text/big"], {"a": distinct(3), "b": distinct(1)}),
        "3": (["step", "--select=model", "--config=a/b", "--revision=v1"], {"v": distinct(2)}),
    }
    with hub_of({"main": files("main", 0), "v1": files("v1", 5)}, tmp_path / "cache") as (env, _):
        for name, (arguments, state) in runs.items():
            done = cli(
                "reshard", *arguments[:1], name, *arguments[1:], "--to=full", env=env, cwd=tmp_path
            )
            assert done.returncode == 0, done.stderr
            assert_holds(tmp_path / name / "model.safetensors", state)
        assert_refused(
            cli("inspect", "a/b", "--revision", "v2", env=env), "the hub did not provide"
        )
    assert "v1" in (tmp_path / "3/config.json").read_text()


def one_object(data, hinder):
    """An S3 server. `hinder(handler, body)` may answer a request for a range in its place."""

    class Server(Quiet):
        def do_HEAD(self):
            found = self.path.endswith("/model.safetensors")
            self.answer(200 if found else 404, length=len(data), ETag='"1"')

        def do_GET(self):
            if "list-type" in self.path:
                entry = "<Contents><Key>model.safetensors</Key></Contents>" * (
                    "prefix=&" in self.path
                )
                return self.answer(200, f"<ListBucketResult>{entry}</ListBucketResult>".encode())
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return hinder(self, data[first : last + 1]) or self.answer(206, data[first : last + 1])

    return Server


@pytest.fixture
def stored(tmp_path):
    return (save(tmp_path, {"w": distinct(1000)}) / "model.safetensors").read_bytes()


def test_s3_tries_again_after_a_refusal_and_after_half_a_body(monkeypatch, stored):
    faults = [
        lambda own, body: own.answer(206, body[:2], len(body)),
        lambda own, _: own.answer(503),
    ]
    with serving(one_object(stored, lambda *args: faults and not faults.pop()(*args))) as url:
        use_s3(monkeypatch, url)
        assert_reads("s3://bucket", {"w": distinct(1000)})
    assert not faults


@pytest.mark.parametrize("status", [301, 307])
def test_credentials_do_not_follow_a_redirect(monkeypatch, stored, status):
    seen = []

    class Elsewhere(Quiet):
        def do_GET(self):
            seen.append(self.headers)
            self.answer(404)

    with contextlib.ExitStack() as stack:
        other = stack.enter_context(serving(Elsewhere))
        server = one_object(
            stored, lambda own, _: not own.answer(status, Location=other + own.path)
        )
        use_s3(monkeypatch, stack.enter_context(serving(server)))
        monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")
        with pytest.raises(OSError, match=r"model\.safetensors': cannot read"):
            rs.Checkpoint("s3://bucket")
    assert seen == []


@pytest.mark.long
def test_wrong_keys_and_buckets_get_one_line(seaweedfs):
    done = cli(
        "inspect", "s3://bucket/a", env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    )
    assert_refused(done, "s3://bucket/a", "SignatureDoesNotMatch")
    assert "wrong-secret" not in done.stderr
    assert_refused(cli("inspect", "s3://absent/a"), "s3://absent/a")


@pytest.mark.long
@pytest.mark.parametrize("victim", ["server", "client"])
def test_a_death_halfway_leaves_no_checkpoint_and_the_next_run_works(tmp_path, seaweedfs, victim):
    place, state = on_s3(seaweedfs), {name: distinct(3000, 4000) for name in "ab"}
    source, url = save(tmp_path / "source", state, {}), f"{place.url}/out"

    def kill_halfway(stage, done, total):
        if done > total // 2:
            seaweedfs.kill()

    if victim == "server":
        with pytest.raises(OSError, match="cannot write"):
            rs.reshard(source, url, "fsdp=4", max_memory="16MiB", progress=kill_halfway)
        seaweedfs.start()
    else:
        code = """if True:
            import os, sys, restride as rs
            stop = lambda stage, done, total: done > total // 2 and os._exit(9)
            rs.reshard(*sys.argv[1:], "fsdp=4", max_memory="16MiB", progress=stop)
        """
        assert subprocess.run([sys.executable, "-c", code, source, url]).returncode == 9
    assert any("shard-00001" in name for name in place.names())
    with pytest.raises(ValueError, match="is incomplete"):
        rs.Checkpoint(url)
    rs.reshard(source, url, verify=True)
    assert place.names() == ["out/config.json", "out/model.safetensors"]

    if victim == "server":
        with pytest.raises(OSError, match="cannot read"):
            rs.reshard(url, tmp_path / "back", max_memory="4MiB", progress=kill_halfway)
        seaweedfs.start()
        assert os.listdir(tmp_path) == ["source"]
