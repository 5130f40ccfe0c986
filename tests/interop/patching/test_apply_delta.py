import os
import pty
import resource
import signal
import subprocess
import zipfile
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
    folder_digest,
    refuse,
    run,
    run_json,
    unzip,
    zip_up,
)
from torch.export.pt2_archive._package import load_pt2, package_pt2

APPLY = "apply-delta in.pt2 new.safetensors -o out.pt2"


def test_each_cast_is_reported():
    archive(Bag({"w": torch.zeros(5000).half()}))
    values = torch.randn(5000) * 10.0 ** torch.randint(-10, 3, (5000,))
    checkpoint({"w": values})
    digest = folder_digest()
    (change,) = run_json("apply-delta in.pt2 new.safetensors --dry-run")["changes"]
    assert folder_digest() == digest
    assert (change["from"], change["to"], change["flushed_to_zero"]) == (
        "float32",
        "float16",
        (values.half() == 0).sum(),
    )
    assert change["max_error"] == (values.double() - values.half().double()).abs().max()


@pytest.mark.parametrize(
    ("target", "fits", "does_not"),
    [
        (torch.int8, torch.tensor([-128.0]), torch.tensor([128])),
        (torch.uint8, torch.tensor([255]), torch.tensor([-1])),
        (torch.bool, torch.tensor([1.0]), torch.tensor([2])),
        (torch.float32, torch.tensor([2**24]), torch.tensor([2**24 + 1])),
        (torch.float64, torch.tensor([-(2**63)]), torch.tensor([2**63 - 1])),
        (torch.int64, torch.tensor([-(2.0**63)]), torch.tensor([2.0**63])),
        (torch.int32, torch.tensor([True]), torch.tensor([torch.nan])),
    ],
)
def test_integers_cast_exactly_or_not_at_all(target, fits, does_not):
    archive(Bag({"w": torch.zeros(1, dtype=target)}))
    checkpoint({"w": does_not})
    refuse(f"{APPLY} --saturate --allow-nan", "w:", "exactly")
    checkpoint({"w": fits})
    run(APPLY)
    assert_weights("out.pt2", {"w": fits.to(target)})


def test_a_refusal_names_every_fault():
    archive(Bag({"a": torch.zeros(2).half(), "b": torch.zeros(2).to(torch.float8_e4m3fn), "c": torch.zeros(2)}))
    checkpoint({"a": torch.tensor([1e6, -1e6]), "b": torch.tensor([0, torch.inf]), "c": torch.tensor([0, torch.nan])})
    refuse(APPLY, "a: 2 float32 values", "b: 1 float32 value", "c:", "--saturate", "--allow-nan")
    run(f"{APPLY} --saturate --allow-nan")
    assert_weights(
        "out.pt2", {"b": torch.tensor([0, 448.0]).to(torch.float8_e4m3fn), "c": torch.tensor([0, torch.nan])}
    )


def test_a_scaled_tensor_is_never_cast_bare():
    archive(Bag({"weight": torch.zeros(4).bfloat16()}))
    checkpoint({"weight": torch.ones(4).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor(2.0)})
    refuse(f"{APPLY} --ignore-unknown", "weight_scale_inv")
    archive(Bag({"weight": torch.zeros(4, dtype=torch.int8), "scales": torch.ones(1)}))
    checkpoint({"weight": torch.ones(4)})
    refuse(APPLY, "scales")


def test_shared_storage_must_be_given_one_value():
    flat = torch.arange(12.0)
    archive(Bag({"all": flat, "twin": flat, "grid": flat[2:8].view(2, 3).t()}))
    new = torch.randn(12)
    agreeing = {"all": new, "twin": new.double(), "grid": new[2:8].view(2, 3).t()}
    for name in ("twin", "grid"):
        checkpoint({"all": new, name: agreeing[name] + 1})
        refuse(APPLY, name, "different values")
    checkpoint(agreeing)
    run(APPLY)
    assert_weights("out.pt2", agreeing | {"twin": new})


def test_several_models_in_one_transaction():
    models = {"left": Scorer(), "right": Scorer()}
    package_pt2(
        "in.pt2", exported_programs={name: torch.export.export(model, (TOKENS,)) for name, model in models.items()}
    )
    checkpoint({"head.bias": torch.ones(12)})
    refuse(APPLY, "left:head.bias", "--model")
    refuse(f"{APPLY} --model middle", "left, right")
    run(f"{APPLY} --model right")
    checkpoint({"left:head.bias": torch.zeros(12)})
    run("apply-delta out.pt2 new.safetensors -o out.pt2")
    programs = load_pt2("out.pt2").exported_programs
    assert [programs[name].state_dict["head.bias"].sum() for name in models] == [0, 12]


def test_equal_inputs_give_equal_bytes_and_permissions_stay():
    archive(Scorer(300_000))
    checkpoint({name: tensor.double() for name, tensor in Scorer(300_000).state_dict().items()})
    run(f"{APPLY} --threads 1")
    os.chmod("in.pt2", 0o640)
    os.symlink("in.pt2", "link.pt2")
    run("apply-delta link.pt2 new.safetensors -o link.pt2 --threads 40")
    assert Path("in.pt2").read_bytes() == Path("out.pt2").read_bytes()
    assert os.stat("in.pt2").st_mode & 0o777 == 0o640 and Path("link.pt2").is_symlink()


