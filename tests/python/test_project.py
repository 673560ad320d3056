"""The layers, the stubs, the examples, the docs and the benchmark command."""

import ast
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import restride as rs
from helpers import RESTRIDE, ROOT, assert_refused, cli, run_python, shard_name
from restride import _core
from restride._bench import measure
from restride._cli import BENCH_SUITES

LAYERS = [
    "core",
    "plan",
    "tasks",
    "runtime",
    "backends",
    "ops",
    "distributed",
    "checkpoint",
    "sparse",
    # The binding's bridge to PyTorch's simulated device, and its interface.
    "shim",
    "sim",
]
MARKS = {"cuda.md": pytest.mark.cuda, "xpu.md": pytest.mark.xpu}
# These pages import much of PyTorch.
MARKS |= dict.fromkeys(["speed-up-a-model.md", "pytorch.md", "save-and-load.md"], pytest.mark.long)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp", ".cuh")]


@pytest.mark.parametrize("base", ["src", "include/restride", "python/binding"])
def test_each_layer_includes_only_those_before_it(base):
    edges = 0
    for path in sources(base):
        own = path.relative_to(ROOT / base).parts[0]
        if own == path.name:
            continue
        text = path.read_text()
        if base != "python/binding":
            assert not re.search(r'#include (<(Python|nanobind|torch|ATen)|"binding/)', text), path
        for kind, included in re.findall(r'#include "(restride/|binding/)?(\w+)/', text):
            edges += 1
            assert LAYERS.index(included) <= LAYERS.index(own), f"{path} includes {included}"
            assert included != "backends" or own in ("backends", "sim"), f"{path} knows a backend"
            assert kind or base != "include/restride", f"{path} includes a private header"
    assert edges > 30


def test_each_layer_has_its_namespace():
    """What a header of src defines, that is. Core's values, like public names, are in restride."""
    for layer in ("plan", "tasks", "runtime", "ops", "distributed", "checkpoint", "sparse"):
        for path in (ROOT / "src" / layer).rglob("*.h"):
            opened = re.findall(r"^namespace (restride\S*) \{", path.read_text(), re.M)
            assert not opened or opened[-1].startswith(f"restride::{layer}"), path


def test_each_header_opens_with_what_it_is_for_and_folders_stay_small():
    paths = [*sources("src"), *sources("include"), *sources("python")]
    headers = [path for path in paths if path.suffix != ".cpp"]
    opening = re.compile(r"(#pragma once\n\n)?// \S")
    assert [path for path in headers if not opening.match(path.read_text())] == []
    assert [item for item in Counter(path.parent for path in paths).items() if item[1] > 24] == []
    assert len(headers) > 200


def test_no_two_types_or_constants_share_a_name():
    """The linker would silently merge the constants, and the types' inline functions."""
    definition = re.compile(
        r"(?:struct|(?:enum )?class) (?:\w+_API )?(\w+) .*\{|inline constexpr .*? (k\w+) ="
    )
    homes = {}
    for folder in ("include", "src", "python/binding", "tests/cpp"):
        for path in [*(ROOT / folder).rglob("*.h"), *(ROOT / folder).rglob("*.cpp")]:
            scope = []
            for line in path.read_text().splitlines():
                if opened := re.fullmatch(r"namespace ?(\S*) \{", line):
                    scope.append(opened[1] or str(path))
                elif line.startswith("}  // namespace"):
                    scope.pop()
                elif named := definition.match(line):
                    name = "::".join([*scope, named[1] or named[2]])
                    assert homes.setdefault(name, path) == path, f"{name} is also in {path}"
    assert "restride::Tensor" in homes and len(homes) > 100


@pytest.mark.parametrize("module", [_core, rs.sparse], ids=["_core", "sparse"])
def test_the_installed_stubs_have_every_public_name_with_a_docstring(module):
    def public(names):
        return sorted(name for name in names if not name.startswith("_"))

    def check(scope, body):
        declared = {node.name: node for node in body if hasattr(node, "name")}
        assert public(declared) == public(vars(scope))
        for name in public(declared):
            assert len((ast.get_docstring(declared[name]) or "").split()) > 2, f"{scope}.{name}"
            if isinstance(declared[name], ast.ClassDef):
                check(getattr(scope, name), declared[name].body)

    path = Path(rs.__file__).with_name(module.__name__.removeprefix("restride.") + ".pyi")
    check(module, ast.parse(path.read_text()).body)


