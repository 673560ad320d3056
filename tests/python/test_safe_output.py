"""Output appears whole or not at all, and nothing else is ever lost."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import (
    RESTRIDE,
    add_files,
    assert_refused,
    assert_same_bits,
    cli,
    reshard,
    save,
    shard_name,
    snapshot,
)

WEIGHT = torch.arange(1 << 22, dtype=torch.int32)


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    save_file({"w": WEIGHT}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def earlier(tmp_path, source):
    return reshard(source, tmp_path / "outputs/model", "fsdp=3")


def test_force_is_needed_and_replaces_everything(source, earlier):
    before = snapshot(earlier)
    assert_refused(cli("reshard", source, earlier, "--to", "fsdp=2"), earlier, "--force")
    assert snapshot(earlier) == before
    reshard(source, f"{earlier}/", "fsdp=2", "--force")
    assert sorted(snapshot(earlier.parent)) == [
        f"model/{name}" for name in ("config.json", shard_name(0), shard_name(1))
    ]


def test_an_empty_folder_needs_no_force_and_keeps_its_mode_and_a_link_is_followed(tmp_path, source):
    (tmp_path / "real").mkdir()
    (tmp_path / "real").chmod(0o2700)
    (tmp_path / "link").symlink_to("real")
    assert cli("reshard", source, tmp_path / "link", "--to", "full", umask=0o027).returncode == 0
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o7777 == 0o2700
    assert (tmp_path / "real/model.safetensors").stat().st_mode & 0o777 == 0o640


def test_the_source_is_never_overwritten(tmp_path, source):
    (tmp_path / "alias").symlink_to(source)
    for name, target in [("middle", source), ("links", tmp_path / "middle")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").symlink_to(target / "model.safetensors")
    before = snapshot(tmp_path)
    for src, dst in [
        (source, source),
        (source, tmp_path / "alias"),
        (source, source / "../source/."),
        (source, tmp_path),
        (source, source / "config.json"),
        (source / "model.safetensors", source),
        (tmp_path / "links", source),
        (tmp_path / "links", tmp_path / "middle"),
    ]:
        assert_refused(cli("reshard", src, dst, "--to", "fsdp=2", "--force"), "never overwritten")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ([], ["thesis.tex"]),
        ([], ["tokenizer.json"]),
        (["model.safetensors"], [".git/HEAD", "checkpoint-500/model.safetensors", "src/train.py"]),
        (["model.safetensors", "config.json"], ["my-lora.safetensors", "README.md"]),
        (["model.safetensors"], ["1_Pooling/notes.txt"]),
    ],
)
def test_force_deletes_nothing_but_a_checkpoint(tmp_path, source, own, others):
    add_files(source, "1_Pooling/config.json")
    (source / "README.md").write_text("another model's")
    folder = add_files(tmp_path / "work", *own, *others)
    before = snapshot(folder)
    for flag in ("--force", "--dry-run"):
        done = cli("reshard", source, folder, "--to", "full", flag)
        assert_refused(done, "will not delete", *(name.split("/")[0] for name in others))
    assert snapshot(folder) == before


def test_force_does_not_delete_a_file_or_an_empty_folder_of_the_users(tmp_path, source, earlier):
    (earlier / "projects").mkdir()
    for path in (earlier, add_files(tmp_path, "thesis.tex") / "thesis.tex"):
        assert_refused(cli("reshard", source, path, "--to", "full", "--force"), "will not delete")
    assert (earlier / "projects").is_dir() and (tmp_path / "thesis.tex").is_file()


@pytest.mark.parametrize("at_the_top", [True, False])
def test_force_replaces_all_that_was_written_for_another_model(tmp_path, source, at_the_top):
    other = add_files(tmp_path / "other", "README.md", "1_Pooling/config.json", "code/a/b.py")
    save(other / "2_Dense", {"w": torch.ones(2)}, {})
    save(other if at_the_top else other / "unet", {"v": torch.ones(2)}, name="w.safetensors")
    output = reshard(other, tmp_path / "out", "fsdp=2")
    listed = cli("reshard", source, output, "--to", "full", "--dry-run").stdout.splitlines()
    prefix = "--force would delete: "
    assert {line[len(prefix) :] for line in listed if prefix in line} == set(snapshot(output))

    (output / "README.md").write_text("my own notes on this model")
    assert_refused(cli("reshard", source, output, "--to", "full", "--force"), "README.md")
    (output / "README.md").unlink()
    reshard(source, output, "full", "--force")
    assert sorted(os.listdir(output)) == ["config.json", "model.safetensors"]


def test_force_replaces_a_plain_copy_of_the_source(tmp_path, source):
    add_files(source, "README.md", "sub/LICENSE")
    output = reshard(source, shutil.copytree(source, tmp_path / "out"), "fsdp=1", "--force")
    assert sorted(snapshot(output)) == ["README.md", "config.json", shard_name(0), "sub/LICENSE"]


@pytest.mark.parametrize("flags", [[], ["--no-sync"]])
def test_everything_is_on_the_disk_before_it_appears(tmp_path, source, flags):
    add_files(source, "sub/LICENSE")
    trace = ["strace", "-f", "-y", "-o", tmp_path / "calls", "-e", "trace=fsync,/^rename"]
    if not shutil.which("strace") or subprocess.run([*trace, "true"]).returncode:
        pytest.skip("strace is missing, or may not trace")
    command = [RESTRIDE, "reshard", source, tmp_path / "new/out", "--to", "fsdp=2", *flags]
    subprocess.run([*trace, *command], check=True)
    before, after = (tmp_path / "calls").read_text().split(f'"{tmp_path}/new/out"')
    if flags:
        assert "fsync" not in before + after
        return
    for name in ["", "/sub", *(f"/{name}" for name in snapshot(tmp_path / "new/out"))]:
        assert f"/output{name}>)" in before
    assert f"<{tmp_path}/new>)" in after and f"<{tmp_path}>)" in after


# Stops itself between writing and committing, so that the signal comes at a known point.
STOP_MIDWAY = """
import contextlib, os, signal, sys
from restride import _cli
def stop(stage, done, total):
    if done > 0 and stage == "write":
        os.kill(os.getpid(), signal.SIGSTOP)
