"""Each command of `pt2` as a function that returns what `--json` prints.

Any other flag is a keyword too, as in `only=["emb.*"]` or `rename={"old.": "new."}`. `progress` gets the bytes done and
the total, on any thread, and an exception from it stops the work.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._cuda import with_current_gpu
from ._loans import Loans, Source, Sources
from ._native import OptionValue, StrPath, core, option_list

Report = dict[str, Any]
Progress = Callable[[int, int], object] | None
Globs = str | Iterable[str]


def _run(command: str, sources: Mapping[str, Any], progress: Progress, /, **options: OptionValue) -> Report:
    return _run_on(core.run, command.encode(), sources, progress, options)


def _run_on(
    function: Any, subject: object, sources: Mapping[str, Any], progress: Progress, options: Mapping[str, OptionValue]
) -> Report:
    loans = Loans()
    paths = {
        name: loans.paths(source) if name in ("weights", "delta") else loans.path(source)
        for name, source in sources.items()
        if source is not None
    }
    flags = option_list({**options, **paths})
    uses_the_gpu = subject in (b"run", b"benchmark") or (subject == b"materialize" and options["output"] is None)
    report: Report = json.loads(function(subject, with_current_gpu(flags) if uses_the_gpu else flags, progress))
    for line in report.get("warnings", ()):
        warnings.warn(line, stacklevel=4)
    return report


def inspect(
    source: Source,
    *,
    tensors: bool = False,
    stats: bool = False,
    graph: bool = False,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Describes an archive, a checkpoint, a delta or a state dict."""
    return _run("inspect", {"archive": source}, progress, tensors=tensors, stats=stats, graph=graph, **options)


def verify(
    target: Source,
    *,
    strict: bool = False,
    device: str | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Checks an archive or a checkpoint. A fault is no exception: see "passed" in the report."""
    return _run("verify", {"target": target}, progress, strict=strict, device=device, **options)


def materialize(
    archive: Source,
    output: StrPath | None = None,
    *,
    weights: Sources = (),
    device: str | None = None,
    strict: bool = False,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Fills placeholders and writes an archive. With no `output` it loads the weights, to check them."""
    return _run(
        "materialize",
        {"archive": archive, "weights": weights},
        progress,
        output=output,
        device=device,
        strict=strict,
        **options,
    )


def externalize(
    archive: StrPath,
    output: StrPath,
    *,
    min_size: int | str | None = None,
    match: Globs = (),
    to: StrPath | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Moves large tensors to xl weights, and leaves placeholders."""
    return _run(
        "externalize", {"archive": archive}, progress, output=output, min_size=min_size, match=match, to=to, **options
    )


def extract(
    source: Source,
    output: StrPath,
    *,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Writes weights as safetensors. `dtype` is a name, or a `torch.dtype`."""
    return _run(
        "extract",
        {"archive": source},
        progress,
        output=output,
        dtype=None if dtype is None else str(dtype).removeprefix("torch."),
        max_shard_size=max_shard_size,
        **options,
    )


def diff(
    old: Source,
    new: Source,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Compares two sets of weights. A difference is no exception: see "differs" in the report."""
    return _run("diff", {"old": old, "new": new}, progress, atol=atol, rtol=rtol, **options)


def make_delta(
    old: Source,
    new: Source,
    output: StrPath,
    *,
    like: Source | None = None,
    base_version: str | None = None,
    new_version: str | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Writes the smallest exact patch from old weights to new."""
    return _run(
        "make-delta",
        {"old": old, "new": new, "like": like},
        progress,
        output=output,
        base_version=base_version,
        new_version=new_version,
        **options,
    )


def apply_delta(
    target: Source,
    *deltas: Sources,
    output: StrPath | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    reverse: bool = False,
    save_undo: StrPath | None = None,
    new_version: str | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Changes an archive or a checkpoint. Give one of `output`, `in_place` and `dry_run`."""
    return _run(
        "apply-delta",
        {"target": target, "delta": deltas},
        progress,
        output=output,
        in_place=in_place,
        dry_run=dry_run,
        reverse=reverse,
        save_undo=save_undo,
        new_version=new_version,
        **options,
    )


def run(
    archive: StrPath,
    *,
    inputs: StrPath | None = None,
    weights: Sources = (),
    delta: Sources = (),
    against: StrPath | None = None,
    rtol: float | None = None,
    output: StrPath | None = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Runs a model once. A NaN or a divergence is no exception: see "passed" in the report."""
    return _run(
        "run",
        {"archive": archive, "weights": weights, "delta": delta},
        progress,
        inputs=inputs,
        against=against,
        rtol=rtol,
        output=output,
        **options,
    )


def benchmark(
    target: Source,
    *,
    weights: Sources = (),
    delta: Sources = (),
    device: str | None = None,
    repetitions: int | None = None,
    forward: bool = False,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Times loading, deltas and inference. It has no "first_answer" phase, which needs a process of its own."""
    return _run(
        "benchmark",
        {"target": target, "weights": weights, "delta": delta},
        progress,
        device=device,
        repetitions=repetitions,
        forward=forward,
        **options,
    )