def test_the_manual_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in rs.__all__ if not re.search(rf"\b{name}\b", text)] == []


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_python_in_the_docs_runs_and_prints_what_it_says(page):
    printed = run_python("\n".join(blocks(page, "python")), env=os.environ | {"PYTHONUTF8": "1"})
    for shown in blocks(page, "output"):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_tables_and_the_chart_show_the_committed_results(tmp_path):
    def labels(folder):
        return re.findall(r">([^<]+)</text>", (folder / "docs/ratios.svg").read_text())

    subprocess.run([sys.executable, ROOT / "scripts/figures.py", tmp_path], check=True)
    assert labels(ROOT) == labels(tmp_path) and len(labels(ROOT)) > 90
    for page in ("README.md", "docs/benchmarks.md", "docs/reference/models.md"):
        text = (ROOT / page).read_text()
        assert text == (tmp_path / page).read_text(), "run `make figures`"
        assert text.count("<!-- figures:") == len(re.findall(r"[|.]\n<!-- end -->", text)) > 0


def test_the_example_and_the_docs_commands_work_without_a_hub(tmp_path):
    env = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "empty"),
        "PATH": f"{Path(RESTRIDE).parent}:{os.environ['PATH']}",
    }
    for _ in range(2):
        done = subprocess.run(
            [sys.executable, ROOT / "examples/reshard_gpt2.py", "out/gpt2"],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "generated" in done.stdout and "verified" in done.stdout
        assert (tmp_path / "out/gpt2" / shard_name(3)).exists()

    page = ROOT / "docs/reference/checkpoints.md"
    (tmp_path / "rules.json").write_text(blocks(ROOT / "docs/reference/models.md", "json")[1])
    subprocess.run(
        ["sh", "-ec", "".join(blocks(page, "sh"))],
        cwd=tmp_path,
        env=env,
        check=True,
        capture_output=True,
    )
    assert (tmp_path / "out/merged/model.safetensors").exists()


def test_the_cpp_example_builds_against_the_installed_library(tmp_path):
    build = ROOT / "build/release"
    if not list(build.glob("src/librestride.so*")):
        pytest.skip("the C++ library is not built; `make test` builds it")
    for command in (
        ["cmake", "--install", build, "--component", "cpp", "--prefix", tmp_path / "prefix"],
        [
            "cmake",
            "-S",
            ROOT / "examples/cpp",
            "-B",
            tmp_path / "b",
            "-GNinja",
            f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix",
        ],
        ["cmake", "--build", tmp_path / "b"],
        [tmp_path / "b/example"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        "rank 0: 0 3 -1 1 4 -1",
        "rank 1: 2 5 -1",
        "passes: 1, last: 2",
        "sum: 2",
        "refused: cat: the list is empty; give at least one tensor",
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["moves", "redistribute"],
        pytest.param([], marks=pytest.mark.long),
    ],
    ids=["some", "all"],
)
def test_bench_runs_its_suites_and_saves_the_results(tmp_path, names):
    outputs = "--json", tmp_path / "b.json", "--chart", tmp_path / "b.png"
    done = cli("bench", "--quick", *outputs, *names)
    assert done.returncode == 0, done.stderr
    suites = json.loads((tmp_path / "b.json").read_text())["suites"]
    assert list(suites) == (names or list(BENCH_SUITES)) and all(suites.values())
    assert set(suites["moves"][0]["timings"]) == {"restride", "torch", "copy"}
    assert all(row["case"] in done.stdout for row in suites["moves"])
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_take_turns_in_every_order_and_a_peer_gets_its_best():
    seconds = {"ours": 2.0, "peer by one way": 3.0, "peer by another": 1.0}
    turns = []

    def timer(name):
        turns.append(name)
        return seconds[name]

    timings = measure.race({name: name for name in seconds}, 30, timer)
    assert {name: timing.seconds for name, timing in timings.items()} == {"ours": 2, "peer": 1}
    assert len({tuple(turns[i : i + 3]) for i in range(0, len(turns), 3)}) == 6


@pytest.mark.cuda
def test_bench_runs_every_suite_on_a_gpu(tmp_path):
    done = cli("bench", "--quick", "--device", "cuda", "--json", tmp_path / "b.json")
    assert done.returncode == 0, done.stderr
    suites = json.loads((tmp_path / "b.json").read_text())["suites"]
    assert list(suites)[:4] == ["moves", "permutations", "fusion", "layers"]
    assert all(suites.values())


@pytest.mark.long
def test_without_a_gpu_its_bench_says_what_is_missing():
    done = cli("bench", "--device", "cuda", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert_refused(done, "bench: cuda is unavailable", "NVIDIA driver")