_cli.checkpoints.progress_bar = lambda is_shown: contextlib.nullcontext(stop)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(_cli.main(sys.argv[1:]))
"""


def start_and_stop(source, destination):
    arguments = ["reshard", source, destination, "--to", "fsdp=2", "--force"]
    process = subprocess.Popen(
        [sys.executable, "-c", STOP_MIDWAY, *arguments], stderr=subprocess.PIPE, text=True
    )
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    return process


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_the_source_and_the_earlier_output(source, earlier, number, status):
    before = snapshot(source), snapshot(earlier)
    process = start_and_stop(source, earlier)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert (snapshot(source), snapshot(earlier)) == before
    if number == signal.SIGKILL:
        assert len(os.listdir(earlier.parent)) == 2
        reshard(source, earlier, "full", "--force")
    assert os.listdir(earlier.parent) == ["model"]


def test_ctrl_c_during_the_imports_gives_no_traceback(tmp_path, source):
    (tmp_path / "argparse.py").write_text("print(flush=True); import time; time.sleep(60)")
    process = subprocess.Popen(
        [RESTRIDE, "inspect", source],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == b"" and process.returncode == -signal.SIGINT


@pytest.mark.parametrize("meanwhile", ["a file appears", "the source changes"])
def test_what_happens_during_a_run_is_seen(source, earlier, meanwhile):
    process = start_and_stop(source, earlier)
    if meanwhile == "a file appears":
        add_files(earlier, "results.csv")
    else:
        os.utime(source / "model.safetensors", (time.time() + 5,) * 2)
    before = snapshot(earlier)
    # It stops again at each report of progress.
    while process.poll() is None:
        process.send_signal(signal.SIGCONT)
        time.sleep(0.01)
    cause = "results.csv" if meanwhile == "a file appears" else "changed while"
    assert process.returncode == 1 and cause in process.communicate()[1]
    assert snapshot(earlier) == before


def test_a_living_runs_folder_is_not_cleared_away(source, earlier):
    process = start_and_stop(source, earlier)
    try:
        reshard(source, earlier, "full", "--force")
        assert len(os.listdir(earlier.parent)) == 2
    finally:
        process.kill()
        process.communicate()


def test_a_failed_write_leaves_the_earlier_output(source, earlier):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    before = snapshot(earlier.parent)
    assert_refused(
        cli("reshard", source, earlier, "--to", "full", "--force", preexec_fn=small_files),
        "File too large",
    )
    assert snapshot(earlier.parent) == before


@pytest.mark.parametrize("limit", ["size=20m", "size=64m,nr_inodes=12"])
def test_a_full_disk(tmp_path, source, limit):
    (disk := tmp_path / "disk").mkdir()
    in_own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f'mount -t tmpfs -o {limit} tmpfs "$1"'
    if (
        not shutil.which("unshare")
        or subprocess.run([*in_own_mounts, mount, "sh", disk], capture_output=True).returncode
    ):
        pytest.skip("cannot mount a small file system here")
    script = f"""{mount}
        "$2" reshard "$3" "$1/out" --to full >/dev/null
        "$2" reshard "$3" "$1/out" --to fsdp=9 --force || status=$?
        cp -r "$1/." "$4"
        exit $status"""
    done = subprocess.run(
        [*in_own_mounts, script, "sh", disk, RESTRIDE, source, tmp_path / "left"],
        capture_output=True,
        text=True,
    )
    assert_refused(done, "No space left")
    assert sorted(snapshot(tmp_path / "left")) == ["out/config.json", "out/model.safetensors"]
    assert_same_bits(load_file(tmp_path / "left/out/model.safetensors")["w"], WEIGHT)


@pytest.mark.parametrize("memory", ["5MB", "1GB"])
def test_many_threads_write_one_file_in_memory(source, memory):
    if not os.access("/dev/shm", os.W_OK) or shutil.disk_usage("/dev/shm").free < 1 << 25:
        pytest.skip("no room in /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = cli(
            "reshard",
            source,
            f"{folder}/out",
            "--to",
            "full",
            "--max-memory",
            memory,
            env=os.environ | {"OMP_NUM_THREADS": "8"},
        )
        assert done.returncode == 0, done.stderr
        assert_same_bits(load_file(Path(folder) / "out/model.safetensors")["w"], WEIGHT)
