"""Load a finished run's model again, and compute a table with it in resumable parts."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from probekit.core.errors import InputError
from probekit.core.progress import progress
from probekit.core.records import Json
from probekit.store import commits
from probekit.study.capture.runners import ClusterRunner, LocalRunner, Runner, cluster
from probekit.study.settings.capture import CaptureSettings, WorkerSettings
from probekit.study.steering import MODEL_FLAGS
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Tick, Worker

RUNNER_FLAGS = (*MODEL_FLAGS, "tokenizer", *WorkerSettings.model_fields)
"""The flags that say where the model is, and who runs it."""
_FROM_THE_RUN = {
    *("model", "revision", "tool_format", "control_tokens", "action", "site", "temperature"),
    *("max_reasoning_tokens", "max_action_tokens", "seed", "top_p", "top_k", "max_turns"),
    *("thinking", "thinking_budget", "template_args", "result_tags"),
    *("min_p", "repetition_penalty", "prefill"),
}
"""The capture settings that are taken from a run folder. None can run code or read a file."""

ComputePart = Callable[["Worker", int], list[Json]]
"""From a worker and a batch size to the rows of one part. It is pickled for a cluster."""


@dataclass(frozen=True)
class PartedTable:
    """A table whose parts are committed one by one, as RUN/``stage``/PART/``file``."""

    stage: str
    file: str
    schema: pa.Schema

    def compute(
        self, folder: RunFolder, runner: Runner, parts: Mapping[str, ComputePart]
    ) -> pd.DataFrame:
        """Compute the parts that are missing or damaged, and read them all.

        Each part is keyed by a checksum of its inputs, which owns its commit.
        """
        tasks = [_Part(self, folder, owner, compute) for owner, compute in parts.items()]
        due = [task for task in tasks if not commits.is_sound(task.path, task.owner)]
        for task in due:
            commits.discard(task.path)
        if due:
            with progress(self.stage.capitalize()) as update:
                finished = count(1)
                runner.run(due, lambda: None, lambda _: update(next(finished), len(due)))
        stored = [tables.read_table(task.path / self.file) for task in tasks]
        return pd.concat(stored, ignore_index=True)


@dataclass(frozen=True)
class _Part:
    """A runner's task: it computes its rows, and returns the function that commits them."""

    table: PartedTable
    folder: RunFolder
    owner: str
    compute: ComputePart

    @property
    def path(self) -> Path:
        return self.folder.path / self.table.stage / self.owner[:16]

    def __call__(self, worker: "Worker", tick: "Tick") -> Callable[[], None]:
        rows, notes = worker.with_retries(self.folder, lambda size: self.compute(worker, size))

        def commit() -> None:
            with commits.committing(self.path, self.owner, notes) as scratch:
                tables.write_table(scratch / self.table.file, rows, self.table.schema)

        return commit


def take(flags: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Remove from ``flags`` those of these names, and return them."""
    return {name: flags.pop(name) for name in names if name in flags}


@contextmanager
def runner_of(
    run: StoredRun, *, first_turn: bool, model: Any = None, tokenizer: Any = None, **flags: Any
) -> Iterator[Runner]:
    """A runner that samples as the run did, or only its ``first_turn``.

    The other arguments are `RUNNER_FLAGS`. ``model`` may be a name or a loaded model.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    if isinstance(model, str | Path):
        given["model"], model = str(model), None
    tokenizer = tokenizer or getattr(model, "tokenizer", None)
    settings = _as_captured(run, first_turn, **given)
    if (model is not None or tokenizer is not None) and (settings.workers or settings.scheduler):
        raise InputError("Workers load their own model. Give its name, not a loaded one.")
    with cluster(settings) as client:
        runner = (
            ClusterRunner(settings, client) if client else LocalRunner(settings, model, tokenizer)
        )
        loaded, captured = runner.describe()[0], run.manifest.model
        if loaded["weights"] != captured.weights or captured.extras not in (None, loaded["extras"]):
            raise InputError(
                f"{settings.model} has other weights, adapter settings or buffers than "
                f"{run.path}. Give its --model."
            )
        yield runner


def _as_captured(run: StoredRun, first_turn: bool, **given: Any) -> CaptureSettings:
    """The run's own capture settings, with ``given`` on top."""
    stored = run.manifest.settings
    if stored.chat_template and not given.get("chat_template"):
        raise InputError(f"{run.path} has its own chat template. Give --chat-template again.")
    values = stored.model_dump(include=_FROM_THE_RUN)
    values |= {"dtype": run.manifest.model.dtype, "layers": run.layers[-1:]}
    if first_turn:
        values["max_turns"] = 1
    elif stored.max_turns > 1:  # Later turns are rendered anew, in their layout.
        functions = (spec.function for spec in stored.layout.values())
        if any(functions) or any(":" in name for name in stored.layouts):
            raise InputError(
                f"{run.path} has episodes in a layout that is a Python function, which steering "
                "does not run. Capture it with --max-turns 1, or write the layout as a table."
            )
        values |= {"layouts": stored.layouts, "layout": stored.layout}
    return CaptureSettings.parse(values | given, "Settings")
