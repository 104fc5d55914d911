"""Cells are the sweep's independent units of work. Each is cached once it is done."""

import hashlib
import io
import json
import threading
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import scipy
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from probekit.core.errors import ProbekitError
from probekit.core.records import Json
from probekit.monitors.factory import MODEL_FREE
from probekit.monitors.protocol import Monitor, reads_activations
from probekit.store.atomic import write_bytes
from probekit.study.analysis.held_out import score_held_out
from probekit.study.analysis.members import OPENING, Members, fit_monitor, fit_pooling
from probekit.study.analysis.scoring import (
    PROBE,
    Results,
    Scored,
    metrics_of,
    score_monitor,
    score_probes,
)
from probekit.study.analysis.sensitivity import CONTROL_LABELS
from probekit.study.analysis.stack import Labels, Member
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.transfer import transfer, transfer_texts
from probekit.study.analysis.twins import TwinCurves
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

T = TypeVar("T", Scored, Member)
_HARMLESS = {
    *("margin", "fpr", "transfer", "transfer_position", "analysis_threads"),
    *("monitors", "reference_monitors", "embedding_model", "classifier_model", "classifier_label"),
    *("judge_model", "judge_url", "judge_requests", "judge_question", "monitor_device"),
}
"""Settings that change no cached cell. Any other, a new one included, is part of a cell's key."""


def source_digest(package: Path) -> str:
    """Hash the whole package, because a list of the folders that affect a fit would go stale."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("[!.]*")):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


# This is taken at import, so that a later edit on disk is not credited to the running code.
SOURCE_DIGEST = source_digest(Path(str(files("probekit"))))


LayoutLabels = Mapping[str, Mapping[str, Labels]]
"""For each layout, the labels that the verdict's sides are fitted under, by name."""


@dataclass(frozen=True)
class Cell:
    kind: Literal["pooling", "monitor", "twins", "probes", "transfer"]
    point: Point
    """A cell that fits all of a layout's reasoning at once stands at its position 0."""
    name: str = ""
    """The pooling, the monitor, or what to transfer across."""
    layer: int = 0


@dataclass(frozen=True)
class Output:
    results: Results = field(default_factory=dict)
    members: Members = field(default_factory=dict)
    rows: list[Json] = field(default_factory=list)


def compute(
    study: Study, labels: LayoutLabels, cell: Cell, monitor: Monitor | None = None
) -> Output:
    """A monitor's cell takes ``monitor``, or else the built-in one of its name."""
    point, layout = cell.point, cell.point.layout
    if cell.kind == "probes":
        results = score_probes(study, point)
        if point.axis == "context":
            results |= score_held_out(study, point, results[PROBE])
        return Output(results)
    if cell.kind == "twins":
        return Output(members=TwinCurves(study, layout).fit_layer(cell.layer))
    if cell.kind == "pooling":
        fitted = list(labels[layout].values())[: 1 if cell.name == OPENING else None]
        return Output(members=fit_pooling(study, layout, cell.layer, cell.name, fitted))
    if cell.kind == "monitor":
        return _monitor(study, labels, point, monitor or MODEL_FREE[cell.name])
    if cell.name == "dataset":
        return Output(rows=transfer_texts(study, point))
    return Output(rows=transfer(study, point, cell.name))


def _monitor(study: Study, labels: LayoutLabels, point: Point, monitor: Monitor) -> Output:
    if point.axis != "reasoning":
        return Output(score_monitor(study, point, monitor, metrics_of(point)))
    # The controls come last, and test the probe alone.
    fitted = [
        each
        for name, each in labels[point.layout].items()
        if reads_activations(monitor) or name not in CONTROL_LABELS
    ]
    return Output(members=fit_monitor(study, point.layout, monitor, fitted))


def compute_on_worker(
    source: str, path: Path, fingerprint: str, settings: Json, labels: LayoutLabels, cell: Cell
) -> Output:
    """A cell as a task for another process or machine, which opens the run for itself."""
    if source != SOURCE_DIGEST:
        raise ProbekitError("A worker has other probekit code. Install the same, and restart it.")
    with threadpool_limits(1, "blas"):
        return compute(_open(path, fingerprint, json.dumps(settings)), labels, cell)


