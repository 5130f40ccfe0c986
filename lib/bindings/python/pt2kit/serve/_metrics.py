"""The follower's gauges, among the engine's own Prometheus metrics."""

import asyncio
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ._settings import Version


class Gauge(NamedTuple):
    name: str
    help: str
    value: float
    labels: dict[str, str]


class Metrics:
    def __init__(self, start: Version) -> None:
        self.entry, self._version, self._goal = start.entry, start.version, start.entry
        self.is_failing = False
        self.prepare_ms: float | None = None
        self.pause_ms: float | None = None
        self._behind_since: float | None = None

    def aim_at(self, entry: int) -> None:
        self._goal = entry
        self._behind_since = None if entry == self.entry else self._behind_since or time.monotonic()

    def record(self, entry: int, version: str, prepare_seconds: float, pause_seconds: float) -> None:
        self.entry, self._version = entry, version
        self.prepare_ms, self.pause_ms = round(prepare_seconds * 1000, 2), round(pause_seconds * 1000, 2)
        self.aim_at(entry)

    def gauges(self) -> list[Gauge]:
        since = self._behind_since
        values = {
            "entry": ("The number of the channel's entry that is served.", self.entry),
            "lag_versions": (
                "How many entries lie between the served and the wanted one.",
                abs(self._goal - self.entry),
            ),
            "lag_seconds": (
                "How long a wanted version has been known and not served.",
                time.monotonic() - since if since else 0,
            ),
            "prepare_seconds": ("How long the last update took to prepare.", (self.prepare_ms or 0) / 1000),
            "pause_seconds": ("How long the last update paused the engine.", (self.pause_ms or 0) / 1000),
            "failing": ("1 while the channel cannot be read or an update fails.", int(self.is_failing)),
        }
        version = Gauge("pt2kit_version_info", "The version that is served.", 1, {"version": self._version})
        return [version, *(Gauge(f"pt2kit_{name}", text, value, {}) for name, (text, value) in values.items())]

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        for gauge in self.gauges():
            family = GaugeMetricFamily(gauge.name, gauge.help, labels=list(gauge.labels))
            family.add_metric(list(gauge.labels.values()), gauge.value)
            yield family

    async def keep_exported(self) -> None:
        from prometheus_client import REGISTRY

        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        if folder is None:
            REGISTRY.register(self)
            return
        written = None
        while True:
            if (gauges := self.gauges()) != written:
                _write_for_other_processes(Path(folder), gauges)
                written = gauges
            await asyncio.sleep(0.25)


def _write_for_other_processes(folder: Path, gauges: list[Gauge]) -> None:
    """Replaces a whole file of values. An ordinary gauge would keep the label of every past version in that folder."""
    from prometheus_client.mmap_dict import MmapedDict, mmap_key

    values = MmapedDict(str(folder / "pt2kit.new"))
    for name, text, value, labels in gauges:
        values.write_value(mmap_key(name, name, list(labels), list(labels.values()), text), value, 0)
    values.close()
    (folder / "pt2kit.new").replace(folder / "gauge_max_pt2kit.db")
