"""Put a finished run's model back to work, on parts that are committed one by one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import pandas as pd

from probekit.core.errors import InputError
from probekit.core.progress import progress
from probekit.core.records import Json
from probekit.core.settings import Settings
from probekit.store import commits
from probekit.study.capture.runners import ClusterRunner, LocalRunner, Runner, cluster
from probekit.study.settings.capture import CaptureSettings, WorkerSettings
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Tick, Worker

S = TypeVar("S", bound=Settings)
_AS_CAPTURED = ("model", "tokenizer", "trust_remote_code", "chat_template", "device")


class Part(Protocol):
    """A task that commits its result to ``path``."""

    @property
    def path(self) -> Path: ...

    @property
    def owner(self) -> str: ...

    def __call__(self, worker: "Worker", tick: "Tick", /) -> Callable[[], None]: ...


def complete(parts: Sequence[Part], runner: Runner, title: str) -> None:
    """Compute the parts that are missing or damaged."""
    tasks = [part for part in parts if not commits.is_sound(part.path, part.owner)]
    if tasks:
        for part in tasks:
            commits.discard(part.path)
        with progress(title) as update:
            finished = iter(range(1, len(tasks) + 1))
            runner.run(tasks, lambda: None, lambda _: update(next(finished), len(tasks)))


def take_settings(kind: type[S], given: Json, also: Sequence[str] = ()) -> tuple[S, Json]:
    """The settings of this kind, and the others: where the model is, and who runs it."""
    others = [*_AS_CAPTURED, *WorkerSettings.model_fields, *also]
    own = {name: value for name, value in given.items() if name not in others}
    return kind.parse(own, "Settings"), {name: given[name] for name in others if name in given}


def arms_table(result: Json) -> pd.DataFrame:
    """A row for each layout and arm of a steering or patching result."""
    rows = []
    for layout, found in result["layouts"].items():
        place = {name: found[name] for name in ("position", "layer") if name in found}
        for arm in found["arms"]:
            row = {"layout": layout} | place
            for name, value in arm.items():
                if name in ("change", "beyond_random", "restored"):
                    ends = {name: "value", f"{name}_low": "low", f"{name}_high": "high"}
                    row |= {column: (value or {}).get(end) for column, end in ends.items()}
                else:
                    row[name] = value
            rows.append({name: float("nan") if v is None else v for name, v in row.items()})
    return pd.DataFrame(rows)


@contextmanager
def runner_of(run: StoredRun, where: Json, *, first_turn: bool = False) -> Iterator[Runner]:
    """``where`` is what `take_settings` left. Its model may be a name or a loaded one."""
    given = {name: value for name, value in where.items() if value is not None}
    tokenizer, model = given.pop("tokenizer", None), given.pop("model", None)
    if isinstance(model, str | Path):
        given["model"], model = str(model), None
    tokenizer = tokenizer or getattr(model, "tokenizer", None)
    sampling = _sampling_of(run, given, first_turn)
    if (model is not None or tokenizer is not None) and (sampling.workers or sampling.scheduler):
        raise InputError("Workers load their own model. Give its name, not a loaded one.")
    with cluster(sampling) as client:
        runner = (
            ClusterRunner(sampling, client) if client else LocalRunner(sampling, model, tokenizer)
        )
        now, was = runner.describe()[0], run.manifest.model
        if now["weights"] != was.weights or was.extras not in (None, now["extras"]):
            raise InputError(
                f"{sampling.model} has other weights, adapter settings or buffers than "
                f"{run.path}. Give its --model."
            )
        yield runner


def _sampling_of(run: StoredRun, given: Json, first_turn: bool) -> CaptureSettings:
    """The run's own capture settings. ``given`` says where the model is, and who runs it.

    Nothing that could run code or read a file is taken from the run folder.
    """
    kept = {
        *("model", "revision", "tool_format", "control_tokens", "action", "site", "temperature"),
        *("max_reasoning_tokens", "max_action_tokens", "seed", "top_p", "top_k", "max_turns"),
        *("thinking", "thinking_budget", "template_args", "result_tags"),
        *("min_p", "repetition_penalty", "prefill"),
    }
    stored = run.manifest.settings
    if stored.chat_template and not given.get("chat_template"):
        raise InputError(f"{run.path} has its own chat template. Give --chat-template again.")
    own: Json = {"dtype": run.manifest.model.dtype, "layers": run.layers[-1:]}
    if first_turn:
        own["max_turns"] = 1
    elif stored.max_turns > 1:  # later turns are rendered anew, in their layout
        functions = (spec.function for spec in stored.layout.values())
        if any(functions) or any(":" in name for name in stored.layouts):
            raise InputError(
                f"{run.path} has episodes in a layout that is a Python function, which steering "
                "does not run. Capture it with --max-turns 1, or write the layout as a table."
            )
        own |= {"layouts": stored.layouts, "layout": stored.layout}
    return CaptureSettings.parse(stored.model_dump(include=kept) | own | given, "Settings")
