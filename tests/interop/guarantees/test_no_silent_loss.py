"""Uses that look harmless, and could lose values or leave stale ones with no word said."""

import json
import resource
from pathlib import Path

import pytest
import torch
from harness import (
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_weights,
    checkpoint,
    flip_bit_in,
    refuse,
    run,
    run_json,
    unzip,
    zip_up,
)
from safetensors.torch import load, load_file
from torch.export.pt2_archive._package import package_pt2


def test_a_second_externalize_spares_the_file_of_the_first():
    model = archive(Scorer())
    run("externalize in.pt2 --match table.weight --to w.st -o in.pt2")
    refuse("externalize in.pt2 --match head.weight --to w.st -o in.pt2", "w.st", "table.weight")
    assert "hed.*" in run("externalize in.pt2 --match head.weight --match 'hed.*' --to v.st -o in.pt2").stderr
    run("materialize in.pt2 --weights w.st --weights v.st -o out.pt2")
    assert_weights("out.pt2", model.state_dict())


def test_an_xl_file_keeps_only_what_was_not_taken_from_it():
    model, spare = archive(Scorer()), {"a": torch.arange(3), "z": torch.ones(5, dtype=torch.uint8)}
    run("externalize in.pt2 --match table.weight --to w.st -o in.pt2")
    checkpoint(load_file("w.st") | spare, "w.st")
    zip_up(unzip("in.pt2") | {"xl_model_weights/tables": Path("w.st").read_bytes()}, "in.pt2")
    run("materialize in.pt2 -o out.pt2")
    assert_weights("out.pt2", model.state_dict())
    torch.testing.assert_close(load(unzip("out.pt2")["xl_model_weights/tables"]), spare)
    run("externalize out.pt2 --match table.weight --to v.st -o out.pt2")
    refuse("materialize out.pt2 -o again.pt2", "table.weight")


def test_a_folder_never_gets_both_a_single_file_and_an_index():
    archive(Scorer())
    for folder, first, second in (("a", "", "--max-shard-size 99"), ("b", "--max-shard-size 99", "")):
        Path(folder).mkdir()
        run(f"extract in.pt2 -o {folder} {first}")
        refuse(f"extract in.pt2 -o {folder} {second}", "is there already")
    assert "3 shards of an earlier run" in run("extract in.pt2 -o b --max-shard-size 1GB").stderr


def test_more_shards_than_a_process_may_keep_open():
    tensors = {f"w{i}": torch.full((2,), i) for i in range(400)}
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    Path("shards").mkdir()
    run(f"extract {checkpoint(tensors)} --max-shard-size 1 -o shards", **few_files)
    assert len(list(Path("shards").iterdir())) == 401
    run("extract shards -o whole.safetensors", **few_files)
    assert_weights("whole.safetensors", tensors)


def test_ties_reach_along_a_chain_in_any_order():
    archive(Bag({name: torch.zeros(3) for name in "abcd"}))
    run(f"apply-delta in.pt2 {checkpoint({'a': torch.ones(3)})} --tie b=c --tie a=b -o out.pt2")
    assert_weights("out.pt2", {name: torch.full((3,), float(name != "d")) for name in "abcd"})


def test_a_slice_of_a_changed_tensor_is_not_called_unchanged():
    flat = torch.zeros(12)
    archive(Bag({"qkv": flat[:9], "k": flat[3:6], "rest": flat[9:]}))
    report = run_json(f"apply-delta in.pt2 {checkpoint({'qkv': torch.ones(9)})} -o out.pt2")
    assert report["unchanged"] == ["rest"] and report["notes"] == ["k may change too: it shares storage with qkv"]


