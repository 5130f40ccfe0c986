import ctypes
import gc
import os
import re
import sys
import threading
from pathlib import Path

import numpy
import pt2kit
import pytest
import torch
from harness import COMMANDS, FIXTURES, ROOT, TOKENS, Bag, Scorer, archive, bits, checkpoint, output_of, run, skeleton
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE


def test_every_dtype_and_layout_crosses_dlpack_and_outlives_the_model():
    noise = torch.randint(0, 2, (3, 32), dtype=torch.uint8)
    tensors = {"t_" + str(dtype)[6:]: noise.clone().view(dtype) for dtype in _TORCH_TO_SERIALIZE_DTYPE}
    tensors |= {"view": torch.randn(5, 6)[1:, 2:].t(), "scalar": torch.tensor(3), "empty": torch.zeros(0, 2)}
    archive(Bag(tensors))
    weights = pt2kit.load("in.pt2")
    found = {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}
    assert numpy.from_dlpack(weights["view"]).tolist() == tensors["view"].tolist()
    assert torch.from_dlpack(weights["scalar"].__dlpack__()) == 3
    for wrong in ({"stream": 5}, {"copy": True}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            weights["view"].__dlpack__(**wrong)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = [weights[name].__dlpack__() for name in ("empty", "scalar")]
    assert [get_pointer(capsule, b"dltensor")[0] for capsule in capsules] == [None, found["scalar"].data_ptr()]
    del weights
    gc.collect()
    assert {name: bits(tensor) for name, tensor in found.items()} == {
        name: bits(tensor) for name, tensor in tensors.items()
    }


def test_a_capsule_that_nobody_takes_frees_its_memory():
    archive(Scorer(200_000))
    weights = pt2kit.load("in.pt2")
    address = torch.from_dlpack(weights["table.weight"]).data_ptr()
    capsule = weights["table.weight"].__dlpack__(max_version=(1, 0))

    def is_mapped():
        spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    del weights
    assert is_mapped()
    del capsule
    assert not is_mapped()


@pytest.mark.parametrize("kind", ["module", "program"])
def test_a_bound_model_follows_a_commit(kind):
    skeleton(Scorer)
    old, new = Scorer(), Scorer()
    weights = pt2kit.load(
        "in.pt2", checkpoint({f"net.{name}": t for name, t in old.state_dict().items()}), rename={"net.": ""}
    )
    with torch.device("meta"):
        model = Scorer()
    if kind == "program":
        model = torch.export.export(Scorer(), (TOKENS,))
    pt2kit.bind(model, weights)
    answer = model.module() if kind == "program" else model
    prepared = weights.prepare(checkpoint(new.state_dict(), version="7"))
    assert torch.equal(answer(TOKENS), old(TOKENS)) and weights.version is None
    weights.commit(prepared)
    assert torch.equal(answer(TOKENS), new(TOKENS)) and weights.version == "7"
    with pytest.raises(pt2kit.Error, match="table.weight: the model has"):
        pt2kit.bind(Scorer(21), weights)


def test_errors_warnings_and_leases():
    archive(Scorer())
    with pytest.raises(TypeError, match="devise"):
        pt2kit.load("in.pt2", devise="cpu")
    weights = pt2kit.load(Path("in.pt2"), threads=2)
    bias, path = torch.from_dlpack(weights["head.bias"]), checkpoint({"head.bias": torch.full((12,), torch.nan)})
    with pytest.raises(pt2kit.Error, match="NaN"):
        weights.apply_delta(path)
    with pytest.warns(UserWarning, match="12 NaNs"):
        prepared = weights.prepare(path, allow_nan=True)
    # If the waiting commit held the GIL, this thread could never leave its lease.
    committer = threading.Thread(target=weights.commit, args=(prepared,))
    with weights.lease():
        committer.start()
        committer.join(0.2)
        with weights.lease(), pytest.raises(pt2kit.Error, match="lease"):
            weights.apply_delta(path)
        assert not bias.isnan().any()
    committer.join()
    assert bias.isnan().all()


def test_the_examples_run():
    demo, examples = FIXTURES / "demo", ROOT / "tests/examples"
    output_of("cmake", "-S", examples, "-B", "made", f"-DCMAKE_PREFIX_PATH={Path(os.environ['PT2']).parents[1]}")
    output_of("cmake", "--build", "made")
    for program in ("made/serve_cpp", "made/serve_c"):
        text = output_of(program, demo / "ranker.pt2", demo / "checkpoint.safetensors", demo / "step_1.safetensors")
        assert text == "version 1, score.bias 0x3dcd\n"  # 0.1 in bfloat16.
    run(f"materialize {demo}/ranker.pt2 --weights {demo}/checkpoint.safetensors -o ready.pt2")
    assert output_of(sys.executable, examples / "serve.py", "ready.pt2") == "version 1, the answer changed: True\n"


def test_the_library_exports_only_its_own_symbols():
    library = Path(os.environ["PT2"]).parents[1] / "lib/libpt2kit.so.1"
    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", "--demangle", library).splitlines()
    ours = re.compile(r"((typeinfo( name)?|vtable) for )?pt2kit(::|_)")
    assert "pt2kit_run" in symbols and not [symbol for symbol in symbols if not ours.match(symbol)]


@pytest.mark.parametrize("command", COMMANDS)
def test_c_names_each_positional_argument_as_the_manual_does(command):
    synopsis = (ROOT / f"man/pt2-{command}.1.md").read_text().split(f"**pt2 {command}** ")[1]
    library = ctypes.CDLL(str(Path(os.environ["PT2"]).parents[1] / "lib/libpt2kit.so.1"))
    library.pt2kit_run.restype = library.pt2kit_last_error.restype = ctypes.c_char_p
    names = re.findall(r"\w+", re.match(r"(\*[A-Z]+\*\S* ?)+", synopsis)[0])
    options = (ctypes.c_char_p * (2 * len(names)))(
        *(text for name in names for text in (name.lower().encode(), b"absent"))
    )
    assert library.pt2kit_run(command.encode(), options, ctypes.c_size_t(len(names)), None, None) is None
    assert b"there is no option" not in library.pt2kit_last_error()
