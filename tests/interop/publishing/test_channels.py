"""Publishing, pulling and pruning, with transformers and PyTorch as the judges of each replica."""

import itertools
import json
import os
import resource
import shlex
import shutil
import signal
import threading
from pathlib import Path

import pt2kit
import pytest
import torch
import transformers
from harness import (
    FIXTURES,
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_answers_like,
    assert_same_state,
    assert_weights,
    bytes_read_by,
    checkpoint,
    compile_to,
    error_of,
    flip_bit_in,
    folder_digest,
    nudged,
    refuse,
    run,
    run_json,
    skeleton,
    tiny_llama,
    unzip,
    versions_of,
    zip_up,
)
from safetensors.torch import load_file
from servers import running, wait_for


def live_state(weights):
    return {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (torch.rand_like(parameter) < 0.05) * 0.25
    return model


@pytest.mark.parametrize("saved_as", ["shards", "pickle", "state dict"])
def test_transformers_loads_the_replica_of_a_tied_model(saved_as):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained("first", max_shard_size=2000 if saved_as == "shards" else "1GB")
    Path("first/additional_chat_templates").mkdir()
    for name in (template := "additional_chat_templates/tools.jinja", "optimizer.pt", "tf_model.h5", ".env"):
        Path("first", name).write_text(name)
    if saved_as == "pickle":
        os.remove("first/model.safetensors")
        torch.save(model.state_dict(), "first/pytorch_model.bin")
    assert ".env, optimizer.pt, tf_model.h5" in " ".join(run("publish channel first").stdout.split())
    for _ in range(2):
        train(model).save_pretrained("next")
        pt2kit.publish("channel", model.state_dict() if saved_as == "state dict" else "next")
        run("pull channel replica/")
        served = transformers.LlamaForCausalLM.from_pretrained("replica")
        assert torch.equal(served(TOKENS[None]).logits, model(TOKENS[None]).logits)
    assert Path("replica", template).exists() and not list(Path("replica").glob("*.[ph][t5]"))
    shutil.rmtree("replica/additional_chat_templates")
    assert "restored" in run("pull channel replica").stderr and Path("replica", template).exists()


@pytest.mark.parametrize("layout", ["2.6", "2.8", "deflated", "folder", "xl"])
def test_every_layout_of_archive_makes_a_replica_that_takes_deltas(layout):
    source = "in.pt2"
    if layout[0] == "2":
        shutil.copy(FIXTURES / f"older/torch-{layout}.pt2", source)
    else:
        archive(Scorer(rows=300))
    if layout == "deflated":
        zip_up(unzip(source), source, compression=8)
    if layout == "folder":
        shutil.unpack_archive(source, source := "folder", "zip")
    if layout == "xl":
        run("externalize in.pt2 --min-size 1000 -o in.pt2")
    run(f"publish channel {source}")
    run("pull channel old.pt2")
    run(f"extract {source} -o all.safetensors")
    state = {name: tensor for name, tensor in load_file("all.safetensors").items() if tensor.is_floating_point()}
    run(f"publish channel --delta {checkpoint(nudged(state, 0.5))} --new-version {'é' * 500}")
    run(f"apply-delta {source} new.safetensors -o expected.pt2")
    assert run_json("pull channel old.pt2")["way"] == "deltas"
    run("prune channel --keep 1 --grace 0")
    run("pull channel new.pt2")
    for replica in ("old.pt2", "new.pt2"):
        run(f"diff expected.pt2 {replica}")
        run(f"verify {replica}")


def test_a_compiled_package_follows_a_state_dict():
    model = archive(Scorer())
    compile_to("package.pt2", torch.export.load("in.pt2"))
    run("publish channel package.pt2")
    pt2kit.publish("channel", train(model).state_dict())
    run("pull channel replica.pt2")
    torch.testing.assert_close(torch._inductor.aoti_load_package("replica.pt2")(TOKENS), model(TOKENS))


def test_a_version_is_a_source_for_every_command():
    model = archive(Scorer())
    skeleton(Scorer, "empty.pt2")
    run("publish channel in.pt2")
    name = "step 2/@x; $(no)"
    run(f"publish channel {checkpoint(train(model).state_dict())} --new-version {shlex.quote(name)}")
    run("publish channel --revert 1")
    version = shlex.quote(f"channel@{name}")
    for line in (
        "materialize {} -o out.pt2",
        "materialize empty.pt2 --weights {} -o out.pt2",
        "apply-delta in.pt2 {} -o out.pt2",
        "externalize {} --min-size 1 --to w.safetensors -o e.pt2",
    ):
        run(line.format(version))
        assert_answers_like("out.pt2", model)
    assert_weights("w.safetensors", model.state_dict())
    run(f"make-delta channel {version} --like channel -o packed.safetensors")
    run("apply-delta channel packed.safetensors -o out.pt2")
    assert_answers_like("out.pt2", model)
    run(f"benchmark {version} --repetitions 1")
    report = run_json(f"inspect {version} --stats --only head.bias")
    assert report["version"] == name and report["models"][0]["tensors"][0]["stats"]["max"] == model.head.bias.max()
    assert "its newest version is 3" in error_of("inspect channel@4")
    refuse("apply-delta channel new.safetensors --in-place", "publish --delta")


def test_what_a_publish_refuses():
    state = archive(Scorer()).state_dict()
    skeleton(Scorer, "empty.pt2")
    Path("home").mkdir()
    Path("home/diary.txt").write_text("mine")
    shutil.copy("in.pt2", "flipped.pt2")
    flip_bit_in("flipped.pt2", state["head.bias"])
    spoilt = checkpoint(state | {"head.bias": state["head.bias"] * torch.nan}, "nan.safetensors")
    for line, words in {
        "home in.pt2": "diary.txt",
        "channel empty.pt2": "placeholder",
        "channel flipped.pt2": "CRC",
        f"channel {spoilt}": "--allow-nan",
        f"channel --delta {spoilt}": "not a channel",
        "channel in.pt2 --dtype bf16": "archive",
        "channel": "give one of",
    }.items():
        refuse(f"publish {line}", words)
    assert not Path("channel").exists()
    run("publish channel in.pt2 --new-version 2")
    archive(Bag(dict(a=torch.ones(1))), "other.pt2")
    run(
        f"make-delta {checkpoint(nudged(state, 1))} {checkpoint(nudged(state, 0.5), 'b.safetensors')} -o packed.safetensors"
    )
    part = checkpoint({"head.bias": torch.ones(12)}, "part.safetensors")
    for line, words in {
        "other.pt2": "not the model",
        spoilt: "NaN",
        part: "head.weight: the channel has it",
        "packed.safetensors": "--delta",
        "--delta packed.safetensors": "not the base",
        "--revert 7": "no version or tag 7",
        f"--delta {checkpoint(state, base_version='0')}": "is for version 0",
    }.items():
        refuse(f"publish channel {line} --new-version next", words)
    assert run_json("publish channel in.pt2 --dry-run")["version"] == "#2"
    refuse("publish channel@2 in.pt2", "--revert")
    refuse(f"publish channel in.pt2 --new-version {'v' * 1025}", "1024")
    refuse("publish channel in.pt2 --new-version \udcff", "UTF-8")
    assert run_json(f"publish channel --delta {checkpoint(state, base_version='2', version='own')}")["version"] == "own"


def test_a_pull_never_replaces_what_is_not_its_replica():
    state = {"w": torch.randn(500)}
    for channel in ("channel", "other"):
        run(f"publish {channel} {checkpoint(state)}")
    shutil.copytree("channel", "stale")
    for name in ("changed", "overwritten", "sound", "sound.safetensors"):
        run(f"pull channel {name}")
    run("pull other foreign")
    run(f"publish channel {checkpoint(state := nudged(state))}")
    run("apply-delta changed new.safetensors --in-place --new-version 1")
    checkpoint(state, "overwritten/model.safetensors")
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("mine")
    Path("empty").touch()
    archive(Scorer())
    for dest in (
        "changed",
        "overwritten",
        "foreign",
        "papers",
        "empty",
        "in.pt2",
        "new.safetensors",
        "other",
        "channel",
    ):
        refuse(f"pull channel {dest}", "not a replica")
    shutil.copytree("sound", "copy")
    for replica, file in {"copy": "copy/model.safetensors", "sound.safetensors": "sound.safetensors"}.items():
        assert run_json(f"pull channel {replica}")["way"] == "deltas"
        assert_same_state(load_file(file), state)
    before = folder_digest()
    assert not run_json("pull channel copy")["changed"] and folder_digest() == before
    refuse("pull stale copy", "stale copy")
    result = run("pull channel sound --json --exec 'echo $PT2_DEST; exit 3'", 1)
    assert json.loads(result.stdout)["exec_status"] == 3 and "sound\n" in result.stderr


def test_a_prune_waits_for_readers_and_clears_what_writers_left():
    states = [{"w": torch.randn(3_000_000)}]
    for _ in range(3):
        states.append(nudged(states[-1]))
    for state in states:
        pt2kit.publish("channel", state, snapshot=state is states[-1])
    abandoned, at_work = (Path(f"channel/objects/000000000{number}-feed.safetensors") for number in (4, 5))
    for path in (abandoned, at_work):
        path.write_text("x")
    reports = []
    pt2kit.pull(
        "channel", "slow", at=2, progress=lambda *_: reports or reports.append(run_json("prune channel --keep 1"))
    )
    assert_same_state(load_file("slow/model.safetensors"), states[1])
    assert reports[0]["objects_deleted"] == 0 and reports[0]["bytes_waiting"] > 12_000_000
    assert "was pruned" in error_of("pull channel other --at 2")
    assert run_json("prune channel --keep 3 --grace 1ms")["versions_kept"] == 1
    assert at_work.exists() and not abandoned.exists()
    assert sum(path.stat().st_size for path in Path("channel").rglob("*")) < 12_100_000
    refuse("prune channel --keep 0", "--keep")
    refuse("prune channel --keep 1 --grace soon", "duration")


def test_a_long_history_costs_a_reader_and_a_publisher_no_more():
    publisher, table = pt2kit.Publisher("channel"), torch.zeros(50, 2)
    publisher.publish({"table": table, "frozen": torch.randn(200_000)})
    for replica in ("far", "near"):
        run(f"pull channel {replica}")
    for step in range(1020):
        table[step % 50] = step
        publisher.publish_delta({"table.rows": torch.tensor([step % 50]), "table.values": table[step % 50][None]})
    assert [entry["number"] for entry in run_json("inspect channel")["versions"] if entry["snapshot_bytes"]] == [
        1,
        1001,
    ]
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))}
    assert "deltas" in run("pull channel near --at 1000", **few_files).stdout
    os.remove("channel/latest.json")
    for replica, way in {"near": "deltas", "far": "whole weights"}.items():
        assert way in run(f"pull channel {replica}", **few_files).stdout
        assert torch.equal(load_file(f"{replica}/model.safetensors")["table"], table)
    assert publisher.publish_delta({"table": table + 1})["number"] == 1022
    for number in range(1, 1001):
        os.remove(f"channel/log/{number:010}.json")
    run("publish channel --revert 1010")


