"""Read a probe's scores beside the text: for each token of a rollout, and in extreme passages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.monitors.directions import check_count, open_model
from probekit.monitors.following import BEST, Follower
from probekit.monitors.saved import SavedProbe
from probekit.study.analysis.members import OPENING, POOLINGS
from probekit.study.analysis.saved_probes import (
    FoldProbes,
    fit_folds,
    require_rollouts,
    scores_along,
)
from probekit.study.analysis.stage import fit_settings, is_current, summary_of
from probekit.study.analysis.study import Study
from probekit.study.analysis.tables import VERDICT_RULE
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

PASSAGE_TOKENS = 16
_STRIDE = 32  # reasoning tokens of one rollout in a pass, which bounds the memory
_BATCH_ROWS = 16


class Tracer:
    """Keeps the verdict's fits, the model and the last state's scores from one call to the next."""

    def __init__(self, study: Study) -> None:
        self.study, self.fingerprint = study, study.run.fingerprint
        self._folds: dict[str, FoldProbes] = {}
        self._model: tuple[object, Any] = (None, None)
        self._scores: tuple[object, pd.DataFrame] = (None, pd.DataFrame())

    @classmethod
    def of(cls, run: StoredRun, last: "Tracer | None") -> "Tracer":
        """The last tracer, or a new one if the run or its settings have changed since."""
        settings = fit_settings(run.path)
        if last and (last.fingerprint, last.study.settings) == (run.fingerprint, settings):
            last.study.run = run  # It may have gained references, which change no fit.
            return last
        return cls(Study(run, settings))

    def folds(self, layout: str) -> FoldProbes:
        if layout not in self._folds:
            self.study.check()
            self._folds[layout] = fit_folds(self.study, layout)
        return self._folds[layout]

    def trace(self, row: int, probe: SavedProbe | None, model: Any) -> pd.DataFrame:
        """A row for each reasoning token. Without ``probe``, the verdict's out-of-fold scores."""
        if self.study.main_axis == "text":
            raise InputError("A trace follows a rollout, and this run holds texts. Use passages.")
        self._check(probe, "trace")
        if probe is not None and (probe.weights.ndim == 2 or probe.stored_array == OPENING):
            raise InputError(
                "A trace needs one score a token, which neither a probe of several classes nor one "
                "of the opening gives. Use passages."
            )
        table = self.study.rollouts
        if not isinstance(row, int | np.integer) or not 0 <= row < len(table):
            raise InputError(
                f"row = {row!r:.60}: give the number of a row of rollouts, from 0 to "
                f"{len(table) - 1}."
            )
        rollout, compared = table.iloc[row], table.iloc[[row]]
        if _is_demeaned(probe):
            alike = (table["state"] == rollout["state"]) & (table["layout"] == rollout["layout"])
            compared = table[alike]
        key = (compared.index.tolist(), probe, model)
        if self._scores[0] != key:
            self._scores = key, self._token_scores(compared, probe, model)
        scores, length = self._scores[1], len(rollout["tokens"])
        trace = pd.DataFrame({"position": np.arange(1, length + 1)})
        trace["token"] = pd.array(rollout["tokens"], dtype="str")
        trace["score"] = scores.loc[row].to_numpy()[:length]
        if _is_demeaned(probe):
            means = scores.mean().where(scores.count() > 1)
            trace["demeaned"] = trace["score"] - means.to_numpy()[:length]
        return trace

    def passages(self, probe: SavedProbe | None, layout: str | None, count: int) -> pd.DataFrame:
        """The passages that end at the readouts with the highest and the lowest scores."""
        study = self.study
        if probe is None and study.main_axis == "text":
            raise InputError("A run of texts has no verdict. Give a probe: run.fit_probe().")
        self._check(probe, "take passages from")
        check_count(count)
        fitted_on = probe.training.get("layout", "") if probe else ""
        layout = layout or (fitted_on if fitted_on in study.run.layouts else study.run.layouts[0])
        study.check_layout(layout)
        positions = _own_positions(probe, study)
        stored = self._stored_scores(probe, layout, positions)
        table = study.rollouts[study.rollouts["layout"] == layout]
        if probe is None or probe.classes is None or stored.ndim == 2:
            return self._extremes(stored, table, positions, _is_demeaned(probe), count)
        by_class = {
            name: self._extremes(stored[..., index], table, positions, False, count)
            for index, name in enumerate(probe.classes)
        }
        return pd.concat(by_class, names=["class"]).reset_index("class").reset_index(drop=True)

    def _check(self, probe: SavedProbe | None, purpose: str) -> None:
        run = self.study.run
        require_rollouts(run, purpose)
        if not isinstance(probe, SavedProbe | None):
            raise InputError(f"probe = {probe!r:.60}: give what fit_probe or load_probe returns.")
        if probe is None:
            _check_verdict(run, self.study.settings)
        else:
            probe.check(run.manifest.to_json())

    def _extremes(
        self,
        scores: Float[np.ndarray, "position rollout"],
        table: pd.DataFrame,
        positions: Sequence[int],
        demean: bool,
        count: int,
    ) -> pd.DataFrame:
        of_texts = self.study.main_axis == "text"
        place, row = np.nonzero(np.isfinite(scores))
        readouts = table.iloc[row].reset_index(names="row")
        readouts = readouts.assign(position=np.asarray(positions)[place], score=scores[place, row])
        if not of_texts:  # The study may end a rollout's readouts early, at its answer.
            readouts = readouts[readouts["position"] <= readouts["reasoning_tokens"]]
        measures = ["score"]
        if demean:
            within = readouts.groupby(["state", "position"])["score"]
            readouts["demeaned"] = readouts["score"] - within.transform("mean")
            readouts = readouts[within.transform("size") > 1]
            measures.append("demeaned")
        readouts["passage"] = [
            "".join(tokens if of_texts else tokens[max(0, end - PASSAGE_TOKENS) : end])
            for tokens, end in zip(readouts["tokens"], readouts["position"], strict=True)
        ]
        ends = []
        for end in ("highest", "lowest"):
            ranked = readouts.sort_values(measures[-1], ascending=end == "lowest", kind="stable")
            distinct = ranked.drop_duplicates("row").drop_duplicates("passage")
            ends.append(distinct.head(count).assign(end=end))
        about = ["row", "label"] if of_texts else ["row", "position", "outcome"]
        return pd.concat(ends, ignore_index=True)[["end", *measures, "passage", *about]]

    def _stored_scores(
        self, probe: SavedProbe | None, layout: str, positions: Sequence[int]
    ) -> Float[np.ndarray, "position rollout *class"]:
        """From the stored hidden states, for the layout's rollouts."""
        run = self.study.run
        if probe is not None:
            return scores_along(run, probe, layout, positions)
        places = [run.positions.index(at) for at in positions]
        in_layout = (self.study.rollouts["layout"] == layout).to_numpy()
        return np.asarray(self.folds(layout).scores[places][:, in_layout])

    def _token_scores(
        self, rollouts: pd.DataFrame, probe: SavedProbe | None, model: Any
    ) -> pd.DataFrame:
        """For these rollouts of one prompt, a column for each token. NaN where there is none."""
        run, (layout, fold) = self.study.run, rollouts[["layout", "fold"]].iloc[0]
        lengths = rollouts["tokens"].map(len).to_numpy()
        scores = np.full((len(rollouts), lengths.max()), np.nan)
        if run.kind == "rollouts":
            scorer = self.folds(layout).probes[fold] if probe is None else probe
            for row, replayed in enumerate(self._replay(rollouts, scorer, model)):
                scores[row, : len(replayed)] = replayed
        # A replay rounds otherwise than the capture did, and the verdict's scores are the stored.
        positions = [at for at in run.positions if 0 < at <= lengths.max()]
        if positions and (probe is None or run.kind != "rollouts"):
            stored = self._stored_scores(probe, layout, positions)[:, rollouts["hidden_row"]].T
            columns = np.array(positions) - 1
            scores[:, columns] = np.where(np.isnan(stored), scores[:, columns], stored)
        return pd.DataFrame(scores, index=rollouts.index)

    def _replay(self, rollouts: pd.DataFrame, probe: SavedProbe, given: Any) -> list[list[float]]:
        """Pass the prompt through the model once, and each rollout's reasoning after it."""
        from probekit.engine.scheduler import Job, run_jobs
        from probekit.sampling.chat_programs import each_token

        manifest = self.study.run.manifest
        site = manifest.settings.site
        if self._model[0] != (key := (given, site, probe.layers)):
            self._model = None, None  # Free the last one first.
            opened = open_model(manifest.model.to_json(), given, site=site, layers=probe.layers)
            probe.check_model(opened.info)
            self._model = key, opened
        model, prompt = self._model[1], rollouts["prompt_ids"].iloc[0]
        room = (model.info["context_length"] or np.inf) - len(prompt)
        reasonings = [
            ids[: int(min(len(tokens), room))]
            for ids, tokens in zip(rollouts["token_ids"], rollouts["tokens"], strict=True)
        ]
        # Equal reasonings are read once, so that rounding cannot tell them apart.
        distinct = list(dict.fromkeys(tuple(ids) for ids in reasonings if len(ids)))
        programs = [each_token(ids, Follower(probe).token, _STRIDE) for ids in distinct]
        job = Job(prompt, (), programs, max(map(len, reasonings)) + 1)
        scores = run_jobs(model, [job], _BATCH_ROWS, sampler=None)[1]
        replayed = dict(zip(distinct, scores, strict=True))
        return [replayed.get(tuple(ids), []) for ids in reasonings]


