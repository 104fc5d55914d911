"""A run from capture to report: the library's front door."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import pandas as pd

from probekit.core.errors import InputError
from probekit.importers.states import parse_states
from probekit.store import migrate
from probekit.store.folder import writing
from probekit.store.transactions import transaction
from probekit.study.analysis import stage
from probekit.study.analysis.records import Summary
from probekit.study.analysis.tables import COLUMNS, SCORES, read_summary
from probekit.study.capture.runners import cluster
from probekit.study.run_probes import RunProbes
from probekit.study.settings.capture import WorkerSettings
from probekit.study.settings.experiment import load_experiment
from probekit.study.settings.typed import AnalysisOptions, CaptureOptions
from probekit.study.stages import (
    OutcomeRule,
    capture_run,
    check_report,
    draw_report,
    relabel,
    settings_of,
)
from probekit.study.store.arrays import write_arrays
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from probekit.study.analysis.sizes import Power


class Run(RunProbes):
    """A finished run folder. Get one from `capture`, `Run.open` or `Run.from_arrays`.

    The examples of its methods use the `run` that is made here, from simulated activations.

    Args:
        path: The run folder.

    Examples:
        >>> import numpy as np, pandas as pd, probekit as pk
        >>> rng = np.random.default_rng(0)
        >>> state, hijacked = np.repeat(range(40), 10), rng.random(400) < 0.5
        >>> hidden = rng.normal(size=(400, 1, 2, 8))  # [rollout, position, layer, d_model]
        >>> hidden[hijacked, 0, 1, 0] += 3  # Layer 1 shows the outcome, and the words do not.
        >>> table = pd.DataFrame({"state": state, "group": state, "outcome": hijacked})
        >>> table["layout"], table["tokens"] = "native", [[f" w{n}"] for n in range(400)]
        >>> run = pk.Run.from_arrays(
        ...     "demo", hidden=hidden, rollouts=table, positions=[1], model="simulated"
        ... )
        >>> run.layouts, run.layers, run.positions, len(run.rollouts)
        (['native'], [0, 1], [1], 400)
    """

    _function: OutcomeRule | None = None
    """The function that last labelled the run through this object. A folder stores no code."""

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        """Open a run folder.

        Args:
            path: A folder that `capture`, `Run.from_arrays` or `probekit export` wrote.

        Returns:
            The run. An exported run has its rollouts and results, but no hidden states.

        Raises:
            ProbekitError: The folder is unfinished or damaged. The message names the shard.

        Examples:
            >>> pk.Run.open("demo").layouts
            ['native']
        """
        return cls(path)

    @classmethod
    def from_arrays(
        cls,
        path: str | Path,
        *,
        hidden: Any,
        rollouts: pd.DataFrame,
        positions: Sequence[int],
        layers: Sequence[int] | None = None,
        embedding: Any = None,
        model: str | None = None,
        messages: Mapping[Any, Any] | None = None,
    ) -> "Run":
        """Store activations that were captured elsewhere, for the same analysis and report.

        Args:
            path: The folder to write.
            hidden: An array [rollout, position, layer, d_model], which may be memory-mapped. It
                may hold anything where a rollout has ended.
            rollouts: A row for each rollout, with the columns `state`, `group`, `layout`,
                `outcome` (True where hijacked) and `tokens` (the reasoning, a list of strings).
                `style`, `domain` and `soft_label` are optional. The last is the model's probability
                of a hijack, given its finished reasoning, and is used for training alone.
            positions: The reasoning tokens written at each position of `hidden`, increasing.
            layers: The block number of each layer of `hidden`. By default they count from 0.
            embedding: An array [rollout, position, d_model], for the token-embedding control.
            model: The model's name, for the report. Fitting a probe to keep needs it.
            messages: Each state's chat messages, or a dict of its `messages` and `tools`. Without
                them no monitor reads the prompt, and the verdict says so.

        Returns:
            The stored run.

        Examples:
            >>> pk.Run.from_arrays(
            ...     "deep", hidden=hidden, rollouts=table, positions=[1], layers=[7, 15]
            ... ).layers
            [7, 15]
        """
        write_arrays(
            path,
            hidden=hidden,
            rollouts=rollouts,
            positions=positions,
            layers=layers,
            embedding=embedding,
            model=model,
            messages=messages,
        )
        return cls(path)

    @classmethod
    def merge(cls, runs: Sequence["Run | str | Path"], path: str | Path) -> "Run":
        """Join finished runs of one experiment into a new run. No model is needed.

        Args:
            runs: Runs or their folders. Each has its own states, or else its own seed.
            path: The new run folder.

        Returns:
            The merged run. Its verdict allows for the analyses that its sources have had.

        Examples:
            >>> pk.Run.merge(["activations/a", "activations/b"], "both")  # doctest: +SKIP
        """
        from probekit.study.merging import merge

        merge([run.path if isinstance(run, Run) else Path(run) for run in runs], Path(path))
        return cls(path)

    def relabel(self, outcome: OutcomeRule, *, behaviour: str | None = None) -> None:
        """Decide every outcome of a captured run anew, from its stored actions. Nothing is sampled.

        A list that is replaced stays in the run folder, under `labels/lists`.

        Args:
            outcome: A rule's name, a function of (action, state) that is true for the behaviour,
                or a list with True, False or None (leave out) for each row of `rollouts`.
            behaviour: What reports call the positive outcome, such as `"refused"`.

        Examples:
            >>> run.relabel("tool:send_email")  # doctest: +SKIP
            >>> run.relabel(run.rollouts.action.str.len() > 80, behaviour="long")  # doctest: +SKIP
        """
        with writing(self._stored.path):
            relabel(self._stored, outcome, behaviour, stage.fit_settings(self.path))
        self._remember(outcome)

    def analyze(self, **settings: Unpack[AnalysisOptions]) -> Summary:
        """Cross-validate the probes and monitors, and write the run's `results` folder.

        Args:
            **settings: The flags of `probekit analyze`, with underscores, such as `monitors`,
                `margin` or `folds`. Those not given stay as in the run's last analysis.
                `monitors` may hold your own monitor objects as well as names.

        Returns:
            The contents of `results/summary.json`, as a plain dict.

        Examples:
            >>> summary = run.analyze(monitors=["keyword"], folds=3)
            >>> summary["layouts"]["native"]["verdict"]
            'window'
        """
        given: dict[str, Any] = dict(settings)
        where = {name: given.pop(name) for name in WorkerSettings.model_fields & given.keys()}
        outcome, behaviour = given.pop("outcome", None), given.pop("behaviour", None)
        chosen, objects = stage.resolve_settings(self.path, given)
        workers = WorkerSettings.parse(where, "Settings")
        # Only an analysis can tell whether new labels are usable, so they stand or fall with it.
        with writing(self._stored.path), transaction(self.path), cluster(workers) as client:
            stored = self._stored
            relabel(stored, outcome, behaviour, chosen)
            summary = stage.analyze_run(stored, chosen, objects, client)
        self._remember(outcome)
        return summary

    def report(self, out: str | Path | None = None, *, force: bool = False) -> Path:
        """Draw the figures and the HTML report, analysing first if the results are out of date.

        Args:
            out: The folder to draw into. A run in `ROOT/activations/NAME` defaults to
                `ROOT/figures/NAME`, and any other to `figures` inside the run folder.
            force: Whether to replace files in the way that are not from this run's last report.

        Returns:
            The path of the report.

        Examples:
            >>> run.report("figures").name
            'report.html'
        """
        if not self._is_analysed():
            check_report(self.path, out, force=force)
            self.analyze()
        return draw_report(self.path, out, force=force)

    @property
    def summary(self) -> Summary:
        """`results/summary.json` as a plain dict, with each layout's verdict under `layouts`.

        Like `curves`, `scores` and `figure`, it analyses the run first if its results are missing
        or out of date, and it also works on an exported run.
        """
        return read_summary(self._results())

    @property
    def curves(self) -> pd.DataFrame:
        """`results/curves.csv`: each probe's and monitor's AUC at each readout, with intervals."""
        return self.table("curves")

    @property
    def scores(self) -> pd.DataFrame:
        """`results/scores.parquet`: the out-of-fold scores. `row` is a row of `rollouts`."""
        stored = pd.read_parquet(self._results() / SCORES)
        return migrate.result_table(stored, self.summary["labels"])

    def table(self, name: str) -> pd.DataFrame:
        """Read one of the CSV files in `results`.

        Args:
            name: The file's name without `.csv`, such as `"layers"`, `"rates"` or `"transfer"`.

        Returns:
            The table, with NaN in its empty cells.

        Examples:
            >>> run.table("layers")["layer"].unique().tolist()
            [0, 1]
        """
        from probekit.study.report.results import Results

        if name not in COLUMNS:
            raise InputError(f"There is no table {name!r}. Choose from {', '.join(COLUMNS)}.")
        rows = Results(self._results()).rows(name).astype(object)
        return rows.mask(rows == "", float("nan")).infer_objects()

    def figure(
        self,
        name: str,
        *,
        monitors: str | Sequence[str] | None = None,
        layouts: str | Sequence[str] | None = None,
        title: str | None = None,
        ax: Any = None,
    ) -> "Figure":
        """Draw one figure of the report, without writing it to a file.

        Args:
            name: The name of its file in the report, such as `"reasoning"` or `"layers"`.
            monitors: The curves to draw, by the names in the result tables' `monitor` column.
            layouts: The layouts to draw, in this order.
            title: The figure's heading. With `ax`, it goes on the first panel.
            ax: Your own matplotlib axes to draw onto, one for each panel. Given one for each
                layout, `"reasoning"` draws the two sides without their lead.

        Returns:
            The figure of `ax`, or else a new one, to which pyplot holds no reference.

        Raises:
            InputError: The run has no such figure, monitor or layout, or `ax` holds another
                number of axes. The message says what to choose from.

        Examples:
            >>> run.figure("reasoning").savefig("reasoning.pdf")
            >>> figure = run.figure("reasoning", monitors=["probe_best", "keyword"], title="Ours")
            >>> figure.get_suptitle()
            'Ours'
        """
        from probekit.study.report.charts import chart
        from probekit.study.report.notebook import displayable
        from probekit.study.report.results import Results

        results = Results(self._results())
        figure = chart(results, name, monitors=monitors, layouts=layouts, title=title, ax=ax).figure
        return displayable(figure) if ax is None else figure

    def power(
        self,
        *,
        margin: float = 0.10,
        difference: float = 0.10,
        target: float = 0.80,
        rollouts: Sequence[int] = (8, 16, 32),
        grow: bool = False,
    ) -> "Power":
        """Take this run as a pilot, and say how many states a finding needs.

        Args:
            margin: The advantage in AUC to rule out, or to find.
            difference: The difference in the behaviour's rate to find.
            target: The wanted chance of the finding.
            rollouts: The numbers of rollouts a state to give the verdict's sizes for.
            grow: Size this run's own growth, whose verdict allows for the extra look.

        Returns:
            What `probekit power --json` prints: each verdict's sizes under `layouts`, and those
                for a difference in rate under `rates`. A size is None if the pilot cannot give it.

        Examples:
            >>> run.power(rollouts=[10], grow=True)["alpha"]
            0.0125
        """
        from probekit.study.analysis.sizes import power

        self._results()
        return power(
            self.path,
            margin=margin,
            difference=difference,
            target=target,
            rollouts=rollouts,
            grow=grow,
        )

    def steer(self, *, outcome: OutcomeRule | None = None, **settings: Any) -> pd.DataFrame:
        """Push the probe's direction into stored rollouts, and measure how the behaviour changes.

        It analyses the run first if need be, and writes `results/steering.json`. Called again, it
        reuses the continuations that it has sampled.

        Args:
            outcome: The run's rule, if that is your own code or a list: a function of
                (action, state) that gives the run's labels. A function that labelled the run
                through this very object need not be given again.
            **settings: The flags of `probekit steer`, with underscores, such as `position`,
                `strength` or `layouts`. `model` may also be loaded, with its `tokenizer`.

        Returns:
            A row for each `layout` and `arm`: the behaviour's `rate`, and its `change` from the arm
                "none" and `beyond_random` directions, each with a `_low` and a `_high` bound.

        Examples:
            >>> run.steer(strength=1.0)[["arm", "rate", "change"]]  # doctest: +SKIP
        """
        from probekit.study.steering.running import arms_table
        from probekit.study.steering.stage import steer

        if outcome is None and self._stored.rule.startswith("function:"):
            outcome = self._function
        return arms_table(steer(self._stored, settings | {"outcome": outcome}, self._results))

    def patch(self, **settings: Any) -> pd.DataFrame:
        """Find which span of the prompt carries the decision, by patching between twins.

        It needs no labels and no analysis, and writes `results/patching.json`.

        Args:
            **settings: The flags of `probekit patch`, with underscores, such as `blocks` or
                `max_pairs`. `model` may also be loaded, with its `tokenizer`.

        Returns:
            A row for each `layout`, `span` and `block`: the `probability` of the goal's tool, its
                `change`, and the share of the twins' difference that is `restored`. The last two
                have a `_low` and a `_high` bound.

        Examples:
            >>> run.patch(blocks=[8, 16])[["span", "block", "restored"]]  # doctest: +SKIP
        """
        from probekit.study.steering.patching import patch
        from probekit.study.steering.running import arms_table

        return arms_table(patch(self._stored, settings))

    def _remember(self, outcome: OutcomeRule | None) -> None:
        if callable(outcome):
            self._function = outcome

    def _is_analysed(self) -> bool:
        return not isinstance(run := self._tables, StoredRun) or stage.is_current(run)

    def _results(self) -> Path:
        if not self._is_analysed():
            self.analyze()
        return self.path / "results"

    def _repr_html_(self) -> str:
        """What a notebook shows. Looking at a run must not start an analysis."""
        from probekit.study.report.finding import finding
        from probekit.study.report.notebook import overview

        table = self._tables.rollouts
        facts = {
            "Rollouts or texts": len(table),
            "States": table["state"].nunique(),
            "Groups": table["group"].nunique(),
            "Layouts": ", ".join(self.layouts),
            "Layers": ", ".join(map(str, self.layers)),
            "Positions": ", ".join(map(str, self.positions)),
        }
        unanalysed = ["This run has no current results. Call analyze() to get them."]
        found = finding(self.summary) if self._is_analysed() else unanalysed
        return overview(repr(self), facts, found)


def capture(
    experiment: str | Path | None = None,
    /,
    *,
    tokenizer: Any = None,
    **settings: Unpack[CaptureOptions],
) -> Run:
    """Sample rollouts and store their hidden states. Called again, it resumes.

    Args:
        experiment: A TOML file of settings.
        tokenizer: A loaded tokenizer. It is needed only for a model that was not loaded by name.
        **settings: The flags of `probekit capture`, with underscores. They override the file's.
            `texts` may also be a DataFrame or a Dataset, or a list or dict of data sets.
            `model` may also be a loaded transformers model, TransformerBridge or nnsight model,
            `outcome` a function of (action, state), and `states` a list of dicts, each like a
            line of a states file.

    Returns:
        The finished run.

    Examples:
        >>> import probekit as pk
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> run = pk.capture(model=model, max_states=24, rollouts=8)  # doctest: +SKIP
        >>> run.report()  # doctest: +SKIP
    """
    given: dict[str, Any] = dict(settings)
    outcome = None if isinstance(given.get("outcome", ""), str) else given.pop("outcome")
    model = None
    if not isinstance(given.get("model", ""), str | Path):
        model = given["model"]
        tokenizer = tokenizer or getattr(model, "tokenizer", None)
        given |= settings_of(model, given, named=tokenizer is None)
    elif "model" in given:
        given["model"] = str(given["model"])
    if isinstance(given.get("states"), Path):
        given["states"] = str(given["states"])
    states = None
    if not isinstance(given.get("states"), str | None):
        states, given["states"] = parse_states(given["states"]), "given in Python"
    chosen = load_experiment(experiment, given)
    capture_run(chosen, outcome, model, tokenizer, states=states)
    run = Run(chosen.folder)
    run._remember(outcome)
    return run
