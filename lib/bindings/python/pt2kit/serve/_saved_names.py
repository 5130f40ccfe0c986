"""Engines know a model with experts by the names that `save_pretrained` writes, and a trainer may publish others."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from ._sources import Stored

Tensors = Iterable[tuple[str, torch.Tensor]]


def conversion_to_saved(folder: str, tensors: Sequence[Stored]) -> Callable[[Tensors], Tensors]:
    """A function that gives a channel's tensors as transformers would save them. It only cuts and renames them, and
    does that under the watch, so the parts are slices like any others.
    """
    if not any(stored.name.endswith("experts.gate_up_proj") for stored in tensors):
        return iter
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    saved = json.loads(Path(folder, "config.json").read_text(encoding="utf-8-sig"))
    model_class = getattr(transformers, (saved.get("architectures") or [""])[0], None)
    if model_class is None:
        return iter
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(saved))
    if not {stored.name for stored in tensors} <= model.state_dict().keys():
        return iter  # The model saves its experts fused, and the channel has those names already.

    def converted(named: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in named:
            yield from revert_weight_conversion(model, {name: tensor}).items()

    return converted