def test_a_publisher_survives_a_refusal():
    state = {"w": torch.randn(100, 300).t(), "steps": torch.tensor(3)}
    publisher = pt2kit.Publisher("channel", dtype=torch.bfloat16)
    for version in (0, 1):
        publisher.publish(state, version)
    weights = pt2kit.load("channel")
    with pytest.raises(pt2kit.Error, match="NaN"):
        publisher.publish(state | {"w": nudged(state)["w"].index_fill(0, torch.tensor([299]), torch.nan)})
    state["w"] = nudged(state)["w"]
    changed = int((state["w"].bfloat16() != torch.from_dlpack(weights["w"])).sum())
    assert publisher.publish(state)["values_changed"] == changed > 0
    assert weights.pull("channel") and not weights.pull("channel")
    assert_same_state(live_state(weights), state | {"w": state["w"].bfloat16()})
    assert versions_of_log() == ["0", "1", "3"]


def test_a_publisher_reads_little_back():
    publisher, state = pt2kit.Publisher("channel"), {"w": torch.randn(4_000_000)}
    for _ in range(2):
        publisher.publish(state)
    state["w"][5] += 1
    assert bytes_read_by(publisher.publish, state) < 2_500_000


def versions_of_log():
    return [json.loads(path.read_text())["version"] for path in sorted(Path("channel/log").iterdir())]


