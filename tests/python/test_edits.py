"""Rules that rename, drop, fuse, split, stack, transpose and pad, and their inverses."""

import json
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import restride as rs
import restride.torch as rst
from helpers import ROOT, assert_holds, assert_refused, cli, distinct, reshard, save, shard_name
from model_zoo import tiny_model

CONFIG = {"heads": 4, "kv": 2, "vocab_size": 5}
Q, K, V = distinct(8, 3), distinct(4, 3, start=100), distinct(4, 3, start=200)
QKV = {"a.q.w": Q, "a.k.w": K, "a.v.w": V}
FUSE = {"fuse": ["*.q.*", "*.k.*", "*.v.*"], "to": "*.qkv.*", "sizes": ["heads", "kv", "kv"]}
EXPERTS = {f"l.7.e.{i}.w": distinct(2, 3, start=10 * i) for i in range(11)}
STACK = {"stack": "l.#.e.#.w", "to": "l.#.w"}
CASES = {
    "rename": ({"rename": "*.q.*", "to": "new.*.query.*"}, {"a.q.w": Q}, {"new.a.query.w": Q}),
    "fuse": (FUSE, QKV, {"a.qkv.w": torch.cat([Q, K, V])}),
    "fuse by groups": (
        FUSE | {"groups": "kv"},
        QKV,
        {"a.qkv.w": torch.cat([Q[:4], K[:2], V[:2], Q[4:], K[2:], V[2:]])},
    ),
    "split": (
        {"split": "w", "to": ["a", "b"], "dim": -1, "sizes": [1, 2]},
        {"w": Q},
        {"a": Q[:, :1], "b": Q[:, 1:]},
    ),
    "stack": (STACK, EXPERTS, {"l.7.w": torch.stack(list(EXPERTS.values()))}),
    "stack last": (STACK | {"dim": 2}, EXPERTS, {"l.7.w": torch.stack(list(EXPERTS.values()), 2)}),
    "unstack": (
        {"unstack": "w", "to": "w#", "dim": 1},
        {"w": K},
        {f"w{i}": K[:, i] for i in range(3)},
    ),
    "transpose": ({"transpose": "*.[qk].w"}, QKV, {"a.q.w": Q.T, "a.k.w": K.T, "a.v.w": V}),
    "pad": (
        {"pad": "e", "size": "vocab_size", "multiple": 4},
        {"e": Q[:5]},
        {"e": torch.cat([Q[:5], torch.zeros(3, 3)])},
    ),
    "add": ({"add": "*.s", "beside": "*.q.w", "value": 2}, QKV, QKV | {"a.s": torch.tensor(2.0)}),
}


def rules_file(folder, *rules, **more):
    (folder / "rules.json").write_text(json.dumps({"rules": rules, **more}))
    return folder / "rules.json"


@pytest.mark.parametrize("layout", ["full", "fsdp=3"])
@pytest.mark.parametrize(("rule", "before", "after"), CASES.values(), ids=CASES)
def test_each_rule_and_its_inverse(tmp_path, rule, before, after, layout):
    rules = rules_file(tmp_path, rule)
    rs.reshard(save(tmp_path / "whole", before, CONFIG), tmp_path / "source", layout)
    rs.reshard(tmp_path / "source", tmp_path / "edited", layout, rules=rules, verify=True)
    rs.reshard(tmp_path / "edited", tmp_path / "merged")
    assert_holds(tmp_path / "merged/model.safetensors", after)
    rs.reshard(tmp_path / "edited", tmp_path / "back", rules=rules, invert=True, verify=True)
    assert_holds(tmp_path / "back/model.safetensors", before)
    state = {name: torch.empty(x.shape) for name, x in after.items()}
    rst.load(state, tmp_path / "source", rules=rules)
    assert all(torch.equal(state[name], x) for name, x in after.items())