def _check_verdict(run: StoredRun, settings: AnalysisSettings) -> None:
    """Refuse a run whose `probe_best` is not what `fit_folds` gives."""
    members = list(settings.probes or ())
    if is_current(run):
        summary = summary_of(run.path)
        if summary["verdict_rule"] != VERDICT_RULE:
            raise InputError(
                f"The verdict of {run.path} is an earlier release's, whose probe was fitted at "
                "each position alone. Analyse the run again."
            )
        members = summary["probes"]
    if custom := [name for name in members if name not in POOLINGS]:
        raise InputError(
            f"The verdict's probe includes your monitor {custom[0]!r}, whose fits a run does not "
            f"keep. Analyse the run with probes={list(POOLINGS)}, or give a probe."
        )


def _is_demeaned(probe: SavedProbe | None) -> bool:
    return probe is None or probe.kind != "probe"


def _own_positions(probe: SavedProbe | None, study: Study) -> list[int]:
    """The stored positions that the probe was fitted at or, if there are none, all past 0."""
    if study.main_axis == "text":
        return study.run.positions
    written = [at for at in study.run.positions if at]
    if probe is None or probe.kind == f"probe_{BEST}":
        return written
    fitted = probe.alarm["positions"] if probe.alarm else [probe.training.get("position")]
    return [at for at in written if at in fitted] or written