@pytest.mark.parametrize("served_dtype", [torch.bfloat16, torch.float32])
def test_a_server_with_an_archive_follows_a_channel_of_state_dicts(served_dtype, recwarn):
    trained = Scorer(rows=300)
    archive(Scorer(rows=300).to(served_dtype))
    weights, publisher = pt2kit.load("in.pt2"), pt2kit.Publisher("channel", dtype="bfloat16")
    for version in ("a", "b", "c"):
        publisher.publish(train(trained).state_dict(), version)
        assert weights.pull("channel") and (weights.version, weights.modified) == (version, False)
        assert_same_state(
            live_state(weights),
            {name: value.bfloat16().to(served_dtype) for name, value in trained.state_dict().items()},
        )
    assert any("all the weights are fetched" in str(item.message) for item in recwarn) == (
        served_dtype == torch.float32
    )
    assert versions_of("channel") == ["a", "b", "c"]


def test_a_trainer_that_writes_during_a_publish_cannot_break_the_channel():
    """The version then holds values of different moments, but every reader gets the same ones."""
    weight, is_done = torch.zeros(4 << 20), threading.Event()

    def train():
        while not is_done.is_set():
            weight.add_(1)

    publisher = pt2kit.Publisher("channel")
    publisher.publish({"w": weight})
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(10):
            publisher.publish({"w": weight})
    finally:
        is_done.set()
        trainer.join()
    for entry in pt2kit.inspect("channel")["versions"]:
        assert pt2kit.load(f"channel@{entry['version']}").version == entry["version"]


