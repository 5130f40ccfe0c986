"""pt2kit in a vLLM worker: the load format, the steps of an update, and the weight transfer backend."""

import contextlib
import copy
import logging
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.v1.worker.worker_base import WorkerWrapperBase

from .._native import Error
from .._votes import raise_failures
from .._weights import PreparedDelta
from ._model_folder import check_same_config, folder_of
from ._rank import FOREIGN_UPDATE, Rank
from ._settings import Version, exported_settings, open_version, start_logging, warn_if_untested
from ._updater import Reply, error_of

_OWN_KEYS = ("channel", "allow", "allow_nan")  # The keys of `model_loader_extra_config` that are pt2kit's.
_LOCAL_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")  # A pause clears their caches.
_loading: "_Worker | None" = None  # The worker whose model is being made. Its loader and its backend find it here.


def _from_all_ranks(value: object) -> list[Any]:
    """The value of each worker of this engine."""
    values = [value]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, values, group=group.cpu_group)
            values = [item for part in gathered for item in part]
    return values


def _check_config(config: Any) -> None:
    parallel, transfer, settings = config.parallel_config, config.weight_transfer_config, exported_settings()
    is_split = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    has_status = settings is not None and any(settings.following.values())
    connector = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    has_outside_cache = connector not in (None, *_LOCAL_CONNECTORS) or config.ec_transfer_config
    for is_set, cause in (
        (has_outside_cache, "a cache that it shares with other servers would keep results of the old weights"),
        (config.compilation_config.cudagraph_mm_encoder, "an encoder's CUDA graphs keep results of the old weights"),
        (
            parallel.enable_eplb or parallel.enable_elastic_ep,
            "balancing or scaling experts moves weights between ranks",
        ),
        (config.offload_config.prefetch.offload_group_size, "prefetch offloading moves weights while it serves"),
        (
            is_split and config.model_config.is_moe,
            "the servers of an external load balancer share experts, and cannot pause as one",
        ),
        (transfer and transfer.backend != "pt2kit", "another weight transfer backend would write the same weights"),
        (
            transfer and has_status,
            "a trainer names the versions, so --interval, --status-file and --report do not apply",
        ),
    ):
        if is_set:
            raise Error(f"this vLLM cannot serve a channel: {cause}", kind="usage")


class _Worker:
    def __init__(self, worker: Any) -> None:
        self._worker, self.config = worker, worker.vllm_config
        self.loaded_models: list[torch.nn.Module] = []
        _check_config(self.config)
        extra = self.config.load_config.model_loader_extra_config
        if "channel" in extra:
            warn_if_untested("vllm")
            description = open_version(extra["channel"])[1]
            start = Version(**description["channel"])
            self._folder = str(folder_of(start, description))
            check_same_config(self.config.model_config.model, self._folder)
            rules = {key: extra.get(key) for key in _OWN_KEYS[1:]}
        elif (settings := exported_settings()) is not None:
            start, rules, self._folder = settings.start, settings.rules, self.config.model_config.model
        else:
            raise Error('the load format pt2kit needs model_loader_extra_config={"channel": ...}', kind="usage")
        self.rank = Rank(start._replace(entry=_from_all_ranks(start.entry)[0]), rules, self)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        global _loading
        _loading = self
        try:
            with self.rank.loading(self._folder):
                yield
        finally:
            _loading = None

    def models(self) -> Sequence[torch.nn.Module]:
        return self.loaded_models

    def run_forward(self) -> None:
        runner = self._worker.model_runner
        models = [*self.loaded_models, runner.get_draft_model()]
        with contextlib.ExitStack() as stack:
            # The first call of a compiled module would compile it, with the watch's modes on and a batch of one token.
            for module in (module for model in models if model is not None for module in model.modules()):
                if hasattr(module, "do_not_compile"):
                    stack.enter_context(mock.patch.object(module, "do_not_compile", True))
            stack.enter_context(set_current_vllm_config(self.config))
            _, hidden = runner._dummy_run(min(runner.max_num_tokens, 16), skip_attn=True, is_profile=True)
            if hidden is not None and self.config.model_config.runner_type == "generate":
                with torch.inference_mode():
                    runner.get_model().compute_logits(hidden)

    def reload(self, weights: Iterable[tuple[str, torch.Tensor]], layers: Container[torch.nn.Module]) -> None:
        model = self.loaded_models[0]
        # vLLM warns of every layer that gets no weights, and most get none here.
        quiet = mock.patch.object(layerwise, "logger", logging.getLogger("pt2kit.vllm.reload"))
        with set_current_vllm_config(self.config), quiet:
            layerwise.initialize_layerwise_reload(model)
            model.load_weights(weights)
            layerwise.finalize_layerwise_reload(model, self.config.model_config)
        self._worker.model_runner.on_target_weights_replaced()

    def wait_for_device(self) -> None:
        self._worker.synchronize_device()


