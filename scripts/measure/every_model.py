"""Takes a tiny model of each type of transformers from a trainer to a server, with transformers as the judge."""

import contextlib
import multiprocessing
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pt2kit
import torch
import transformers
from timing import Figure, Figures
from tiny_models import answer_of, classes, tiny, trained

RIGHT, RIGHT_WEIGHTS, REFUSED, WRONG, NOT_BUILT = "right", "right weights", "refused", "wrong", "not built"


def is_same(found: Any, expected: Any) -> bool:
    ours, theirs = found.state_dict(), expected.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)


def served_models(kind: Any, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The folder "old" in each way that it can take the trainer's weights, and "plain" in the layout of a state dict."""
    pt2kit.apply_delta("old", state, output="patched")
    yield "a state dict", kind.from_pretrained("patched")
    pt2kit.make_delta("old", state, "delta")
    pt2kit.apply_delta("old", "delta", output="unpacked")
    yield "a packed delta", kind.from_pretrained("unpacked")
    pt2kit.apply_delta("plain", "new", output="converted")
    yield "a saved folder", kind.from_pretrained("converted")
    pt2kit.publish("channel", "old")
    bound, weights = kind.from_pretrained("old"), pt2kit.load("channel")
    pt2kit.bind(bound, weights)
    pt2kit.Publisher("channel").publish(state)
    pt2kit.pull("channel", "replica")
    yield "a channel", kind.from_pretrained("replica")
    weights.pull("channel")
    yield "bind", bound


def outcome_of(name: str) -> tuple[str, str]:
    """A verdict and its reason. It writes into the current folder."""
    kind = classes()[name]
    old, runs = tiny(kind)
    if old is None:
        return NOT_BUILT, "no tiny config was found"
    new = trained(old)
    try:
        old.save_pretrained("old")
        old.save_pretrained("plain", save_original_format=False)
        new.save_pretrained("new")
        judge = kind.from_pretrained("new")
        if not is_same(judge, new) or not is_same(kind.from_pretrained("plain"), old):
            return NOT_BUILT, "transformers does not load what it saved"
        expected = answer_of(judge) if runs else None
    except Exception as error:
        return NOT_BUILT, f"transformers fails: {error}"
    try:
        for way, model in served_models(kind, new.state_dict()):
            if not is_same(model, judge) or (expected is not None and not torch.equal(answer_of(model), expected)):
                return WRONG, way
    except pt2kit.Error as error:
        return REFUSED, str(error)
    return RIGHT if runs else RIGHT_WEIGHTS, ""


def outcome_in_new_folder(name: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return outcome_of(name)


def every_model() -> Figures:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    names = list(classes())
    found: dict[str, list[str]] = defaultdict(list)
    with multiprocessing.get_context("fork").Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for name, (verdict, reason) in zip(names, pool.imap(outcome_in_new_folder, names), strict=True):
            found[verdict].append(name)
            if verdict in (REFUSED, WRONG):
                yield Figure(f"{name}: {verdict}", 1, " ".join(reason.split())[:300])
    right, built = len(found[RIGHT]) + len(found[RIGHT_WEIGHTS]), len(names) - len(found[NOT_BUILT])
    yield Figure("classes that could not be built tiny", len(found[NOT_BUILT]), " ".join(found[NOT_BUILT]))
    yield Figure("classes whose weights were compared, but not their outputs", len(found[RIGHT_WEIGHTS]))
    yield Figure("classes that are wrong", len(found[WRONG]), at_most=0)
    yield Figure("share of the classes that are right", right / built, f"{right} of {built}", at_least=0.95)
