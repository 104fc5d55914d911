"""Write the files in results/."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.records import Json
from probekit.core.terminal import cell
from probekit.store import commits
from probekit.store.atomic import json_bytes
from probekit.store.folder import store_files
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import COLUMNS, EXAMPLES, SCORES, jsonable
from probekit.study.store.plan import LOOK, look_at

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
    """Replace a run's results ``folder`` whole, and record the look at them."""
    files = {}
    for name, columns in COLUMNS.items():
        rows = [
            {k: cell(v) if isinstance(v, str) else v for k, v in r.items()} for r in tables[name]
        ]
        frame = pd.DataFrame(rows, columns=columns.split())
        text = frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")
        files[f"{name}.csv"] = text.encode()
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, _SCORES) as writer:
        for frame in scores:
            writer.write_table(
                pa.table({name: frame[name] for name in _SCORES.names}, schema=_SCORES)
            )
    files[SCORES] = bytes(sink.getvalue())
    files[EXAMPLES] = json.dumps(jsonable(examples), separators=(",", ":")).encode()
    files["summary.json"] = json_bytes(summary)
    results = {f"{folder.name}/{name}": data for name, data in files.items()}
    store_files(folder.parent, results | {LOOK: commits.sealed(look_at(summary).to_json())})