def test_live_weights_that_were_changed_come_back_to_the_channel():
    states = [{"w": torch.randn(500), "b": torch.ones(3)}]
    states.append(states[0] | {"w": nudged(states[0])["w"]})
    for state in states:
        pt2kit.publish("channel", state)
    weights = pt2kit.load("channel@1")
    weights.apply_delta({"b": torch.zeros(3)})
    assert weights.modified and weights.pull("channel", at=1) and not weights.modified
    torch.from_dlpack(weights["w"])[states[0]["w"] != states[1]["w"]] += 1
    with pytest.warns(UserWarning, match="were written to"):
        prepared = weights.prepare_pull("channel")
    assert (weights.version, prepared.version) == ("1", "2")
    weights.commit(prepared)
    assert_same_state(live_state(weights), states[1])
    with weights.lease(), pytest.raises(pt2kit.Error, match="holds a lease"):
        weights.pull("channel")


def test_one_model_of_several_follows():
    programs = {name: torch.export.export(Scorer(), (TOKENS,)) for name in ("a", "b")}
    torch.export.pt2_archive._package.package_pt2("two.pt2", exported_programs=programs)
    run("publish channel two.pt2")
    weights, other = pt2kit.load("channel", model="b"), Scorer().state_dict()
    for model in ("a", "b"):
        pt2kit.publish("channel", other, model=model)
        assert weights.pull("channel") and not weights.modified
        assert_same_state(live_state(weights), dict(other if model == "b" else programs["b"].state_dict))


