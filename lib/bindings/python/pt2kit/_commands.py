"""Each command of `pt2` as a function that returns what `--json` prints. Its flags are the function's keywords."""

import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ._cuda import with_current_gpu
from ._loans import Loans, Source, Sources
from ._messages import with_keywords
from ._native import StrPath, core
from ._options import Pairs, Progress, Report, Size, Texts, Version, option_list, without

_ONE_SOURCE = ("archive", "target", "source", "old", "new", "like")
_MANY_SOURCES = ("weights", "delta")


def _run(command: str, given: Mapping[str, Any], **native_names: str) -> Report:
    """`native_names` has the library's name for each argument that has another name in Python."""
    options = {native_names.get(name, name): value for name, value in given.items()}
    return _run_on(core.run, command.encode(), options)


def _run_on(function: Any, subject: object, given: Mapping[str, Any]) -> Report:
    loans = Loans()
    options = without(given, "progress")
    options |= {name: loans.path(given[name]) for name in _ONE_SOURCE if given.get(name) is not None}
    options |= {name: loans.paths(given[name]) for name in _MANY_SOURCES if given.get(name) is not None}
    flags = option_list(options)
    uses_the_gpu = subject in (b"run", b"benchmark") or (subject == b"materialize" and given["output"] is None)
    report: Report = json.loads(
        function(subject, with_current_gpu(flags) if uses_the_gpu else flags, given.get("progress"))
    )
    for line in report.get("warnings", ()):
        warnings.warn(with_keywords(line), stacklevel=4)
    return report


def inspect(
    source: Source,
    *,
    tensors: bool = False,
    stats: bool = False,
    graph: bool = False,
    html: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    model: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Describes an archive, a checkpoint, a delta, a channel or a state dict."""
    return _run("inspect", locals(), source="archive")


def verify(
    target: Source,
    *,
    strict: bool = False,
    allow_nan: bool = False,
    device: object = None,
    host: bool = False,
    model: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Checks an archive, a checkpoint or a channel. A fault is no exception: see "passed" in the report."""
    return _run("verify", locals())


def materialize(
    archive: Source,
    output: StrPath | None = None,
    *,
    weights: Sources = (),
    device: object = None,
    place: Pairs = (),
    zeros: Texts = (),
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    shard: str | None = None,
    shard_tables: Texts = (),
    inputs: StrPath | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Fills placeholders and writes an archive. With no `output` it loads the weights, to check them."""
    return _run("materialize", locals())


def externalize(
    archive: StrPath,
    output: StrPath,
    *,
    min_size: Size = None,
    match: Texts = (),
    to: StrPath | None = None,
    allow: Texts = (),
    strict: bool = False,
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Moves large tensors to xl weights, and leaves placeholders."""
    return _run("externalize", locals())


def extract(
    source: Source,
    output: StrPath,
    *,
    dtype: object = None,
    max_shard_size: Size = None,
    dequantize: bool = False,
    no_weights: bool = False,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    shard: str | None = None,
    shard_tables: Texts = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Writes weights as safetensors. `dtype` is a name, or a `torch.dtype`."""
    return _run("extract", locals(), source="archive")


def diff(
    old: Source,
    new: Source,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    sort: str | None = None,
    html: StrPath | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    allow: Texts = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Compares two sets of weights. A difference is no exception: see "differs" in the report."""
    return _run("diff", locals())


def make_delta(
    old: Source,
    new: Source,
    output: StrPath,
    *,
    like: Source | None = None,
    base_version: Version = None,
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Writes the smallest exact patch from old weights to new."""
    return _run("make-delta", locals())


def apply_delta(
    target: Source,
    *deltas: Sources,
    output: StrPath | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    max_change: float | None = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    new_version: Version = None,
    ignore_unknown: bool = False,
    reverse: bool = False,
    save_undo: StrPath | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Changes an archive or a checkpoint. Give one of `output`, `in_place` and `dry_run`."""
    return _run("apply-delta", locals(), deltas="delta")


def run(
    archive: StrPath,
    *,
    inputs: StrPath | None = None,
    weights: Sources = (),
    delta: Sources = (),
    against: StrPath | None = None,
    output: StrPath | None = None,
    expect: StrPath | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    allow_masks: bool = False,
    html: StrPath | None = None,
    batch_size: int | None = None,
    load_library: StrPath | Iterable[StrPath] = (),
    ignore_unknown: bool = False,
    device: object = None,
    place: Pairs = (),
    zeros: Texts = (),
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Runs a model once. A NaN or a divergence is no exception: see "passed" in the report."""
    return _run("run", locals())


def benchmark(
    target: Source,
    *,
    weights: Sources = (),
    delta: Sources = (),
    repetitions: int | None = None,
    cold: bool = False,
    baseline: StrPath | None = None,
    max_regression: float | None = None,
    gate: Texts = (),
    fail_inconclusive: bool = False,
    ignore_mismatch: bool = False,
    forward: bool = False,
    concurrency: int | None = None,
    profile: bool = False,
    inputs: StrPath | None = None,
    batch_size: int | None = None,
    load_library: StrPath | Iterable[StrPath] = (),
    save_outputs: StrPath | None = None,
    expect_outputs: StrPath | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    shard: str | None = None,
    shard_tables: Texts = (),
    ignore_unknown: bool = False,
    device: object = None,
    place: Pairs = (),
    zeros: Texts = (),
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Times loading, deltas and inference. It has no "first_answer" phase, which needs a process of its own."""
    return _run("benchmark", locals())
