"""pt2kit in an SGLang scheduler: the weights' source, and the steps of an update."""

import contextlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._native import Error
from ._ledger import has_memory
from ._rank import FOREIGN_UPDATE, Rank
from ._settings import Settings, start_logging
from ._updater import Reply, error_of

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


@contextlib.contextmanager
def _at_the_same_addresses(model: torch.nn.Module) -> Iterator[None]:
    """Moves each tensor that a reload has replaced back into its old memory, which CUDA graphs go on reading."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers, vars(module))]
    before = [(table, name, old, old.data) for table in tables for name, old in table.items() if has_memory(old)]
    yield
    for table, name, old, memory in before:
        new = table.get(name)
        if has_memory(new) and (new.shape, new.dtype) == (memory.shape, memory.dtype) and not new.is_set_to(memory):
            old.data = memory.copy_(new)
            table[name] = old


class _Worker:
    """The hooks of one scheduler process, each of which gets SGLang's own function first."""

    def __init__(self, settings: Settings) -> None:
        self._rank = Rank(settings.start, settings.rules, self)
        self._scheduler: Any = None
        self._watch = contextlib.ExitStack()
        self._folder: str | None = None

    def models(self) -> Sequence[torch.nn.Module]:
        return [runner.model for _, runner in self._runners()]

    def run_forward(self) -> None:
        from sglang.srt.model_executor.runner.eager_runner import EagerRunner

        model_runner = self._scheduler.tp_worker.model_runner
        attention = model_runner.attn_backend
        tokens = model_runner.decode_num_tokens_per_req() if model_runner.spec_algorithm.is_speculative() else 1
        length = 1
        with contextlib.suppress(NotImplementedError):  # A backend without CUDA graphs names no length for a dummy.
            length = attention.get_cuda_graph_seq_len_fill_value()
        with (
            mock.patch.object(attention, "get_cuda_graph_seq_len_fill_value", lambda: length),
            torch.no_grad(),
            model_runner.model_context(),
        ):
            runner = EagerRunner(model_runner)  # This warms up, which makes workspaces and may copy weights.
            runner._dummy_run(1, buffers=runner._alloc_dummy_decode_buffers(1, num_tokens_per_req=tokens))

    def reload(self, weights: Iterable[tuple[str, torch.Tensor]], layers: Container[torch.nn.Module]) -> None:
        from sglang.srt.model_loader.loader import _modules_with_quant_method, device_loading_context

        runner = self._scheduler.tp_worker.model_runner
        model, device = runner.model, torch.device(runner.device)
        # SGLang's own update would process every layer, and so repack a second time those that got no weights.
        methods = [(module, method) for module, method in _modules_with_quant_method(model) if module in layers]

        def call_on_layers(name: str) -> None:
            for module, method in methods:
                with device_loading_context(module, device):
                    getattr(method, name, lambda module: None)(module)

        with runner.weight_updater.weight_scope(), _at_the_same_addresses(model):
            call_on_layers("restore_weights_before_loading")
            model.load_weights(weights)
            call_on_layers("process_weights_after_loading")

    def wait_for_device(self) -> None:
        torch.get_device_module(self._scheduler.tp_worker.model_runner.device).synchronize()

    def _runners(self) -> list[tuple[str, Any]]:
        workers = (self._scheduler.tp_worker, self._scheduler.draft_worker)
        return [runner for worker in workers if worker is not None for runner in worker.weight_update_runners()]

    def load_target(self, load: Callable[..., None], scheduler: Any) -> None:
        start_logging()
        self._scheduler, self._folder = scheduler, scheduler.model_config.model_path
        self._watch.enter_context(self._rank.loading(scheduler.model_config.model_path))
        load(scheduler)

    def load_draft(self, load: Callable[..., None], scheduler: Any) -> None:
        with self._watch:
            load(scheduler)
        self._watch.enter_context(self._rank.running())  # An attention backend may copy weights as it is made.

    def capture_graphs(self, capture: Callable[..., None], scheduler: Any) -> None:
        self._watch.close()
        self._rank.attach(watches_forward=True)
        capture(scheduler)
        self._check_allows_updates()

    def _check_allows_updates(self) -> None:
        for _, runner in self._runners():
            if rejection := runner.weight_updater.load_rejection("pt2kit"):
                raise Error(f"SGLang allows no update of this model: {rejection}", kind="refused")

    def weights(self, of_files: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
        if source.model_or_path != self._folder:
            return of_files(loader, source, **options)
        tensors = self._rank.tensors(
            bool(getattr(self._scheduler.model_config.hf_text_config, "tie_word_embeddings", False))
        )
        if (draft := loader.load_config.draft_model_idx) is not None:
            return loader._filter_mtp_weights(tensors, source.prefix, draft)
        return ((source.prefix + name, tensor) for name, tensor in tensors)

    def answer(self, handle: Callable[..., Any], scheduler: Any, request: Any) -> Any:
        from sglang.srt.distributed.communication_op import control_request_all_gather_object
        from sglang.srt.managers.io_struct import RpcReqOutput

        if request.method != "pt2kit":
            return handle(scheduler, request)
        try:
            if request.parameters["step"] == "flush":
                self._check_allows_updates()  # A model may have cached a result of its weights since the start.
                self.wait_for_device()
                reply = Reply(ok=scheduler.flush_cache(empty_cache=False))
            else:
                reply = self._rank.answer(**request.parameters)
        except Error as error:
            reply = Reply(ok=False, error=error_of(error))
        replies = control_request_all_gather_object(reply)
        # SGLang passes on one pipeline stage's reply: that of the first stage that fails, or else of the last stage.
        return RpcReqOutput(success=all(each["ok"] for each in replies), message=json.dumps(replies))


def _refusal(output_name: str, **members: object) -> Callable[..., Any]:
    def refuse(*_: object) -> Any:
        from sglang.srt.managers import io_struct

        return getattr(io_struct, output_name)(success=False, message=FOREIGN_UPDATE, **members)

    return refuse


def register(settings: Settings) -> None:
    worker = _Worker(settings)
    hooks = {
        f"{_SCHEDULER}.init_tp_model_worker": worker.load_target,
        f"{_SCHEDULER}.maybe_init_draft_worker": worker.load_draft,
        f"{_SCHEDULER}.init_all_cuda_graphs": worker.capture_graphs,
        f"{_SCHEDULER}.handle_rpc_request": worker.answer,
        "sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator": worker.weights,
        f"{_UPDATER}.update_weights_from_disk": _refusal("UpdateWeightFromDiskReqOutput", num_paused_requests=0),
        f"{_UPDATER}.update_weights_from_ipc": _refusal("UpdateWeightsFromIPCReqOutput"),
        f"{_UPDATER}.begin_weight_update": _refusal("BeginWeightUpdateReqOutput"),
        f"{_UPDATER}.release_memory_occupation": _refusal("ReleaseMemoryOccupationReqOutput"),
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