def test_versions_that_look_alike_stay_apart():
    names = ["a%2Fb", "a\\x01", "a\x01", "a/b"]
    for value, name in enumerate(names):
        pt2kit.publish("channel", {"w": torch.full([900], value)}, new_version=name)
    for first, second in itertools.permutations(names, 2):
        run(f"diff 'channel@{first}' 'channel@{second}'", 1)
    assert pt2kit.publish("channel", "channel@a%2Fb")["values_changed"] == 900


def test_weights_that_the_channel_lacks_do_not_keep_a_server_from_its_deltas():
    pt2kit.publish("channel", state := {"w": torch.randn(900)})
    weights = pt2kit.load(checkpoint(state | {"own": torch.ones(2)}, version="0"))
    weights.apply_delta({"own": torch.zeros(2)})
    with pytest.raises(pt2kit.Error, match="own: the channel has no values"):
        weights.pull("channel")
    with pytest.warns(UserWarning, match="no values for own"):
        assert weights.pull("channel", allow="missing-weights") and weights.modified
    assert not weights.pull("channel")


def test_a_follower_mends_a_replica_that_was_moved_or_removed():
    for value in (1, 2):
        pt2kit.publish("channel", {"w": torch.full([900], value)})
    line = "pull channel replica --follow --interval 20ms --exec 'echo $PT2_VERSION >> seen'"
    with running([os.environ["PT2"], *shlex.split(line)]):
        wait_for(Path("seen").exists)
        run("pull channel replica --at 1")
        wait_for(lambda: Path("seen").read_text() == "2\n2\n")
        os.rename("replica", "moved")
        wait_for(lambda: Path("seen").read_text() == "2\n2\n2\n")


def test_an_archive_replica_that_was_written_to_is_refused():
    state = archive(Scorer()).state_dict()
    run("publish channel in.pt2")
    run("pull channel replica.pt2")
    shutil.copy("replica.pt2", "copy.pt2")
    flip_bit_in("replica.pt2", state["table.weight"])
    run(f"publish channel --delta {checkpoint({'head.bias': torch.ones(12)})}")
    refuse("pull channel replica.pt2", "CRC")
    run("pull channel copy.pt2")


def test_each_adapter_goes_on_the_base_that_is_named():
    import peft

    tiny_llama().save_pretrained("base")
    publisher = pt2kit.Publisher("channel")
    publisher.publish("base", "base")
    for name in ("first", "second"):
        peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(name)
        publisher.publish_delta(name, on="base")
        run(f"apply-delta base {name} -o merged")
        run("diff channel merged")
    refuse("publish channel --delta first", "another adapter", "--revert VERSION")


def test_mistakes_that_would_otherwise_pass():
    state = {"w": torch.randn(9), "norm.bias": torch.zeros(4)}
    for channel in (Path("s3://models/policy"), "~/channel"):
        with pytest.raises(pt2kit.Error, match="no folder named"):
            pt2kit.Publisher(channel)
    pt2kit.publish("channel", state)
    with pytest.raises(pt2kit.Error, match="value.bias"):
        pt2kit.publish("channel", state | {"value.bias": torch.zeros(4)})
    pt2kit.publish("channel", state | {"tied.bias": state["norm.bias"]})


def test_a_child_that_is_forked_during_a_publish_can_publish():
    publisher, statuses = pt2kit.Publisher("channel"), []
    publisher.publish({"w": torch.zeros(900)})
    state = {"w": torch.ones(900)}

    def fork_once(*_):
        if not statuses and not (child := os.fork()):
            signal.alarm(20)
            os._exit(publisher.publish(state)["number"])
        statuses.append(statuses or os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    assert publisher.publish({"w": torch.full([900], 2.0)}, progress=fork_once, threads=1)["number"] == 3
    assert statuses[0] == 2


def test_the_factors_of_an_adapter_do_not_begin_a_channel():
    factors = {f"base_model.model.proj.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    with pytest.raises(pt2kit.Error, match="only the factors of a LoRA"):
        pt2kit.Publisher("channel").publish(factors)
    pt2kit.Publisher("channel").publish(factors | {"base_model.model.proj.weight": torch.ones(2, 2)})
