"""Both ends of a channel for transformers: a callback for a trainer, and a loader for a server."""

import contextlib
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from ._binding import bind
from ._commands import extract
from ._merging import has_adapters
from ._native import Error, StrPath
from ._publisher import Publisher
from ._shards import is_sharded
from ._weights import Weights, load

__all__ = ["PublishCallback", "from_pretrained"]


def _last_metrics(history: list[dict[str, Any]]) -> dict[str, str]:
    """The last value of each number in a Trainer's recent logs, as far as they fit a version's `meta`."""
    numbers = {key: value for log in history[-100:] for key, value in log.items() if isinstance(value, int | float)}
    if "step" in numbers:
        numbers["logged_at_step"] = numbers.pop("step")
    names = [key for key in numbers if key.isascii() and key.isprintable() and "=" not in key and 0 < len(key) <= 64]
    return {key: format(numbers[key], "d" if isinstance(numbers[key], int) else ".6g") for key in names[:64]}


class PublishCallback(transformers.TrainerCallback):
    """Publishes a Trainer's model when training begins or resumes, every `every` steps, and when it ends.

    Each version is named by its step, and has the last metrics that were logged. The channel gets the config and the
    tokenizer. The options are those of `pt2kit.Publisher`. Unless `wait` is true, training goes on while a version is written.
    With `snapshot`, the run's first version is stored whole, and may have other shapes than the channel.
    """

    def __init__(
        self, channel: StrPath, every: int = 1, *, wait: bool = False, snapshot: bool = False, **options: Any
    ) -> None:
        if every < 1:
            raise Error("every must be at least 1", kind="usage")
        self._channel, self._every, self._wait, self._options = channel, every, wait, options
        self._snapshot = snapshot
        self._folder = tempfile.TemporaryDirectory(prefix="pt2kit-")
        self._publisher: Publisher | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        defaults: dict[str, Any] = {"files": self._folder.name}
        if (tokenizer := parts.get("processing_class")) is not None:
            tokenizer.save_pretrained(self._folder.name)
        model = parts["model"]
        # Each replica would merge all of an adapter, so the first does that alone.
        if has_adapters(model) and not is_sharded(dict(model.named_parameters())):
            if not state.is_world_process_zero:
                return
        elif dist.is_available() and dist.is_initialized():
            defaults["group"] = dist.group.WORLD
        self._publisher = Publisher(self._channel, **defaults | self._options)
        # The first version is waited for, so that a channel that cannot be written stops the run at once.
        self._publish(model, state.global_step, state.log_history, snapshot=self._snapshot)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(parts["model"], state.global_step, state.log_history, wait=self._wait)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """The Trainer may have loaded its best checkpoint since the last step. If nothing changed, no version is added."""
        is_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        step = state.best_global_step if is_best else state.global_step
        self._publish(parts["model"], step, [log for log in state.log_history if log.get("step", 0) <= step])

    def _publish(self, model: Any, step: int, history: list[dict[str, Any]], **options: Any) -> None:
        if self._publisher is None:
            return
        options["meta"] = _last_metrics(history)
        try:
            self._publisher.publish(model, step, **options)
        except Error as error:
            if error.kind != "conflict":
                raise
            # Another writer came between two steps, as an operator's revert does. This step follows that writer's version.
            warnings.warn(str(error), stacklevel=1)
            self._publisher.publish(model, step, **options | {"wait": True})


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Builds modules with no memory for their parameters. Buffers are computed, since no checkpoint has some of them."""
    thread = threading.get_ident()

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _load_with_files(source: StrPath, folder: Path, options: dict[str, Any]) -> Weights:
    """Loads the weights, and writes the files that go with them. A channel may move on to other files meanwhile."""

    def read_config() -> bytes:
        extract(source, folder, no_weights=True, model=options.get("model"))
        if not (folder / "config.json").exists():
            raise Error(f"{source} has no config.json; publish the model itself, or give files=", kind="not_found")
        return (folder / "config.json").read_bytes()

    config = read_config()
    while True:
        weights = load(source, **options)
        before, config = config, read_config()
        if config == before:
            return weights
        del weights


def _class_for(config: Any, source: StrPath) -> Any:
    if getattr(config, "quantization_config", None) is not None:
        raise Error(f"{source} is quantized; pull it to a folder, and let transformers load that", kind="refused")
    if not config.architectures or not hasattr(transformers, config.architectures[0]):
        raise Error(f"the config of {source} names no class of transformers; pass model_class=", kind="refused")
    return getattr(transformers, config.architectures[0])


def from_pretrained(
    source: StrPath, *, model_class: Any = None, attn_implementation: str | None = None, **options: Any
) -> tuple[Any, Weights]:
    """Returns a model that is bound to the weights of a channel or a folder, and those weights, which it holds once.

    `weights.pull` and `weights.follow` then update the model. The options are those of `pt2kit.load`, such as `device`.
    No code that comes with the model is run.
    """
    if given := {"dtype", "torch_dtype", "device_map"} & options.keys():
        raise Error(
            f"{min(given)} is no option: the model takes the dtypes of the weights, and device= places them",
            kind="usage",
        )
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        weights = _load_with_files(source, Path(folder), options)
        config_class = getattr(model_class, "config_class", None)
        if config_class is None:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        else:
            config = config_class.from_pretrained(folder)
        config.name_or_path = ""  # It would be the temporary folder.
        # A config may name another dtype than its weights have.
        tensors = [torch.from_dlpack(tensor) for tensor in weights.values()]
        largest = max((tensor for tensor in tensors if tensor.is_floating_point()), key=torch.numel)
        choices = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
        chosen = model_class or _class_for(config, source)
        with _parameters_on_meta():
            if hasattr(chosen, "_from_config"):
                model = chosen._from_config(config, dtype=largest.dtype, **choices)
            else:  # An auto class.
                model = chosen.from_config(config, dtype=largest.dtype, trust_remote_code=False, **choices)
        if (Path(folder) / "generation_config.json").exists() and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(largest.device))
    bind(model.eval(), weights)
    return model, weights
