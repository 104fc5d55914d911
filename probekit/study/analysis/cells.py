"""Cells are the sweep's independent units of work. Each is cached once it is done."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, fields
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from probekit.errors import ProbekitError
from probekit.monitors.factory import MODEL_FREE
from probekit.monitors.protocol import Monitor
from probekit.records import Json
from probekit.store.atomic import write_bytes
from probekit.study.analysis.family import score_layer
from probekit.study.analysis.held_out import score_held_out
from probekit.study.analysis.labels import Relabelled
from probekit.study.analysis.scoring import (
    PROBE,
    Results,
    Scored,
    metrics_of,
    score_monitor,
    score_probes,
)
from probekit.study.analysis.sensitivity import check_sensitivity
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.texts import transfer_texts
from probekit.study.analysis.transfer import transfer
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

_HARMLESS = {
    *("margin", "fpr", "transfer", "transfer_position", "analysis_threads"),
    *("monitors", "reference_monitors", "embedding_model", "classifier_model", "classifier_label"),
    *(
        "judge_model",
        "judge_url",
        "judge_requests",
        "judge_question",
        "monitor_device",
        "check_labels",
    ),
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


@dataclass(frozen=True)
class Cell:
    kind: Literal["probes", "family", "monitor", "sensitivity", "transfer"]
    point: Point
    detail: str = ""
    """The name of a monitor that needs no model, what to transfer across, or a family's layer."""


@dataclass(frozen=True)
class Output:
    results: dict[Point, Results] = field(default_factory=dict)
    """A family's cell covers a layout's reasoning axis, and any other cell its own point."""
    rows: list[Json] = field(default_factory=list)


def compute(study: Study, cell: Cell) -> Output:
    point = cell.point
    if cell.kind == "probes":
        results = score_probes(study, point)
        if point.axis == "context" and PROBE in results:
            results |= score_held_out(study, point, results[PROBE])
        return Output({point: results})
    if cell.kind == "family":
        return Output(score_layer(study, point.layout, int(cell.detail)))
    if cell.kind == "monitor":
        return _monitor(study, point, MODEL_FREE[cell.detail])
    if cell.kind == "sensitivity":
        return Output(rows=check_sensitivity(study, point))
    if cell.detail == "dataset":
        return Output(rows=transfer_texts(study, point))
    return Output(rows=transfer(study, point, cell.detail))


def _monitor(study: Study, point: Point, monitor: Monitor) -> Output:
    metrics = metrics_of(point)[:1] if study.labels else metrics_of(point)
    return Output({point: score_monitor(study, point, monitor, metrics)})


def compute_on_worker(
    source: str, path: Path, fingerprint: str, settings: Json, cell: Cell, labels: str = ""
) -> Output:
    """A cell as a task for another process or machine, which opens the run for itself."""
    if source != SOURCE_DIGEST:
        raise ProbekitError("A worker has other probekit code. Install the same, and restart it.")
    with threadpool_limits(1, "blas"):
        return compute(_open(path, fingerprint, json.dumps(settings), labels), cell)


@lru_cache(maxsize=1)
def _open(path: Path, fingerprint: str, settings: str, labels: str) -> Study:
    run = StoredRun.open(path)
    if run.fingerprint != fingerprint:
        raise ProbekitError(f"{path} changed during its analysis. Analyse it again.")
    parsed = AnalysisSettings.parse(json.loads(settings))
    return Relabelled(run, parsed, labels) if labels else Study(run, parsed)


def run_cells(
    study: Study,
    cells: Sequence[Cell],
    monitors: dict[str, Monitor],
    executor: Executor | None,
    advance: Callable[[], None],
) -> dict[Cell, Output]:
    """Each cell's output, from the cache or newly computed. Each one calls ``advance``."""
    cache, done = CellCache(study), dict[Cell, Output]()
    # Only the built-in monitors without a model can be sent to a worker, or have a cached cell.
    unsent = {name for name, monitor in monitors.items() if monitor is not MODEL_FREE.get(name)}
    local = [cell for cell in cells if cell.kind == "monitor" and cell.detail in unsent]
    pending: dict[Future[Output], Cell] = {}

    def finish(cell: Cell, output: Output) -> None:
        done[cell] = output
        advance()

    def collect(future: Future[Output]) -> None:
        cache.save(pending[future], future.result())
        finish(pending.pop(future), future.result())

    with ExitStack() as stack:
        task: Callable[[Cell], Output]
        if executor is None:
            threads = study.settings.analysis_threads or cpu_count()
            executor = stack.enter_context(ThreadPoolExecutor(threads))
            task = partial(compute, study)
        else:
            path, fingerprint = study.run.path.resolve(), study.run.fingerprint
            task = partial(
                compute_on_worker,
                SOURCE_DIGEST,
                path,
                fingerprint,
                cache.settings,
                labels=study.labels,
            )
        stack.callback(lambda: [future.cancel() for future in pending])
        for cell in (cell for cell in cells if cell not in local):
            saved = cache.load(cell)
            if saved:
                finish(cell, saved)
            else:
                pending[executor.submit(task, cell)] = cell
        for cell in local:
            finish(cell, _monitor(study, cell.point, monitors[cell.detail]))
            for future in [future for future in pending if future.done()]:
                collect(future)
        for future in as_completed(list(pending)):
            collect(future)
    return {cell: done[cell] for cell in cells}


class CellCache:
    """Finished cells, under a key of the data, the settings that affect a fit, and the code."""

    def __init__(self, study: Study) -> None:
        names = set(type(study.settings).model_fields) - _HARMLESS
        self.settings = study.settings.model_dump(mode="json", include=names)
        self._folder = study.run.path / "cache" / "cells"
        code = [SOURCE_DIGEST, np.__version__, pd.__version__, scipy.__version__]
        self._key = json.dumps([study.run.fingerprint, study.labels, self.settings, code])

    def load(self, cell: Cell) -> Output | None:
        try:
            with np.load(io.BytesIO(self._path(cell).read_bytes()), allow_pickle=False) as saved:
                keys, rows = json.loads(saved["index"].tobytes())
                results: dict[Point, Results] = {}
                for i, (point, (name, metric)) in enumerate(keys):
                    scored = Scored(*(saved[f"{i}.{part.name}"] for part in fields(Scored)))
                    results.setdefault(Point(*point), {})[name, metric] = scored
        # The archive has checksums, so a damaged cell is noticed and is simply computed again.
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None
        return Output(results, rows)

    def save(self, cell: Cell, output: Output) -> None:
        keys = [(point, key) for point, results in output.results.items() for key in results]
        arrays: dict[str, Any] = {
            f"{i}.{part.name}": getattr(output.results[point][key], part.name)
            for i, (point, key) in enumerate(keys)
            for part in fields(Scored)
        }
        named = [(astuple(point), key) for point, key in keys]
        index, data = json.dumps([named, output.rows]).encode(), io.BytesIO()
        np.savez(data, index=np.frombuffer(index, dtype=np.uint8), **arrays)
        write_bytes(self._path(cell), data.getvalue())

    def _path(self, cell: Cell) -> Path:
        digest = hashlib.sha256(f"{self._key}{cell!a}".encode()).hexdigest()
        return self._folder / f"{digest[:32]}.npz"