class _Loader(DefaultModelLoader):
    """Gives the channel's tensors to each model of the served folder. A draft model from another folder reads files."""

    def __init__(self, load_config: Any) -> None:
        of_files = copy.copy(load_config)
        of_files.load_format = "auto"
        extra = load_config.model_loader_extra_config
        of_files.model_loader_extra_config = {key: value for key, value in extra.items() if key not in _OWN_KEYS}
        super().__init__(of_files)
        # vLLM also makes loaders that load nothing, as to ask about memory before it makes the model.
        self._worker: Any = _loading
        self._was_discarded = False

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if self._worker is not None and model_config.model == self._worker.config.model_config.model:
            self._worker.loaded_models.append(model)
            # A head that equals the embedding today may differ in a later version, so it keeps its own memory.
            model_config.word_embeddings_untied_by_checkpoint = False
        self.counter_before_loading_weights = time.perf_counter()
        super().load_weights(model, model_config)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if self._worker is None:
            raise Error(FOREIGN_UPDATE, kind="refused")
        model_config = self._worker.config.model_config
        if source.model_or_path != model_config.model or source.subfolder:
            yield from super()._get_weights_iterator(source)
            return
        is_tied = bool(getattr(model_config.hf_text_config, "tie_word_embeddings", False))
        for name, tensor in self._worker.rank.tensors(is_tied):
            yield source.prefix + name, tensor

    def on_sleep(self, level: int) -> None:
        self._worker.rank.stop_reading()
        self._worker.rank.is_asleep = True
        self._was_discarded |= level == 2

    def on_wake_up(self, tags: list[str] | None) -> None:
        if tags is None or "weights" in tags:
            was_discarded, self._was_discarded = self._was_discarded, False
            self._worker.rank.wake_up(was_discarded)


@dataclass
class _InitInfo(WeightTransferInitInfo):
    pass


@dataclass
class _UpdateInfo(WeightTransferUpdateInfo):
    version: str | int | None = None  # A version, a tag or "#ENTRY". None is the newest version.


class _Backend(WeightTransferEngine):
    """`update_weights` prepares a version on every rank or on none, and `finish_weight_update` commits it."""

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if _loading is None:
            raise Error("the weight transfer backend pt2kit needs the load format pt2kit", kind="usage")
        self._rank = _loading.rank
        self._delta: PreparedDelta | None = None

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        self._delta = None

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        self._delta = delta = failure = None
        try:
            delta = self._rank.prepare(None if update_info.version is None else str(update_info.version))
        except Exception as error:
            failure = error_of(error)
        failures, entries = zip(*_from_all_ranks((failure, delta.entry if delta else None)), strict=True)
        raise_failures("prepare", failures)
        if len(set(entries)) > 1:
            raise Error("the ranks found different versions, so nothing changed; try again", kind="conflict")
        self._delta = delta

    def finish_weight_update(self) -> None:
        if self._delta is not None:
            self._rank.commit(self._delta)
            self._delta = None
            self._rank.discard()

    def shutdown(self) -> None:
        self._delta = None


def _load_model(wrapper: Any, **options: Any) -> None:
    if wrapper.vllm_config.load_config.load_format != "pt2kit":
        wrapper.worker.load_model(**options)
        return
    start_logging()
    wrapper.pt2kit_worker = worker = _Worker(wrapper.worker)
    with worker.loading():
        wrapper.worker.load_model(**options)
    worker.rank.attach(watches_forward=True)


def _reload_weights(wrapper: Any, *args: Any, **options: Any) -> None:
    if wrapper.pt2kit_worker is None:
        wrapper.worker.reload_weights(*args, **options)
        return
    given = dict(zip(("weights_iterator", "weights_path", "is_checkpoint_format"), args, strict=False)) | options
    if any(value not in (None, True) for value in given.values()):
        raise Error(FOREIGN_UPDATE, kind="refused")
    rank = wrapper.pt2kit_worker.rank
    with rank.fatal_if_failing():
        with wrapper.pt2kit_worker.loading():
            wrapper.worker.reload_weights()
        rank.attach(watches_forward=False)


def _answer(wrapper: Any, step: str, entry: int) -> Reply:
    reply: Reply = wrapper.pt2kit_worker.rank.answer(step, entry)
    return reply


def register() -> None:
    register_model_loader("pt2kit")(_Loader)
    WeightTransferEngineFactory.register_engine("pt2kit", _Backend)
    # The wrapper hands each call to a worker of any platform. A worker extension would do too, but vLLM takes only
    # one, and trainers need it.
    WorkerWrapperBase.pt2kit_worker = None
    WorkerWrapperBase.load_model = _load_model
    WorkerWrapperBase.reload_weights = _reload_weights
    WorkerWrapperBase.answer_pt2kit = _answer
    logging.getLogger("pt2kit.vllm.reload").setLevel(logging.ERROR)
