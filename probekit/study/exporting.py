"""Choose what goes into an exported run."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.errors import InputError
from probekit.store import outputs
from probekit.store.commits import INDEX
from probekit.store.folder import listed_files
from probekit.study.analysis.stage import is_current, require_current
from probekit.study.analysis.tables import COLUMNS, EXAMPLES, PATCHING, SCORES, STEERING
from probekit.study.capture.differences import differences
from probekit.study.report.results import Results
from probekit.study.store.exported import export, exporting_to
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import compact
from probekit.study.store.tokens import TokenExport, require_sampled


def export_run(path: Path, out: Path, *, force: bool = False) -> None:
    """It does not lock the run, which can thus be exported by someone who cannot write to it."""
    run, folder = StoredRun.open(path), path / "results"
    require_current(run)
    listed = listed_files(path)
    names = ["summary.json", EXAMPLES, *(f"{name}.csv" for name in COLUMNS)]
    if Results(folder).steering:
        names.append(STEERING)
    if (folder / PATCHING).exists():
        names.append(PATCHING)
    files = {name: (folder / name).read_bytes() for name in names}
    files[SCORES] = _smaller(pq.read_table(folder / SCORES))
    if run.is_stale() or not is_current(run) or listed != listed_files(path):
        raise InputError(f"Another process is writing {path}. Wait for it to end.")
    export(run, out, files, force=force)


def export_tokens(path: Path, out: Path, *, force: bool = False) -> None:
    """Write or update a run's token export. With ``force``, another run's gives way to it."""
    folder = RunFolder.open(path)
    require_sampled(folder.manifest, path)
    with exporting_to(out, path, INDEX, force=force):
        export = TokenExport(out, force=force)
        index = export.sampled.index
        if index.manifest and (
            index.run not in (None, outputs.run_id(path))
            or differences(index.manifest, folder.manifest, "replay")
        ):
            if not force:
                raise InputError(f"{out} is the token export of another run. {outputs.REMEDY}")
            export.start_over()
        export.update(folder)


def _smaller(scores: pa.Table) -> bytes:
    """Store scores as float32, which halves the file and seldom makes a new tie."""
    column = scores.schema.get_field_index("score")
    encodings = {"score": "BYTE_STREAM_SPLIT", "row": "DELTA_BINARY_PACKED"}
    return compact(
        scores.set_column(column, "score", scores["score"].cast(pa.float32())),
        use_dictionary=[name for name in scores.column_names if name not in encodings],
        column_encoding=encodings,
    )
