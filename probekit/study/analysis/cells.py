"""Cells are the analysis's independent units of work. Each is cached once it is done."""

import hashlib
import io
import json
import threading
import zipfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from probekit.core.errors import ProbekitError
from probekit.core.records import Json
from probekit.monitors.factory import MODEL_FREE
from probekit.monitors.protocol import Monitor, reads_activations
from probekit.prompts.readouts import TWIN
from probekit.store.atomic import write_bytes
from probekit.study.analysis import members, transfer
from probekit.study.analysis.label_sets import CONTROL_LABELS, LabelSets
from probekit.study.analysis.labels import OWN
from probekit.study.analysis.members import OPENING, POOLINGS, MemberKey, Members
from probekit.study.analysis.scoring import (
    PROBE,
    CellResults,
    Key,
    Scored,
    metrics_of,
    score_held_out,
    score_monitor,
    score_probes,
)
from probekit.study.analysis.stack import Member
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import Row
from probekit.study.analysis.twins import TwinCurves
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

_NOT_IN_CACHE_KEY = {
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


@dataclass(frozen=True)
class Cell:
    kind: Literal["pooling", "monitor", "twins", "probes", "transfer"]
    point: Point
    """A cell that fits all of a layout's reasoning at once stands at its position 0."""
    name: str = ""
    """The pooling, the monitor, or what to transfer across."""
    layer: int = 0


@dataclass(frozen=True)
class CellOutput:
    results: CellResults = field(default_factory=dict)
    members: Members = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def side_cells(
    study: Study, layouts: Iterable[str], probes: Sequence[str], monitors: Iterable[str]
) -> list[Cell]:
    """The cells that the verdict reads. They are the longest, so no core ends alone with one."""
    starts = [Point(layout, "reasoning", 0) for layout in layouts]
    poolings = [name for name in probes if name in POOLINGS]
    if OPENING in study.run.extra_readouts:
        poolings.append(OPENING)
    cells = [Cell("monitor", start, name) for name in monitors for start in starts]
    return cells + [Cell("pooling", *place) for place in product(starts, poolings, study.layers)]


def other_cells(study: Study, monitors: Iterable[str]) -> list[Cell]:
    """The tests of transfer, the twins, and all that is fitted at one readout alone."""
    layouts = study.run.layouts
    cells = [Cell("transfer", point, by) for point, by in transfer.tests(study)]
    for layout in layouts:
        if TwinCurves(study, layout).stacks:
            cells += [Cell("twins", Point(layout, "context", TWIN), "", n) for n in study.layers]
    points = [point for layout in layouts for point in study.points(layout)]
    apart = [point for point in points if point.axis in ("sentence", "text")]
    cells += [Cell("monitor", point, name) for name in monitors for point in apart]
    return cells + [Cell("probes", point) for point in points]


def compute(
    study: Study, labels: LabelSets, cell: Cell, monitor: Monitor | None = None
) -> CellOutput:
    """Do one cell's work. A monitor's cell takes ``monitor``, or the built-in one of its name."""
    point, layout = cell.point, cell.point.layout
    if cell.kind == "pooling":
        fitted = [labels[layout][OWN]] if cell.name == OPENING else list(labels[layout].values())
        return CellOutput(members=members.fit_pooling(study, layout, cell.layer, cell.name, fitted))
    if cell.kind == "monitor":
        monitor = monitor or MODEL_FREE[cell.name]
        if point.axis != "reasoning":
            return CellOutput(score_monitor(study, point, monitor, metrics_of(point)))
        skipped = () if reads_activations(monitor) else CONTROL_LABELS  # They test the probe alone.
        fitted = [given for name, given in labels[layout].items() if name not in skipped]
        return CellOutput(members=members.fit_monitor(study, layout, monitor, fitted))
    if cell.kind == "twins":
        return CellOutput(members=TwinCurves(study, layout).fit_layer(cell.layer))
    if cell.kind == "transfer":
        return CellOutput(rows=list(transfer.transfer_rows(study, point, cell.name)))
    results = score_probes(study, point)
    if point.axis == "context":
        results |= score_held_out(study, point, results[PROBE])
    return CellOutput(results)


def compute_on_worker(
    source: str, path: Path, fingerprint: str, settings: Json, labels: LabelSets, cell: Cell
) -> CellOutput:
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
    labels: LabelSets,
    cells: Sequence[Cell],
    monitors: dict[str, Monitor],
    executor: Executor | None,
    progress: Callable[[int, int], None] | None,
) -> dict[Cell, CellOutput]:
    """Each cell's output, from the cache or newly computed."""
    cache, done = CellCache(study), dict[Cell, CellOutput]()
    # Only the built-in monitors without a model can be sent to a worker, or have a cached cell.
    unsent = {name for name, monitor in monitors.items() if monitor is not MODEL_FREE.get(name)}
    local = [cell for cell in cells if cell.kind == "monitor" and cell.name in unsent]
    pending: dict[Future[CellOutput], Cell] = {}
    counting = threading.Lock()

    def finish(cell: Cell, output: CellOutput) -> None:
        with counting:
            done[cell] = output
            if progress:
                progress(len(done), len(cells))

    def collect() -> None:
        for future in as_completed(pending):
            cache.save(pending[future], future.result())
            finish(pending[future], future.result())

    with ExitStack() as stack:
        task: Callable[[Cell], CellOutput]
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
        for cell in cells:
            if cell in local:
                continue
            if saved := cache.load(cell):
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
        names = set(type(study.settings).model_fields) - _NOT_IN_CACHE_KEY
        self.settings = study.settings.model_dump(mode="json", include=names)
        self._folder = study.run.path / "cache" / "cells"
        code = [SOURCE_DIGEST, np.__version__, pd.__version__, scipy.__version__]
        self._key = json.dumps([study.run.fingerprint, self.settings, code])

    def load(self, cell: Cell) -> CellOutput | None:
        try:
            with np.load(io.BytesIO(self._path(cell).read_bytes()), allow_pickle=False) as saved:
                result_keys, member_keys, rows = json.loads(saved["index"].tobytes())

                def arrays(kind: type[Scored | Member], index: int) -> list[np.ndarray]:
                    return [saved[f"{kind.__name__}.{part.name}.{index}"] for part in fields(kind)]

                return CellOutput(
                    {Key(*key): Scored(*arrays(Scored, i)) for i, key in enumerate(result_keys)},
                    {MemberKey(*k): Member(*arrays(Member, i)) for i, k in enumerate(member_keys)},
                    rows,
                )
        # The archive has checksums, so a damaged cell is noticed and is simply computed again.
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None

    def save(self, cell: Cell, output: CellOutput) -> None:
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
