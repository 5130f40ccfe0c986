"""What users' programs may rely on, against tests/fixtures/surface. A line there is never changed or removed.

An addition fails too, so that it is deliberate: PT2KIT_RECORD_SURFACE=1 adds its lines.
"""

import inspect
import os
import re
import shutil
from pathlib import Path

import pt2kit
import pt2kit.distributed
import pytest
import torch
from harness import COMMANDS, FIXTURES, Scorer, archive, checkpoint, compile_to, output_of, run, run_json
from quantizers import BLOCK_FP8, by_vllm, folder

PREFIX = Path(os.environ["PT2"]).parents[1]


def symbols():
    lines = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", PREFIX / "lib/libpt2kit.so.1")
    return set(lines.split())


def fields():
    """With their positions, since a program may initialize a struct by position."""
    for header in (PREFIX / "include/pt2kit").iterdir():
        text = re.sub(r"//.*", "", header.read_text())
        for name, body in re.findall(r"^struct (\w+)[^;{]*\{\n(.*?)^\};", text, re.DOTALL | re.MULTILINE):
            members = re.findall(r"^  (\S[^=\n]*? \w+)(?: = .*)?;", body, re.MULTILINE)
            yield from (
                f"{name} {position:02} {member}"
                for position, member in enumerate(members)
                if not member.endswith(" const")
            )
        for name, body in re.findall(r"^enum class (\w+).*\{(.*)\};", text, re.MULTILINE):
            yield from (f"{name} {position:02} {member.strip()}" for position, member in enumerate(body.split(",")))


def flags():
    for command in COMMANDS:
        for names in re.findall(r"^ +(-[-\w]+(?:, *-[-\w]+)*)", run(f"{command} --help").stdout, re.MULTILINE):
            yield from (f"{command} {name.strip()}" for name in names.split(","))


def python():
    public = {name: getattr(module, name) for module in (pt2kit, pt2kit.distributed) for name in module.__all__}
    for name, value in list(public.items()):
        members = vars(value).items() if inspect.isclass(value) else ()
        public |= {
            f"{name}.{member}": item
            for member, item in members
            if inspect.isfunction(item) or isinstance(item, property)
        }
    for name, value in public.items():
        signature = inspect.signature(value) if inspect.isfunction(value) else inspect.Signature()
        if re.search(r"\._[a-z]", name) or "_Handle" in str(signature):
            continue
        yield name
        for position, parameter in enumerate(signature.parameters.values()):
            if parameter.name != "self":
                yield f"{name} {'*' if parameter.kind >= parameter.KEYWORD_ONLY else position} {parameter.name}"


def key_paths(value, path):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith((".operators", ".bytes_by_device")):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def json_keys():
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    model = archive(Scorer())
    compile_to("package.pt2", torch.export.load("in.pt2"))
    archive(model.half(), "half.pt2")
    floats = checkpoint({"a.weight": torch.randn(8, 8)}, "floats.safetensors")
    folder(by_vllm(torch.randn(8, 8)), BLOCK_FP8, "fp8")
    for line, status in {
        f"apply-delta fp8 {floats} --dry-run": 0,
        f"make-delta fp8 {floats} --like fp8 -o codes.safetensors": 0,
        "inspect old.pt2 --stats --graph": 0,
        f"inspect {FIXTURES}/saved/branches.pt2 --graph": 0,
        "inspect package.pt2": 0,
        "inspect packed.safetensors": 0,
        f"verify {FIXTURES}/demo/ranker.pt2": 1,
        "materialize xl.pt2 -o out.pt2": 0,
        "materialize old.pt2 --weights new.safetensors --shard 0/2": 0,
        "externalize old.pt2 --min-size 1 -o out.pt2": 0,
        "extract old.pt2 -o out.safetensors": 0,
        "diff in.pt2 half.pt2": 1,
        "diff old.pt2 new.safetensors": 1,
        "make-delta old.pt2 new.safetensors -o out.safetensors": 0,
        "apply-delta old.pt2 rows.safetensors -o out.pt2": 0,
        "publish channel old.pt2": 0,
        "publish channel new.safetensors": 0,
        "inspect channel": 0,
        "pull channel replica.pt2": 0,
        "prune channel --keep 1": 0,
        f"run in.pt2 --against in.pt2 --allow-nan --delta {checkpoint({'head.bias': torch.full((12,), torch.nan)}, 'nan')}": 1,
        "benchmark old.pt2 --baseline baseline.json --ignore-mismatch --max-regression 1e12": 0,
        "benchmark old.pt2 --delta packed.safetensors --forward --profile --repetitions 1": 0,
    }.items():
        yield from key_paths(run_json(line, status), line.split()[0] + " ")


@pytest.mark.parametrize("kind", [symbols, fields, flags, python, json_keys])
def test_nothing_released_disappears(kind):
    path = FIXTURES / f"surface/{kind.__name__}.txt"
    released, found = set(path.read_text().splitlines()), set(kind())
    if os.environ.get("PT2KIT_RECORD_SURFACE"):
        released |= found
        path.write_text("".join(f"{line}\n" for line in sorted(released)))
    assert not released - found, "programs written against a release rely on these"
    assert found and not found - released, "these are new, and will have to work for good"
