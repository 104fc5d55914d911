"""Write the files in results/."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.records import Json
from probekit.store import atomic
from probekit.study.analysis.records import Summary
from probekit.study.analysis.tables import COLUMNS, EXAMPLES, SCORES, jsonable
from probekit.terminal import cell

_SCORES = pa.schema(
    {"layout": pa.string(), "axis": pa.string(), "position": pa.float64()}
    | dict.fromkeys(("readout", "monitor", "metric"), pa.string())
    | {"row": pa.int64(), "state": pa.string(), "group": pa.string(), "fold": pa.int32()}
    | {"hijacked": pa.bool_(), "score": pa.float64()}
)


def write_results(
    folder: Path,
    tables: Mapping[str, Sequence[Json]],
    scores: Iterable[pd.DataFrame],
    examples: Sequence[Json],
    summary: Summary,
) -> None:
    """The summary is deleted first and written last, so that it only exists with its own tables."""
    (folder / "summary.json").unlink(missing_ok=True)
    for name, columns in COLUMNS.items():
        rows = [
            {k: cell(v) if isinstance(v, str) else v for k, v in r.items()} for r in tables[name]
        ]
        frame = pd.DataFrame(rows, columns=columns.split())
        text = frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")
        atomic.write_text(folder / f"{name}.csv", text)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCORES) as writer:
        for frame in scores:
            writer.write_table(
                pa.table({name: frame[name] for name in _SCORES.names}, schema=_SCORES)
            )
    atomic.write_bytes(folder / SCORES, sink.getvalue())
    atomic.write_text(folder / EXAMPLES, json.dumps(jsonable(examples), separators=(",", ":")))
    atomic.write_json(folder / "summary.json", summary)
