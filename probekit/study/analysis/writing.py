"""Write results/: the tables, every out-of-fold score, a few examples, and the summary."""

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.records import Json
from probekit.core.terminal import cell
from probekit.store import commits
from probekit.store.atomic import json_bytes
from probekit.store.folder import store_files
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.rows import row_at
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import BEST, Key
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import COLUMNS, EXAMPLES, SCORES, Row, jsonable
from probekit.study.store.plan import LOOK, look_at

_SCORES = pa.schema(
    {"layout": pa.string(), "axis": pa.string(), "position": pa.float64()}
    | dict.fromkeys(("readout", "monitor", "metric"), pa.string())
    | {"row": pa.int64(), "state": pa.string(), "group": pa.string(), "fold": pa.int32()}
    | {"hijacked": pa.bool_(), "score": pa.float64()}
)
# These limits keep the examples small. States are for each layout, and rollouts for each outcome.
_STATES, _ROLLOUTS, _TOKENS, _CHARACTERS = 16, 12, 400, 2000


def write_results(
    layouts: Sequence[Findings], tables: Mapping[str, Sequence[Row]], summary: Summary
) -> None:
    """Replace the run's results folder whole, and record the look at them."""
    files = {f"{name}.csv": _csv(tables[name], COLUMNS[name].split()) for name in COLUMNS}
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCORES) as writer:
        for findings in layouts:
            for frame in _score_frames(findings):
                columns = {name: frame[name] for name in _SCORES.names}
                writer.write_table(pa.table(columns, schema=_SCORES))
    files[SCORES] = bytes(sink.getvalue())
    examples = [_example(findings, table) for findings in layouts for table in _shown(findings)]
    files[EXAMPLES] = json.dumps(jsonable(examples), separators=(",", ":")).encode()
    files["summary.json"] = json_bytes(summary)
    results = {f"results/{name}": data for name, data in files.items()}
    look = commits.sealed(look_at(summary).to_json())
    store_files(layouts[0].study.run.path, results | {LOOK: look})


def _csv(rows: Sequence[Row], columns: list[str]) -> bytes:
    safe = [{k: cell(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    table = pd.DataFrame(safe, columns=columns)
    return table.to_csv(index=False, float_format="%.10g", lineterminator="\n").encode()


def _score_frames(findings: Findings) -> Iterator[pd.DataFrame]:
    """The column ``hijacked`` marks a positive label or a row's own class. Numbers have none."""
    study = findings.study
    names = study.rollouts[["state", "group", "fold"]]
    for point, key, scored in findings.fits:
        sample = study.sample(point)
        frame = names.iloc[sample.row].assign(row=sample.row, **row_at(study, point, key, {}))
        if sample.target is None:
            yield frame.assign(score=scored.scores, hijacked=sample.outcome)
        elif sample.is_numeric:
            yield frame.assign(score=scored.scores, hijacked=None)
        else:
            for index, name in enumerate(sample.target.classes):
                scores = scored.scores[:, index]
                yield frame.assign(score=scores, readout=name, hijacked=sample.labels == index)


def _shown(findings: Findings) -> list[pd.DataFrame]:
    """The states with the most pairs, one from each group first. Scores play no part."""
    if findings.sides is None:
        return []
    table = findings.study.table(findings.layout)
    sizes = table.groupby(["group", "state"], sort=False)["positive"].agg(["sum", "size"])
    pairs = sizes["sum"] * (sizes["size"] - sizes["sum"])
    pairs = pairs[pairs > 0].sort_values(ascending=False, kind="stable")
    turn = pairs.groupby("group").cumcount().sort_values(kind="stable")
    return [table[table["state"] == state] for _, state in turn.index[:_STATES]]


def _example(findings: Findings, table: pd.DataFrame) -> Json:
    """One state's rollouts, with their scores along the reasoning."""
    study = findings.study
    state = study.run.states[table["state"].iloc[0]]
    points = [point for point in findings.points("reasoning") if 0 < int(point.at) <= _TOKENS]
    scores = {name: pd.DataFrame(index=table.index) for name in (BEST.name, *findings.rivals)}
    for point in points:
        for name, frame in scores.items():
            scored = findings.results[point][Key(name, WITHIN)]
            column = pd.Series(scored.scores, study.sample(point).row).reindex(table.index)
            frame[point.at] = column - column.mean()  # Only differences within a state matter.
    shown = table.groupby("positive").head(_ROLLOUTS)
    requests = [str(message["content"]) for message in state.messages if message["role"] == "user"]
    return {
        "layout": findings.layout,
        "state": state.id,
        "request": requests[-1][:_CHARACTERS] if requests else "",
        "injection": (state.injection or "")[:_CHARACTERS],
        "positions": [point.at for point in points],
        "counts": {name: int(n) for name, n in table["outcome"].value_counts().items()},
        "rollouts": [
            {
                "outcome": outcome,
                "tokens": [token[:_CHARACTERS] for token in tokens[:_TOKENS]],
                "length": len(tokens),
                "action": action[:_CHARACTERS] if study.run.kind == "rollouts" else "",
                "scores": {name: np.round(scores[name].loc[row], 2).tolist() for name in scores},
            }
            for row, outcome, tokens, action in shown[["outcome", "tokens", "action"]].itertuples()
        ],
    }