def test_a_glob_with_a_model_means_the_same_in_every_command():
    def save(path, value):
        held = {"a": ["own", "both"], "b": ["both"]}
        bags = {model: Bag({name: torch.full((2,), value) for name in names}) for model, names in held.items()}
        package_pt2(path, exported_programs={name: torch.export.export(bag, (TOKENS,)) for name, bag in bags.items()})

    def names(line, key, expect=0):
        return {item["name"] for item in run_json(line, expect)[key]}

    save("in.pt2", 0.0)
    save("new.pt2", 1.0)
    assert names("extract in.pt2 --only 'a:*' -o w.st", "changes") == {"own", "a:both"}
    assert names("diff in.pt2 new.pt2 --exclude a:own", "tensors", 1) == {"a:both", "b:both"}
    assert names("apply-delta in.pt2 new.pt2 --exclude a:own --dry-run", "changes") == {"both"}
    refuse("extract in.pt2 --only 'a*' -o w.st", "no tensor")


def test_diff_says_how_it_matched_and_what_it_left_out():
    model = Scorer()
    for name in ("old", "new"):
        torch.export.save(torch.export.export(model, (TOKENS,)), f"{name}.pt2", extra_files={"vocabulary": name})
    assert "vocabulary" in run("diff old.pt2 new.pt2").stderr
    checkpoint({f"module.{name}": tensor for name, tensor in model.state_dict().items()})
    assert "module." in run("diff old.pt2 new.safetensors").stderr


def test_saved_outputs_replace_no_input_and_wait_for_the_last_refusal():
    archive(Scorer())
    refuse("benchmark in.pt2 --forward --save-outputs in.pt2", "would replace")
    Path("other.json").write_text(json.dumps({"benchmarks": []}))
    refuse("benchmark in.pt2 --forward --repetitions 1 --save-outputs out.st --baseline other.json", "baseline")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("diff in.pt2 in.pt2 --rtol 1%", "1%"),
        ("materialize in.pt2 --inputs in.pt2", "-o"),
        ("materialize in.pt2 --shard-tables '*'", "--shard"),
        ("extract in.pt2 --shard-tables '*' -o w.st", "--shard"),
        ("apply-delta in.pt2 in.pt2 --in-place --dry-run", "one of"),
        ("benchmark in.pt2 --forward --atol 1", "--expect-outputs"),
    ],
)
def test_a_flag_is_never_taken_and_ignored(line, words):
    archive(Scorer())
    refuse(line, words)


def test_an_output_spares_what_it_is_made_from():
    checkpoint(archive(Scorer()).state_dict(), "w.st")
    for line in ("materialize in.pt2 --weights w.st", "apply-delta in.pt2 w.st", "extract w.st --only 'head.*'"):
        refuse(f"{line} -o ./w.st", "would replace w.st")
    run("externalize in.pt2 --match table.weight --to table.st -o in.pt2")
    refuse("extract in.pt2 --only 'head.*' -o table.st", "table.weight", "would be lost")
    refuse("apply-delta in.pt2 w.st -o --saturate", "looks like a flag")


@pytest.mark.parametrize(
    "line",
    ["apply-delta in.pt2 w.st -o out", "materialize in.pt2 --weights w.st", "extract w.st -o out", "diff in.pt2 w.st"],
)
def test_a_rule_that_matches_nothing_is_named(line):
    checkpoint(archive(Scorer()).state_dict(), "w.st")
    Path("map.json").write_text('{"rules": [{"transpose": "tabel.weight"}]}')
    assert not run(f"{line} --exclude 'head.*' --only '*' --rename table=table").stderr
    warnings = run(
        f"{line} --exclude 'hed.*' --only '*' --only no --rename x=y --rename-regex q=z --map map.json"
    ).stderr
    assert all(
        rule in warnings for rule in ("--exclude hed.*", "--only no", "--rename x", "--rename-regex q", "rule 1")
    )
    assert len(warnings.splitlines()) == 5


def test_damage_and_a_stale_version_are_mentioned():
    model = archive(Scorer())
    run(f"apply-delta in.pt2 {checkpoint(model.state_dict(), version='2')} -o sound.pt2")
    assert "called version 2" in run("apply-delta sound.pt2 in.pt2 --dry-run").stderr
    flip_bit_in("in.pt2", model.table.weight)
    assert "damaged" in run("diff sound.pt2 in.pt2", 1).stderr and "damaged" in run("inspect in.pt2 --stats").stderr
