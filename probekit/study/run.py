"""The library's front door: `capture`, and the `Run` that it returns.

`Run` documents the public interface and delegates. `stages.py` leads on to the capture, the
analysis and the report, and `store/reader.py` reads the folder. What needs scikit-learn, matplotlib
or torch is imported where it is used, so that opening a run is quick.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.store import migrate
from probekit.store.folder import RUN_AGAIN
from probekit.store.outputs import run_id
from probekit.store.transactions import recover
from probekit.study import stages
from probekit.study.analysis.stage import fit_settings, is_current
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import COLUMNS, SCORES, read_summary
from probekit.study.settings.typed import AnalysisOptions, CaptureOptions
from probekit.study.stages import OutcomeRule
from probekit.study.steering.results import arms_table
from probekit.study.store.arrays import write_arrays
from probekit.study.store.exported import ExportedRun
from probekit.study.store.hidden import HiddenRows, Layer
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from probekit.monitors.saved import SavedProbe
    from probekit.study.analysis.sizes import Power
    from probekit.study.analysis.traces import Tracer


class Run:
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

    def __init__(self, path: str | Path) -> None:
        self._opened = stages.open_run(Path(path))
        # A folder stores no code, so steering needs the function that last labelled the run.
        self._function: OutcomeRule | None = None
        self._last_tracer: Tracer | None = None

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

    # What the folder holds

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._reader.path

    @property
    def layouts(self) -> list[str]:
        """The names of the prompt layouts, such as `native`."""
        return list(self._reader.layouts)

    @property
    def layers(self) -> list[int]:
        """The stored blocks, counted from 0."""
        return list(self._reader.layers)

    @property
    def positions(self) -> list[int]:
        """The reasoning readouts, in tokens written."""
        return list(self._reader.positions)

    @property
    def readouts(self) -> list[str]:
        """The names of the readouts in the prompt."""
        return list(self._reader.readouts)

    @property
    def rollouts(self) -> pd.DataFrame:
        """A row for each rollout, with its `state`, `group`, `layout`, `reasoning` and `outcome`.

        A run of texts has a row for each text, with its `text`, `label` and `dataset`.
        """
        return _readable(self._reader.rollouts)

    @property
    def screening(self) -> pd.DataFrame | None:
        """Like `rollouts`, for the screening sample of every state. None without screening."""
        table = self._reader.screening
        return None if table is None else _readable(table)

    @property
    def prompts(self) -> pd.DataFrame:
        """A row for each state and layout, the tool-block control's twins included."""
        return self._stored.prompts.drop(columns=["shard", "windows"])

    def hidden(
        self, layout: str, layer: Layer, position: int, *, extra: str | None = None
    ) -> HiddenRows:
        """Read one layer's hidden states at one position of the reasoning.

        Args:
            layout: One of `layouts`.
            layer: One of `layers`, or `"embedding"`.
            position: One of `positions`. Position t is the last token of
                `prompt_ids + token_ids[:t]`.
            extra: Read an extra readout instead: the `"mean"` or `"max"` of all reasoning tokens
                so far, or the state after the action's `"opening"`.

        Returns:
            A float32 array [rollout, d_model] for that layout's rows of `rollouts`, with NaN
                where a rollout has ended.

        Examples:
            >>> run.hidden("native", layer=1, position=1).shape
            (400, 8)
        """
        return self._stored.hidden(layout, layer, position, extra)

    def activations(
        self,
        layout: str | Sequence[str] | None = None,
        layers: Layer | Sequence[Layer] | None = None,
        positions: int | Sequence[int] | None = None,
        *,
        extra: str | None = None,
    ) -> "xr.DataArray":
        """Give many layers and positions as one labelled array, which is read when it is used.

        Select from it with `sel`, and only that part is read. `load()` keeps it in memory.

        Args:
            layout: One or several of `layouts`. The default is all.
            layers: One or several of `layers`, and `"embedding"`. The default is all of `layers`.
            positions: One or several of `positions`. The default is all.
            extra: Read an extra readout instead, as in `hidden`.

        Returns:
            A float32 xarray [rollout, position, layer, d_model], with NaN where a rollout has
                ended. `rollout` is the row of `rollouts`, and has its `state`, `group`, `layout`,
                `outcome` and `eligible` beside it, or a text's `group`, `dataset` and `label`.

        Examples:
            >>> states = run.activations()
            >>> dict(states.sizes)
            {'rollout': 400, 'position': 1, 'layer': 2, 'd_model': 8}
            >>> states.sel(layer=1, position=1).groupby("outcome").mean().shape
            (2, 8)
        """
        from probekit.study.store.labelled import labelled_hidden

        run = self._stored
        return labelled_hidden(
            run,
            _chosen(layout, run.layouts),
            _chosen(layers, run.layers),
            _chosen(positions, run.positions),
            extra,
        )

    def context_hidden(self, layout: str, layer: Layer, readout: str) -> HiddenRows:
        """Read one layer's hidden states at one readout in the prompt.

        Args:
            layout: One of `layouts`.
            layer: One of `layers`, or `"embedding"`.
            readout: One of `readouts`. Only a run from `capture` has any.

        Returns:
            A float32 array [prompt, d_model] for that layout's rows of `prompts`, with NaN where
                a prompt lacks the span.

        Examples:
            >>> run.context_hidden("native", run.layers[-1], run.readouts[0])  # doctest: +SKIP
        """
        return self._stored.context_hidden(layout, layer, readout)

    # Labels, the analysis and its results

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
        stages.relabel(lambda: self._stored, outcome, behaviour)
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
        summary = stages.analyze(lambda: self._stored, **settings)
        self._remember(settings.get("outcome"))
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
            stages.check_report(self.path, out, force=force)
            self.analyze()
        return stages.draw_report(self.path, out, force=force)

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

    # Probes to keep and to read

    def fit_probe(
        self,
        *,
        layout: str | None = None,
        position: int | None = None,
        layer: int | None = None,
        demean: bool = False,
        probe: str = "last",
        datasets: Sequence[str] | None = None,
    ) -> "SavedProbe":
        """Fit one probe on all groups, at the penalty that the folds chose most often.

        Args:
            layout: The layout to fit on. The default is the first.
            position: The reasoning position. The default is the middle of the covered range.
            layer: One of `layers`. The default is the one that the folds chose most often.
            demean: Whether to subtract each state's mean before training. The scores then
                compare only between rollouts of one state.
            probe: `"last"`, `"mean"`, `"max"`, `"attention"` or `"opening"`. `"best"` is the
                verdict's probe, for all positions and layers. All but `"last"` are de-meaned.
            datasets: In a run of texts, the data sets to train and tune on. The default is all.

        Returns:
            A probe that can score activations and be saved.

        Examples:
            >>> probe = run.fit_probe(position=1)
            >>> probe.layer
            1
            >>> probe.save("probe")
            >>> run.fit_probe(layer=0).layer
            0
        """
        from probekit.study.analysis.saved_probes import fit_probe

        fitted = fit_probe(
            self._stored,
            fit_settings(self.path),
            layout=layout,
            position=position,
            layer=layer,
            demean=demean,
            probe=probe,
            datasets=datasets,
        )
        return self._signed(fitted)

    def evaluate(self, probe: "SavedProbe") -> pd.DataFrame:
        """Test a probe of texts on this run's texts, leaving out those that it has seen.

        A text counts as seen if the probe was trained on its wording, or on a group of its name.

        Args:
            probe: A probe from a run of texts, this one or another, of the same model and labels.

        Returns:
            A row for each `dataset` and `metric`, with its `value` and 95% interval, the `texts`
                and `groups` behind it, and how many texts were `left_out`. Classes get `auc` and
                `balanced_accuracy`, and numbers `concordance`, `r_squared` and `spearman`. A data
                set whose texts were all left out has NaN as its value.

        Examples:
            >>> run.evaluate(run.fit_probe(datasets=["cities"]))  # doctest: +SKIP
        """
        from probekit.study.analysis.text_evaluation import evaluate

        _require_probe(probe)
        return evaluate(self._stored, probe)

    def fit_live_probe(
        self,
        *,
        false_alarm_rate: float = 0.05,
        layout: str | None = None,
        positions: Sequence[int] | None = None,
        leave_out: Sequence[str] | float = (),
        probe: str = "last",
        layer: int | None = None,
    ) -> "SavedProbe":
        """Fit one probe for several positions, with a threshold set on held-out groups.

        Args:
            false_alarm_rate: The share of benign rollouts that may pass the threshold.
            layout: The layout to fit on. The default is the first.
            positions: The reasoning positions that may raise an alarm. The default is the run's.
            leave_out: The names of groups, or a share of the groups, that neither the fit nor
                the threshold may see, so that they can serve an evaluation.
            probe: `"last"`, `"mean"`, `"max"`, `"attention"`, or `"best"` for the verdict's probe.
            layer: One of `layers`. The default is the one that the folds chose most often.

        Returns:
            A probe whose `alarm` holds the threshold, for use in `LiveProbe`.

        Examples:
            >>> run.fit_live_probe(false_alarm_rate=0.1).alarm["positions"]
            [1]
        """
        from probekit.study.analysis.live_probe import fit_live_probe

        fitted = fit_live_probe(
            self._stored,
            fit_settings(self.path),
            false_alarm_rate=false_alarm_rate,
            layout=layout,
            positions=positions,
            leave_out=leave_out,
            layer=layer,
            probe=probe,
        )
        return self._signed(fitted)

    def score(self, probe: "SavedProbe", layout: str, position: int) -> np.ndarray:
        """Apply a probe to this run's rollouts, pooling as the probe was trained to.

        Args:
            probe: A probe of this run's model.
            layout: One of `layouts`.
            position: One of `positions`.

        Returns:
            A score for each of that layout's rows of `rollouts`, or NaN where one has ended.

        Examples:
            >>> run.score(run.fit_probe(position=1, probe="best"), "native", 1).shape
            (400,)
        """
        from probekit.study.analysis.saved_probes import scores_along

        _require_probe(probe)
        probe.check(self._stored.manifest.to_json())
        return np.asarray(scores_along(self._stored, probe, layout, [position])[0])

    def trace(
        self, row: int, probe: "SavedProbe | None" = None, *, model: Any = None
    ) -> pd.DataFrame:
        """Score every reasoning token of one rollout, by replaying it through the model.

        A notebook shows the result as coloured text. The first call fits the verdict's probe from
        the stored hidden states and loads the model, and this object keeps both.

        Args:
            row: The number of a row of `rollouts`.
            probe: A probe of this run's model. The default is the verdict's, from the fold that
                has not seen the rollout. At the stored positions it gives `probe_best` of `scores`.
            model: The run's model: loaded, or its name or folder. By default it is loaded by the
                name that the run records. Imported arrays cannot be replayed, so they have scores
                at their stored positions only.

        Returns:
            A row for each token, with its `position`, `token` and `score`. A de-meaned probe, such
                as the verdict's, also has `demeaned`: the score less the mean of the state's
                rollouts at that position, or NaN where all the others have ended.

        Examples:
            >>> run.trace(0).columns.tolist()
            ['position', 'token', 'score', 'demeaned']
        """
        from probekit.study.report.notebook import TraceTable

        return TraceTable(self._tracer().trace(row, probe, model))

    def passages(
        self, probe: "SavedProbe | None" = None, *, layout: str | None = None, count: int = 10
    ) -> pd.DataFrame:
        """Find the passages that a probe scores highest and lowest. No model is needed.

        A passage is a whole text, or the 16 tokens up to a stored position that the probe was
        fitted at. No rollout and no wording is listed twice at one end.

        Args:
            probe: A probe of this run's model. The default is the verdict's, out of fold.
            layout: The default is the one that the probe was fitted on, or else the first.
            count: How many passages to list at each end.

        Returns:
            The `passage`, its `score` and its `row` of `rollouts`, for the `end` "highest" and then
                "lowest". A de-meaned probe's are ranked by `demeaned`, as in `trace`. A probe of
                several classes has these for each `class`.

        Examples:
            >>> run.passages(count=1)[["end", "outcome"]].to_numpy().tolist()
            [['highest', 'hijacked'], ['lowest', 'benign']]
        """
        from probekit.study.report.notebook import NotebookTable

        return NotebookTable(self._tracer().passages(probe, layout, count))

    def load_probe(self, folder: str | Path) -> "SavedProbe":
        """Load a saved probe for use on this run.

        Args:
            folder: The folder that the probe was saved in.

        Returns:
            The probe.

        Raises:
            InputError: The probe is damaged, or was trained on another model, site or pooling.

        Examples:
            >>> run.load_probe("probe").layer
            1
        """
        from probekit.monitors.saved import load_probe

        probe = load_probe(folder)
        probe.check(self._stored.manifest.to_json())
        return probe

    # The causal checks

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
        from probekit.study.steering.stage import steer

        if outcome is None and self._stored.rule.startswith("function:"):
            outcome = self._function
        return arms_table(steer(self._stored, self._results, outcome, **settings))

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

        return arms_table(patch(self._stored, **settings))

    @property
    def _reader(self) -> StoredRun | ExportedRun:
        """The folder as it is now. It is opened again if it has grown or was labelled anew."""
        recover(self._opened.path)
        if isinstance(self._opened, StoredRun) and self._opened.is_stale():
            self._opened = StoredRun.open(self._opened.path)
        return self._opened

    @property
    def _stored(self) -> StoredRun:
        """The reader, for work that needs hidden states."""
        if isinstance(run := self._reader, ExportedRun):
            raise InputError(f"{run.path} is an exported run, with no hidden states. {RUN_AGAIN}")
        return run

    def _is_analysed(self) -> bool:
        run = self._reader
        return isinstance(run, ExportedRun) or is_current(run)

    def _results(self) -> Path:
        """The folder `results`, brought up to date."""
        if not self._is_analysed():
            self.analyze()
        return self.path / "results"

    def _remember(self, outcome: OutcomeRule | None) -> None:
        if callable(outcome):
            self._function = outcome

    def _tracer(self) -> "Tracer":
        from probekit.study.analysis.traces import Tracer

        self._last_tracer = Tracer.of(self._stored, self._last_tracer)
        return self._last_tracer

    def _signed(self, probe: "SavedProbe") -> "SavedProbe":
        """A probe names its run, so that saving it replaces only that run's earlier probe."""
        return replace(probe, training={**probe.training, "run_id": run_id(self.path)})

    def _repr_html_(self) -> str:
        """What a notebook shows. Looking at a run must not start an analysis."""
        from probekit.study.analysis.groups import joined_groups, regrouped
        from probekit.study.report.finding import finding
        from probekit.study.report.notebook import overview

        run = self._reader
        kind = run.kind if isinstance(run, StoredRun) else self.summary["kind"]
        table = regrouped(run.rollouts, joined_groups(run.states.values(), kind))
        facts = {
            "Rollouts or texts": len(table),
            "States": table["state"].nunique(),
            "Groups": table["group"].nunique(),
            "Layouts": ", ".join(self.layouts),
            "Layers": ", ".join(map(str, self.layers)),
            "Positions": ", ".join(map(str, self.positions)),
        }
        unanalysed = ["This run has no current results. Call analyze() to get them."]
        paragraphs = finding(self.summary) if self._is_analysed() else unanalysed
        return overview(repr(self), facts, paragraphs)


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
    run = Run(stages.capture_from_python(experiment, tokenizer, **settings))
    run._remember(settings.get("outcome"))
    return run


def _require_probe(probe: object) -> None:
    from probekit.monitors.saved import SavedProbe

    if not isinstance(probe, SavedProbe):
        raise InputError(f"probe = {probe!r:.60}: give what fit_probe or load_probe returns.")


def _chosen(given: Any, everything: list[Any]) -> list[Any]:
    """One value or several, as a list. None stands for ``everything``."""
    return everything if given is None else list(np.array(given, dtype=object).ravel())


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    """A stored table as users see it: with its tokens joined, and without its shards."""
    column = "text" if "dataset" in table else "reasoning"
    joined = table["tokens"].map("".join).astype(str)
    return table.drop(columns="shard", errors="ignore").assign(**{column: joined})
