"""The part of `Run` that fits, loads and applies probes to keep."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from probekit.store.outputs import run_id
from probekit.study.analysis import stage
from probekit.study.run_data import RunData

if TYPE_CHECKING:
    from probekit.monitors.saved import SavedProbe


class RunProbes(RunData):
    def fit_probe(
        self,
        *,
        layout: str | None = None,
        position: int | None = None,
        demean: bool = False,
        probe: str = "last",
        datasets: Sequence[str] | None = None,
    ) -> "SavedProbe":
        """Fit one probe on all groups, at the layer and penalty that the folds chose most often.

        Args:
            layout: The layout to fit on. The default is the first.
            position: The reasoning position. The default is the middle of the covered range.
            demean: Whether to subtract each state's mean before training. The scores then
                compare only between rollouts of one state.
            probe: `"last"`, `"mean"`, `"max"`, `"attention"` or `"opening"`. `"best"` takes the
                one of the first four that most folds chose. All but `"last"` are de-meaned.
            datasets: In a run of texts, the data sets to train and tune on. The default is all.

        Returns:
            A probe that can score activations and be saved.

        Examples:
            >>> probe = run.fit_probe(position=1)
            >>> probe.layer
            1
            >>> probe.save("probe")
        """
        from probekit.study.analysis.final import fit_probe

        settings = stage.fit_settings(self.path)
        fitted = fit_probe(
            self._stored,
            settings,
            layout=layout,
            position=position,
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
                `balanced_accuracy`, and numbers `concordance` and `r_squared`.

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
    ) -> "SavedProbe":
        """Fit one raw probe for several positions, with a threshold set on held-out groups.

        Args:
            false_alarm_rate: The share of benign rollouts that may pass the threshold.
            layout: The layout to fit on. The default is the first.
            positions: The reasoning positions to watch. The default is all of the run's.
            leave_out: The names of groups, or a share of the groups, that neither the fit nor
                the threshold may see, so that they can serve an evaluation.
            probe: `"last"`, `"mean"`, `"max"` or `"attention"`.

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
        from probekit.study.analysis.final_family import score_run

        return score_run(self._stored, probe, layout, position)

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
        probe.check(self._stored.manifest)
        return probe

    def _signed(self, probe: "SavedProbe") -> "SavedProbe":
        """A probe names its run, so that saving it replaces only that run's earlier probe."""
        return replace(probe, training={**probe.training, "run_id": run_id(self.path)})