def test_damage_never_gets_a_fresh_crc():
    model = archive(Scorer())
    flip_bit_in("in.pt2", model.table.weight)
    checkpoint({"table.weight.rows": torch.tensor([9]), "table.weight.values": torch.ones(1, 16)})
    archive(Scorer(), "sound.pt2")
    for line in (
        APPLY,
        "apply-delta sound.pt2 in.pt2 -o out.pt2",
        "extract in.pt2 -o w.safetensors",
        "materialize in.pt2",
        "make-delta sound.pt2 in.pt2 -o d.safetensors",
        "externalize in.pt2 --match '*' --to w.safetensors -o out.pt2",
    ):
        refuse(line, "weight_0", "damaged")
    run("apply-delta in.pt2 new.safetensors --in-place")
    checkpoint({"head.bias": torch.ones(12)})
    run(APPLY)
    assert zipfile.ZipFile("out.pt2").testzip() == "in/data/weights/weight_0"


def test_a_full_disk_and_a_missing_folder_change_nothing():
    archive(Scorer(5000))
    checkpoint({"head.bias": torch.ones(12)})
    Path("out.pt2").write_text("precious")
    refuse(APPLY, "out.pt2", "too large", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)))
    refuse("apply-delta in.pt2 new.safetensors -o nowhere/out.pt2", "nowhere/out.pt2")
    refuse("apply-delta in.pt2 new.safetensors -o /proc/out.pt2", "/proc/out.pt2")
    refuse("apply-delta in.pt2 new.safetensors", "--in-place")


def test_a_terminal_shows_progress_and_ctrl_c_leaves_nothing():
    # Stride 0 makes a tiny archive that takes minutes to write out.
    archive(Bag({"vast": torch.ones(1).double().expand(2**31)}))
    digest = folder_digest()
    screen, terminal = pty.openpty()
    line = [os.environ["PT2"], "extract", "in.pt2", "--dtype", "float8_e5m2", "-o", "w.safetensors", "--threads", "1"]
    with subprocess.Popen(
        line, stderr=terminal, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        os.close(terminal)
        assert b"%" in os.read(screen, 200)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT and folder_digest() == digest


def test_in_place_refuses_folders_and_deflated_entries():
    archive(Scorer())
    checkpoint({"head.bias": torch.ones(12)})
    zip_up(unzip("in.pt2"), "small.zip", compression=zipfile.ZIP_DEFLATED)
    zipfile.ZipFile("in.pt2").extractall("tree")
    for path in ("small.zip", "tree"):
        refuse(f"apply-delta {path} new.safetensors --in-place", "-o")


def test_pytorch_refuses_an_archive_in_the_middle_of_an_update():
    archive(Scorer())
    content = bytearray(Path("in.pt2").read_bytes())
    content[content.rindex(b"PK\x05\x06") + 3] = ord("J")
    Path("in.pt2").write_bytes(content)
    with pytest.raises((RuntimeError, KeyError, zipfile.BadZipFile)):
        torch.export.load("in.pt2")
    refuse("inspect in.pt2", "in-place update")


def test_writers_take_turns():
    archive(Bag({"w": torch.zeros(8, 100_000)}))
    for row in range(8):
        checkpoint(
            {"w.rows": torch.tensor([row]), "w.values": torch.full((1, 100_000), row + 1.0)}, f"{row}.safetensors"
        )
    outputs = [["--in-place"], ["-o", "in.pt2"]]
    writers = [
        subprocess.Popen([os.environ["PT2"], "apply-delta", "in.pt2", f"{row}.safetensors", *outputs[row % 2]])
        for row in range(8)
    ]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert_weights("in.pt2", {"w": torch.arange(1.0, 9)[:, None].expand(8, 100_000)})


def test_no_renaming_hides_a_scale():
    archive(Bag({"fused": torch.zeros(2, 4)}))
    eights = torch.ones(4).to(torch.float8_e4m3fn)
    checkpoint({"e.0.weight": eights, "e.1.weight": eights, "e.1.weight_scale": torch.tensor(3.0)})
    Path("map.json").write_text('{"rules": [{"stack": "e.{i}.weight", "to": "fused"}]}')
    refuse(f"{APPLY} --map map.json --ignore-unknown", "e.1.weight_scale")
    refuse("extract new.safetensors --map map.json --dtype float32 -o w.st", "e.1.weight_scale")
    checkpoint({"p": torch.ones(4)}, "old.st")
    refuse("make-delta old.st new.safetensors --rename-regex 'e.1.weight$=p' --only p -o d.st", "e.1.weight_scale")
    run("externalize in.pt2 --match fused --to gone.st -o in.pt2")
    scaled = Path(checkpoint({"fused": torch.stack([eights] * 2), "fused_scale": torch.tensor(3.0)})).read_bytes()
    zip_up(unzip("in.pt2") | {"xl_model_weights/w": scaled}, "xl.pt2")
    refuse("materialize xl.pt2 -o out.pt2", "fused_scale")


def test_selection_and_models():
    for path in ("in.pt2", "new.pt2"):
        package_pt2(path, exported_programs={name: torch.export.export(Scorer(), (TOKENS,)) for name in "ab"})
    run("diff in.pt2 new.pt2 --exclude 'head.*' --exclude table.weight")
    assert [len(model["tensors"]) for model in run_json("inspect in.pt2 --only 'b:head.*'")["models"]] == [0, 2]
    run("apply-delta in.pt2 new.pt2 --model b -o out.pt2")
    run("diff out.pt2 new.pt2 --model b")
    run("diff out.pt2 in.pt2 --model a")


def test_replaced_weights_lose_their_version_and_a_tie_cannot_be_split():
    shared = torch.ones(3)
    archive(Bag({"a": shared, "b": shared}))
    run(f"apply-delta in.pt2 {checkpoint({'a': shared * 2}, version='2')} --in-place")
    run("materialize in.pt2 --weights new.safetensors -o out.pt2")
    assert run_json("inspect out.pt2")["version"] is None
    refuse(f"make-delta in.pt2 {checkpoint({'a': shared, 'b': -shared})} -o d.st", "tied to", "different values")
