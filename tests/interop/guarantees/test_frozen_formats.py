"""Files of each format as each release wrote them. They are never written again, and every later pt2kit must open them."""

import json
import shutil
from pathlib import Path

import pytest
from harness import FIXTURES, assert_same_state, assert_weights, checkpoint, refuse, run, run_json, unzip, zip_up
from safetensors.torch import load_file

OLD, NEW = (load_file(FIXTURES / f"v1/{side}.safetensors") for side in ("old", "new"))


@pytest.fixture(autouse=True, params=["v1", "v2", "v4", "v7"])
def release(request, in_empty_folder):
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)
    return request.param


def test_a_packed_delta_in_every_mode():
    report = run_json("inspect packed.safetensors")
    assert 0 < report["bytes"] <= Path("packed.safetensors").stat().st_size
    forms = {tensor["form"] for tensor in report["delta"]["tensors"]}
    assert forms == {"unchanged", "sparse", "rows", "dense"}
    run("apply-delta old.pt2 packed.safetensors -o out.pt2")
    assert_weights("out.pt2", NEW)


def test_a_packed_delta_of_four_bit_floats():
    folder = FIXTURES / "v7"
    run(f"apply-delta {folder}/f4-old.safetensors {folder}/f4-packed.safetensors -o out.safetensors")
    assert_weights("out.safetensors", load_file(folder / "f4-new.safetensors"))


def test_xl_weights_and_notes():
    assert run_json("inspect xl.pt2")["version"] == "2"
    run("materialize xl.pt2 -o out.pt2")
    assert_weights("out.pt2", NEW)


def test_rows_elements_and_lineage():
    refuse("apply-delta old.pt2 rows.safetensors -o out.pt2", "is for version 2")
    run("apply-delta old.pt2 rows.safetensors --allow unknown-base -o out.pt2")
    dense = OLD["dense"].clone()
    dense[[0, 9]] = NEW["dense"][[0, 9]]
    assert_weights(
        "out.pt2", OLD | {"table.weight": NEW["table.weight"], "head.weight": NEW["head.weight"], "dense": dense}
    )
    refuse("apply-delta out.pt2 rows.safetensors -o again.pt2", "version")


def test_a_journal_rolls_back():
    refuse("inspect interrupted.pt2", "in-place update")
    run("materialize interrupted.pt2 -o out.pt2")
    assert Path("interrupted.pt2").read_bytes() == Path("old.pt2").read_bytes()


def test_a_checkpoints_version_and_journal():
    shutil.copytree(FIXTURES / "v2", "second")
    assert run_json("inspect second/versioned")["version"] == "2"
    refuse("inspect second/interrupted", "in-place update")
    run(f"apply-delta second/interrupted {checkpoint({'dense': OLD['dense']})} --in-place")
    shards = [load_file(path) for path in Path("second/interrupted").glob("*.safetensors")]
    assert_same_state({name: tensor for shard in shards for name, tensor in shard.items()}, OLD)


def test_a_shard():
    run("materialize xl.pt2 --weights shard.safetensors -o out.pt2")
    assert_weights("out.pt2", OLD)


def test_a_map():
    parts = {f"saved.dense.{i}": value for i, value in enumerate(NEW["dense"])}
    checkpoint(parts | {"saved.sparse": NEW["sparse"].t()}, "parts.safetensors")
    run("apply-delta old.pt2 parts.safetensors --map map.json --allow unread -o out.pt2")
    assert_weights("out.pt2", OLD | {name: NEW[name] for name in ("dense", "sparse")})


def test_a_baseline():
    saved = json.loads(Path("baseline.json").read_text())
    report = run_json("benchmark old.pt2 --baseline baseline.json --ignore-mismatch --max-regression 1e12")
    assert report["verdict"] == "pass" and report["context"]["workload"] == saved["context"]["workload"]
    medians = {row["run_name"]: row["real_time"] / 1e3 for row in saved["benchmarks"] if row["run_type"] == "aggregate"}
    assert {"open", "materialize"} <= {row["name"] for row in report["gate"]}
    for row in report["gate"]:
        assert row["baseline_seconds"] == pytest.approx(medians[row["name"]])


@pytest.mark.parametrize(
    ("file", "version", "line"),
    [
        ("packed.safetensors", b'"pt2kit.packed":"1"', "apply-delta old.pt2 packed.safetensors -o out.pt2"),
        ("map.json", b'"version": 1', "apply-delta old.pt2 new.safetensors --map map.json -o out.pt2"),
        ("baseline.json", b'"format_version": 1', "benchmark old.pt2 --baseline baseline.json"),
        ("interrupted.pt2.pt2-journal", b"PT2KITJ\n\1", "materialize interrupted.pt2 -o out.pt2"),
        ("pt2kit/notes.json", b'"format_version":1', "inspect xl.pt2"),
        ("xl_model_weights/model_param_config", b'"version":1', "inspect xl.pt2"),
    ],
)
def test_a_later_version_is_refused(file, version, line):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    later = version.replace(b"1", b"9").replace(b"\1", b"\x09")
    if "/" in file:
        files = unzip("xl.pt2")
        zip_up(files | {file: files[file].replace(version, later)}, "xl.pt2")
    else:
        Path(file).write_bytes(Path(file).read_bytes().replace(version, later))
    refuse(line, "upgrade pt2kit")