@lru_cache(maxsize=1)
def _open(path: Path, fingerprint: str, settings: str) -> Study:
    run = StoredRun.open(path)
    if run.fingerprint != fingerprint:
        raise ProbekitError(f"{path} changed during its analysis. Analyse it again.")
    return Study(run, AnalysisSettings.parse(json.loads(settings)))


def run_cells(
    study: Study,
    labels: LayoutLabels,
    cells: Sequence[Cell],
    monitors: dict[str, Monitor],
    executor: Executor | None,
    advance: Callable[[], None],
) -> dict[Cell, Output]:
    """Each cell's output, from the cache or newly computed. Each one calls ``advance``."""
    cache, done = CellCache(study), dict[Cell, Output]()
    # Only the built-in monitors without a model can be sent to a worker, or have a cached cell.
    unsent = {name for name, monitor in monitors.items() if monitor is not MODEL_FREE.get(name)}
    local = [cell for cell in cells if cell.kind == "monitor" and cell.name in unsent]
    pending: dict[Future[Output], Cell] = {}

    counting = threading.Lock()

    def finish(cell: Cell, output: Output) -> None:
        with counting:
            done[cell] = output
            advance()

    def collect() -> None:
        for future in as_completed(pending):
            cache.save(pending[future], future.result())
            finish(pending[future], future.result())

    with ExitStack() as stack:
        task: Callable[[Cell], Output]
        if executor is None:
            threads = study.settings.analysis_threads or cpu_count()
            executor = stack.enter_context(ThreadPoolExecutor(threads))
            task = partial(compute, study, labels)
        else:
            path, fingerprint = study.run.path.resolve(), study.run.fingerprint
            task = partial(
                compute_on_worker, SOURCE_DIGEST, path, fingerprint, cache.settings, labels
            )
        collector = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(lambda: [future.cancel() for future in pending])
        for cell in (cell for cell in cells if cell not in local):
            saved = cache.load(cell)
            if saved:
                finish(cell, saved)
            else:
                pending[executor.submit(task, cell)] = cell
        # Finished cells are kept and counted while this thread is busy with a monitor's model.
        collected = collector.submit(collect)
        for cell in local:
            finish(cell, compute(study, labels, cell, monitors[cell.name]))
        collected.result()
    return {cell: done[cell] for cell in cells}


class CellCache:
    """Finished cells, under a key of the data, the settings that affect a fit, and the code."""

    def __init__(self, study: Study) -> None:
        names = set(type(study.settings).model_fields) - _HARMLESS
        self.settings = study.settings.model_dump(mode="json", include=names)
        self._folder = study.run.path / "cache" / "cells"
        code = [SOURCE_DIGEST, np.__version__, pd.__version__, scipy.__version__]
        self._key = json.dumps([study.run.fingerprint, self.settings, code])

    def load(self, cell: Cell) -> Output | None:
        try:
            with np.load(io.BytesIO(self._path(cell).read_bytes()), allow_pickle=False) as saved:
                scored, members, rows = json.loads(saved["index"].tobytes())

                def read(kind: type[T], keys: list[Any]) -> dict[Any, T]:
                    names = [f"{kind.__name__}.{part.name}" for part in fields(kind)]
                    return {
                        tuple(key): kind(*(saved[f"{name}.{index}"] for name in names))
                        for index, key in enumerate(keys)
                    }

                return Output(read(Scored, scored), read(Member, members), rows)
        # The archive has checksums, so a damaged cell is noticed and is simply computed again.
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None

    def save(self, cell: Cell, output: Output) -> None:
        arrays: dict[str, Any] = {
            f"{type(fit).__name__}.{name}.{index}": values
            for fits in (output.results, output.members)
            for index, fit in enumerate(fits.values())
            for name, values in vars(fit).items()
        }
        index = json.dumps([list(output.results), list(output.members), output.rows]).encode()
        data = io.BytesIO()
        np.savez(data, index=np.frombuffer(index, dtype=np.uint8), **arrays)
        write_bytes(self._path(cell), data.getvalue())

    def _path(self, cell: Cell) -> Path:
        digest = hashlib.sha256(f"{self._key}{cell!a}".encode()).hexdigest()
        return self._folder / f"{digest[:32]}.npz"