def random_edit(choose, tensors):
    """A rule, which it applies to `tensors` by PyTorch's own functions."""
    name = choose.choice(sorted(tensors))
    x = tensors.pop(name)
    dim, other = (choose.randrange(x.ndim) for _ in range(2))
    size = x.shape[dim]
    kind = choose.choice(["transpose", "pad", "split", "unstack"])
    if kind == "split" and size > 1:
        groups = choose.choice([n for n in range(1, size) if size % n == 0])
        first = choose.randrange(1, size // groups)
        sizes, to = [first, size // groups - first], [name + "a", name + "b"]
        parts = x.unflatten(dim, (groups, -1)).split(sizes, dim + 1)
        tensors |= {key: part.flatten(dim, dim + 1) for key, part in zip(to, parts, strict=True)}
        return {"split": name, "to": to, "dim": dim, "sizes": sizes, "groups": groups}
    if kind == "unstack" and x.ndim > 1:
        tensors |= {f"{name}_{i}_": part for i, part in enumerate(x.unbind(dim))}
        return {"unstack": name, "to": name + "_#_", "dim": dim}
    if kind == "pad":
        zeros = torch.zeros_like(x.narrow(dim, 0, 1))
        tensors[name] = torch.cat([x] + [zeros] * (-size % 4), dim)
        return {"pad": name, "dim": dim, "size": size, "multiple": 4}
    tensors[name] = x.transpose(dim, other)
    return {"transpose": name, "dims": [dim, other]}


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_rules_on_shards_and_on_dequantized_weights(tmp_path, seed):
    choose = random.Random(seed)
    before = {"w": distinct(3, 6, 8)}
    source = tmp_path / "source"
    if seed % 4 == 0:  # its pieces are found only when they are needed
        dcp.save({"w": before["w"].mT.contiguous().mT}, checkpoint_id=source, no_dist=True)
    else:
        stored = before
        if seed % 2:
            stored = {"w": before["w"].sub(72).char(), "w_scale": distinct(3, 6, 1, start=1)}
            before = {"w": stored["w"] * stored["w_scale"]}
        cuts = rules_file(tmp_path, {"match": "w", "dim": 2, "segments": 2})
        rs.reshard(save(tmp_path / "whole", stored), source, "fsdp=2,tp=3", rules=cuts)
    after = dict(before)
    rules = rules_file(tmp_path, *(random_edit(choose, after) for _ in range(6)))
    rs.reshard(source, tmp_path / "out", rules=rules, dtype="f32", verify=True)
    assert_holds(tmp_path / "out/model.safetensors", after)
    rs.reshard(tmp_path / "out", tmp_path / "back", rules=rules, invert=True)
    assert_holds(tmp_path / "back/model.safetensors", before)


def test_a_dry_run_says_what_each_rule_did(tmp_path):
    source = save(tmp_path / "source", QKV | {"a.junk": distinct(1)}, CONFIG)
    cut = {"match": "*.qkv.w", "dim": 0, "segments": [{"heads": 4}, {"heads": 2}, {"heads": 2}]}
    rules = rules_file(tmp_path, {"drop": "*junk"}, FUSE, {"transpose": "b.*"}, cut)
    done = cli("reshard", source, tmp_path / "out", "--to", "tp=2", "--rules", rules, "--dry-run")
    for line in [
        "rule 1 (drop): 1 tensor, 'a.junk'",
        "rule 2 (fuse): 3 tensors, 'a.k.w', 'a.q.w', 'a.v.w'",
        "  it made: 1 tensor, 'a.qkv.w'",
        "rule 3 (transpose): matched nothing",
        "rule 4 (cut dimension 0): 1 tensor, 'a.qkv.w'",
    ]:
        assert line in done.stdout.splitlines()
    output = reshard(source, tmp_path / "out", "tp=2", "--rules", rules)
    assert_holds(output / shard_name(1), {"a.qkv.w": torch.cat([Q[4:], K[2:], V[2:]])})
    back = cli("reshard", output, tmp_path / "back", "--to", "full", "--rules", rules, "--invert")
    assert "not brought back: what rule 1 dropped" in back.stdout


@pytest.mark.parametrize("base", [True, "llama", "qwen3", None])
def test_rules_extend_the_built_in_ones(tmp_path, base):
    tiny_model("llama").save_pretrained(tmp_path / "source")
    rs.reshard(tmp_path / "source", tmp_path / "plain", "tp=2")
    expected = load_file(tmp_path / "plain" / shard_name(1))
    del expected["model.norm.weight"]
    rules = [{"drop": "model.norm.*"}]
    if base:  # without rules that cut, there is no need to say so
        rules.append({"match": "lm_head.weight", "dim": None})
        expected["lm_head.weight"] = load_file(tmp_path / "source/model.safetensors")[
            "lm_head.weight"
        ]
    file = rules_file(tmp_path, *rules, extends=base)
    rs.reshard(tmp_path / "source", tmp_path / "out", "tp=2", rules=file)
    assert_holds(tmp_path / "out" / shard_name(1), expected)


@pytest.mark.parametrize("format", ["safetensors", "vllm"])
def test_no_built_in_rule_cuts_a_transposed_weight(tmp_path, format):
    tiny_model("llama").save_pretrained(tmp_path / "source")
    rules = rules_file(tmp_path, {"transpose": "*.q_proj.weight"})
    flags = "--to", "tp=2", "--rules", rules, "--format", format
    done = cli("reshard", tmp_path / "source", tmp_path / "out", *flags)
    assert_refused(done, "q_proj", "has been rearranged")


def test_scales_follow_their_weights(tmp_path):
    codes = {
        f"a.{x}.weight": distinct(n, 130).to(torch.float8_e4m3fn)
        for x, n in [("q", 256), ("k", 70)]
    }
    scales = {
        "a.q.weight_scale_inv": distinct(2, 2),
        "a.k.weight_scale_inv": distinct(1, 2, start=9),
    }
    source = save(tmp_path / "source", codes | scales)
    fuse = {"fuse": ["*.q.weight", "*.k.weight"], "to": "*.qk.weight", "sizes": [256, 70]}
    rules = rules_file(tmp_path, fuse, {"rename": "a.qk.weight", "to": "b.weight"})
    output = reshard(source, tmp_path / "out", "full", "--rules", rules)
    expected = {"b.weight": codes, "b.weight_scale_inv": scales}
    assert_holds(
        output / "model.safetensors", {k: torch.cat([*x.values()]) for k, x in expected.items()}
    )
    back = reshard(output, tmp_path / "back", "full", "--rules", rules, "--invert")
    assert_holds(back / "model.safetensors", codes | scales)
    for rule, cause in [
        ({"fuse": ["*.k.*", "*.q.*"], "to": "*.kq.*"}, "within a block of 128"),
        ({"transpose": "*_scale_inv"}, "tear apart"),
    ]:
        flags = "--to", "full", "--rules", rules_file(tmp_path, rule)
        assert_refused(cli("reshard", source, tmp_path / "bad", *flags), cause)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"rename": "a.q.w", "to": "a.k.w"}, "the name 'a.k.w' to a second tensor"),
        ({"rename": "*.q.*", "to": "*"}, "as many * and #"),
        ({"rename": "*"}, 'needs "to"'),
        ({"rename": "*", "to": "*", "dim": 0}, "unknown key 'dim'"),
        ({"drop": "*"}, "drop every tensor"),
        ({"fuse": ["*.q.*", "*.x.*"], "to": "*.qx.*"}, "there is no 'a.x.w'"),
        ({"fuse": ["*.q.*", "*.q.*"], "to": "*.qq.*"}, "twice"),
        (
            {"fuse": ["*.q.*", "*.k.*"], "to": "*.qk.*", "dim": 1},
            "'a.q.w' is float32 of shape (8, 3)",
        ),
        (FUSE | {"sizes": [2, 4, 2]}, "its share of 16 is 4"),
        (FUSE | {"sizes": ["absent", 2, 2]}, 'lacks "absent"'),
        (FUSE | {"groups": 8}, "4 does not divide into 8 groups"),
        ({"split": "a.q.w", "to": ["a", "b", "c"]}, "8 does not divide into 3"),
        ({"stack": "e#", "to": "e"}, "there is no 'e1'"),
        ({"transpose": "*", "dims": [0, 2]}, "no dimension 2"),
        ({"pad": "*"}, 'needs "multiple"'),
        ({"pad": "*", "multiple": 2**40}, 'needs "multiple"'),
        ({"trim": "a.k.w", "size": 5}, "shorter than 5"),
        ({"match": "*", "stage": "middle"}, 'needs "stage"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rules(tmp_path, rule, cause):
    source = save(tmp_path / "source", QKV | {"e0": Q + 1, "e2": Q + 2}, CONFIG)
    with pytest.raises(ValueError, match=r"\.json'") as error:
        rs.reshard(source, tmp_path / "out", rules=rules_file(tmp_path, rule))
    assert cause in str(error.value) and not (tmp_path / "out").exists()


def test_an_inverse_needs_the_sizes_and_a_base_must_exist(tmp_path):
    source = save(tmp_path / "source", QKV)
    for rule in [{"fuse": ["a", "b"], "to": "c"}, {"pad": "a", "multiple": 2}]:
        with pytest.raises(ValueError, match=r'rule 1 needs "sizes?" to be inverted'):
            rs.reshard(source, tmp_path / "out", rules=rules_file(tmp_path, rule), invert=True)
    with pytest.raises(ValueError, match='extends "lama", which is no'):
        rs.reshard(source, tmp_path / "out", rules=rules_file(tmp_path, extends="lama"))


def test_a_pattern_of_many_wildcards_is_quick_to_fail(tmp_path):
    rule = {"rename": "*a" * 30 + "b", "to": "*" * 30}
    rs.reshard(
        save(tmp_path / "source", {"a" * 200: Q}), tmp_path / "o", rules=rules_file(tmp_path, rule)
    )
    assert_holds(tmp_path / "o/model.safetensors", {"a" * 200: Q})


def test_the_docs_rules(tmp_path):
    page = (ROOT / "docs/reference/models.md").read_text()
    (tmp_path / "rules").write_text(page.split("```json")[1].split("```")[0])
    model = tiny_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "source")
    output = reshard(tmp_path / "source", tmp_path / "out", "tp=2", "--rules", tmp_path / "rules")
    assert load_file(output / shard_name(1))["model.embed_tokens.weight"].shape == (64, 64)
    back = reshard(output, tmp_path / "back", "full", "--rules", tmp_path / "rules", "--invert")
    expected = load_file(tmp_path / "source/model.safetensors")
    renamed = {name.replace("model.", "backbone."): x for name, x in expected.items()}
    assert_holds(back / "model.safetensors", renamed)
