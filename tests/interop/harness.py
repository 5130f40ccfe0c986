"""PyTorch writes the inputs, the installed `pt2` that $PT2 names works on them, and PyTorch judges the results."""

import hashlib
import json
import os
import shlex
import subprocess
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
TOKENS = torch.tensor([4, 0, 9])
COMMANDS = [
    "inspect",
    "verify",
    "materialize",
    "externalize",
    "extract",
    "diff",
    "make-delta",
    "apply-delta",
    "publish",
    "tag",
    "pull",
    "status",
    "prune",
    "run",
    "benchmark",
]


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def run(line, expect=0, **options):
    """Runs `pt2` with the words of a shell line."""
    result = subprocess.run(
        [os.environ["PT2"], *shlex.split(line)], text=True, capture_output=True, timeout=600, **options
    )
    assert result.returncode == expect, f"pt2 {line}\n{result.stdout[-1500:]}\n{result.stderr[-3000:]}"
    return result


def run_either(line):
    """True if it succeeds, and False if it is refused."""
    result = subprocess.run([os.environ["PT2"], *shlex.split(line), "--json"], capture_output=True, timeout=600)
    assert result.returncode == 0 or json.loads(result.stdout)["error"]["kind"] == "refused", result.stderr
    return result.returncode == 0


def run_json(line, expect=0):
    return json.loads(run(f"{line} --json", expect).stdout)


def folder_digest():
    return {str(path): hashlib.sha1(path.read_bytes()).digest() for path in Path().rglob("*") if path.is_file()}


def refuse(line, *words, **options):
    """Checks for status 2, a message with all the words, and no file made or changed. Returns the message."""
    digest = folder_digest()
    result = run(line, 2, **options)
    assert all(word in result.stderr for word in words), result.stderr
    assert not result.stdout and folder_digest() == digest
    return result.stderr


def bytes_read_by(function, *args, **options):
    """What this process reads during a call, from disks and the page cache alike."""

    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = count()
    function(*args, **options)
    return count() - before


def described(path, flags=""):
    return {tensor["name"]: tensor for tensor in run_json(f"inspect {path} {flags}")["models"][0]["tensors"]}


class Scorer(nn.Module):
    def __init__(self, rows=20):
        super().__init__()
        self.table = nn.Embedding(rows, 16)
        self.head = nn.Linear(16, 12)

    def forward(self, tokens):
        return self.head(self.table(tokens)) + torch.ones(12, device=tokens.device)


class Bag(nn.Module):
    """Keeps any tensors, with their layouts, as buffers. Its graph reads them all, and those of modules that are added."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, tokens):
        return tokens * 2, *(tensor.clone() for tensor in (*self.parameters(), *self.buffers()))


def archive(model, path="in.pt2", args=(TOKENS,), kwargs=None, **options):
    torch.export.save(torch.export.export(model, args, kwargs, **options), path)
    return model


def skeleton(build, path="in.pt2", args=(TOKENS,)):
    with torch.device("meta"):
        archive(build(), path, tuple(arg.to("meta") for arg in args))


def checkpoint(tensors, path="new.safetensors", **metadata):
    copies = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, path, {f"pt2kit.{key}": value for key, value in metadata.items()} or None)
    return path


def unzip(path):
    with zipfile.ZipFile(path) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def zip_up(files, path, prefix="again/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, content in files.items():
            file.writestr(prefix + name, content)


def program_of(path):
    with zipfile.ZipFile(path) as file:
        assert file.testzip() is None
    return torch.export.load(path)


def weights_of(path):
    program = program_of(path)
    return program.state_dict | program.constants


def bits(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).tolist(),
    )


def assert_weights(path, expected):
    found = safetensors.torch.load_file(path) if str(path).endswith(".safetensors") else weights_of(path)
    for name, tensor in expected.items():
        assert bits(found[name]) == bits(tensor), name


def assert_answers_like(path, model, args=(TOKENS,)):
    torch.testing.assert_close(program_of(path).module()(*args), model(*args))


def flip_bit_in(path, tensor):
    content = bytearray(Path(path).read_bytes())
    content[content.index(tensor.detach().numpy().tobytes()) + 1] ^= 4
    Path(path).write_bytes(content)


def compile_to(path, program, keep_small=True, **settings):
    configs = {f"aot_inductor.{key}": value for key, value in settings.items()} | {
        "always_keep_tensor_constants": keep_small
    }
    torch._inductor.aoti_compile_and_package(program, package_path=str(Path(path).resolve()), inductor_configs=configs)


def pasted_advice(line):
    """Checks that a line is refused, and returns it with the flags that the refusal suggests."""
    flags = [text for text in refuse(line).splitlines() if text.startswith("  --")]
    assert flags
    return " ".join([line, *flags])


def tiny_llama(**settings):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=30, hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2, **settings
    )
    config.use_cache = False
    return transformers.LlamaForCausalLM(config).eval()


def trained(model):
    """Moves every parameter in place."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def nudged(state, share=0.02):
    """A copy in which some values have moved, as after a step of training."""
    return {name: torch.where(torch.rand(tensor.shape) < share, tensor + 0.5, tensor) for name, tensor in state.items()}


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def versions_of(channel):
    return [entry["version"] for entry in run_json(f"inspect {channel}")["versions"]]


def error_of(line):
    """The kind and the message."""
    error = run_json(line, 2)["error"]
    return f"{error['kind']}: {error['message']}"
