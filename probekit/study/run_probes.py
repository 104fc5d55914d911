"""The part of `Run` that fits, loads, applies and reads probes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.store.outputs import run_id
from probekit.study.analysis import stage
from probekit.study.run_data import RunData

if TYPE_CHECKING:
    from probekit.monitors.saved import SavedProbe
    from probekit.study.analysis.traces import Tracer


class RunProbes(RunData):
    _last_tracer: "Tracer | None" = None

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
        from probekit.study.analysis.final import fit_probe

        fitted = fit_probe(
            self._stored,
            stage.fit_settings(self.path),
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
        from probekit.study.analysis.final_texts import evaluate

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
        from probekit.study.analysis.final_live import fit_live_probe

        fitted = fit_live_probe(
            self._stored,
            stage.fit_settings(self.path),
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
        from probekit.study.analysis.final_family import scores_along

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
        from probekit.study.report.transcript_tables import TraceTable

        if self._stored.kind == "texts":
            raise InputError("A trace follows a rollout, and this run holds texts. Use passages.")
        tracer = self._tracer(probe, "trace")
        if probe is not None and (probe.weights.ndim == 2 or probe.stored_array == "opening"):
            raise InputError(
                "A trace needs one score a token, which neither a probe of several classes nor one "
                "of the opening gives. Use passages."
            )
        return TraceTable(tracer.trace(row, probe, model))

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
        from probekit.study.report.transcript_tables import TextTable

        if probe is None and self._stored.kind == "texts":
            raise InputError("A run of texts has no verdict. Give a probe: run.fit_probe().")
        tracer = self._tracer(probe, "take passages from")
        own = probe.training.get("layout") if probe else None
        layout = layout or (own if own in self.layouts else self.layouts[0])
        return TextTable(tracer.passages(probe, layout, count))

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

    def _tracer(self, probe: "SavedProbe | None", purpose: str) -> "Tracer":
        """The last call's, unless the run or its analysis settings have changed since."""
        from probekit.monitors.saved import SavedProbe
        from probekit.study.analysis.final import require_rollouts
        from probekit.study.analysis.study import Study
        from probekit.study.analysis.traces import Tracer, check_verdict

        run, settings = self._stored, stage.fit_settings(self.path)
        require_rollouts(run, purpose)
        if not isinstance(probe, SavedProbe | None):
            raise InputError(f"probe = {probe!r:.60}: give what fit_probe or load_probe returns.")
        if probe is None:
            check_verdict(run, settings)
        else:
            probe.check(run.manifest.to_json())
        last = self._last_tracer
        if last is None or (last.fingerprint, last.study.settings) != (run.fingerprint, settings):
            self._last_tracer = last = Tracer(Study(run, settings))
        return last

    def _signed(self, probe: "SavedProbe") -> "SavedProbe":
        """A probe names its run, so that saving it replaces only that run's earlier probe."""
        return replace(probe, training={**probe.training, "run_id": run_id(self.path)})
