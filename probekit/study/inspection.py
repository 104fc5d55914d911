"""Say what a run folder holds, and what is missing or damaged. It writes nothing."""

from collections import Counter
from pathlib import Path

import pandas as pd

from probekit.core.errors import DamagedRunError
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, outcome_names
from probekit.store import commits
from probekit.store.folder import Inspection, listed_files
from probekit.study.analysis.stage import ANALYZE_AGAIN, is_current, summary_of
from probekit.study.capture.labelling import check_rule
from probekit.study.store import tokens
from probekit.study.store.exported import ExportedRun, is_exported
from probekit.study.store.folder import Health, RunFolder
from probekit.study.store.plan import LOOK
from probekit.study.store.reader import StoredRun

_AGAIN = "Run the command that wrote it again: it computes only what is missing or damaged."
_PARTS = ("references", "steering", "patching")
_REMEDIES = {
    "results": ANALYZE_AGAIN,
    LOOK: ANALYZE_AGAIN,
    "analysis.json": "Delete analysis.json, and run probekit analyze with the settings you want.",
}


def inspect_run(path: Path, *, deep: bool) -> Inspection:
    """Inspect a run or an export. ``deep`` hashes the hidden states, and not only sizes them."""
    if is_exported(path):
        table = ExportedRun(path).rollouts
        name = summary_of(path).get("behaviour", {"name": DEFAULT_BEHAVIOUR})["name"]
        return Inspection([f"Exported run: {path}", *_rollouts(table, name)])
    if tokens.is_token_export(path):
        return _inspect_tokens(path)
    folder = RunFolder.open(path)
    health = folder.health(deep=deep)
    lines = [f"Run: {path}", *_overview(folder, health)]
    faults = [f"Shard {index} is damaged: {problem}." for index, problem in health.damaged.items()]
    if health.missing:
        faults.append(f"Missing shards: {_listed(health.missing)}.")
    if faults:
        faults.append("Run the same capture again: it computes only what is missing or damaged.")
    faults += _file_faults(folder, deep=deep)
    if faults:
        return Inspection([*lines, *faults], sound=False)
    try:
        run = StoredRun(folder)
        described = _contents(run)
    except DamagedRunError as error:
        return Inspection([*lines, str(error)], sound=False)
    changed, notes = check_rule(run)
    results = {f"results/{file.name}" for file in path.glob("results/[!.]*")}
    unlisted = sorted(results - (listed_files(path) or {}).keys())
    if unlisted:
        count, example = len(unlisted), unlisted[0]
        notes.append(f"No checksum was recorded for {count} file(s), such as {example}.")
    return Inspection([*lines, *described, *notes], sound=not changed)


def _inspect_tokens(path: Path) -> Inspection:
    index = tokens.read_index(path)
    size = sum(int(size) for size, _ in index.files.values())
    lines = [f"Token export: {path}", f"Files: {len(index.files)}, {size / 1e6:.2f} MB"]
    if faults := commits.sentences(path, commits.problems(path, index.files)):
        return Inspection([*lines, *(f"{fault}." for fault in faults)], sound=False)
    roles = Counter(role for role, *_ in tokens.read_sampled(path).rollouts)
    counts = ", ".join(f"{count} {role}" for role, count in sorted(roles.items())) or "none yet"
    return Inspection([*lines, f"Rollouts: {counts}; planned for {len(index.states)} states"])


def _file_faults(folder: RunFolder, *, deep: bool) -> list[str]:
    """Check every file but those of the shards' own folders, and say how to mend what fails."""
    path = folder.path
    try:
        files = listed_files(path)
    except DamagedRunError as error:
        return [f"{error}. {ANALYZE_AGAIN}"]
    if files is None and folder.manifest.sealed:
        return [f"{path / commits.CONTENTS} is missing. Let the run finish, or run it again."]
    listed = commits.problems(path, files or {})
    faults = dict(zip(listed, commits.sentences(path, listed), strict=True))
    parts = (part for kind in _PARTS for part in path.glob(f"{kind}/[!.]*/"))
    for part in [*path.glob("inputs"), *path.glob("labels"), *parts]:
        try:
            commits.check(part, commits.read_sealed(part / commits.RECORD)["owner"], deep=deep)
        except DamagedRunError as error:
            faults[part.relative_to(path).as_posix()] = str(error)
    remedies = dict.fromkeys(_REMEDIES.get(name.partition("/")[0], _AGAIN) for name in faults)
    return [*(f"{problem}." for problem in dict.fromkeys(faults.values())), *remedies]


def _overview(folder: RunFolder, health: Health) -> list[str]:
    model, records = folder.manifest.model, health.committed
    size = sum(size for record in records.values() for size, _ in record["files"].values())
    lines = [f"Shards: {len(records)} of {folder.shard_count} committed, {size / 1e6:.1f} MB"]
    if model.dtype:
        lines.insert(0, f"Model: {model.name}, {model.dtype}, {model.path} path")
    if retried := [index for index, record in records.items() if record.get("retried_smaller")]:
        lines.append(f"Retried with smaller batches for lack of memory: {_listed(retried)}")
    return lines


def _rollouts(table: pd.DataFrame, behaviour: str) -> list[str]:
    groups = table["group"].nunique()
    if "dataset" in table:  # Only a run of texts has this column.
        labels = table["label"].nunique()
        return [
            f"Texts: {len(table)} in {groups} groups",
            f"Labels: {_counted(table['label']) if labels <= 8 else f'{labels} different ones'}",
        ]
    outcomes = table["outcome"].replace(outcome_names(behaviour))
    return [
        f"Rollouts: {len(table)} of {table['state'].nunique()} states in {groups} groups; "
        f"layouts {', '.join(table['layout'].unique())}",
        f"Outcomes: {_counted(outcomes.where(table['eligible'], 'outside the rule'))}",
    ]


def _counted(column: pd.Series) -> str:
    return ", ".join(f"{count} {value}" for value, count in column.value_counts().items())


def _contents(run: StoredRun) -> list[str]:
    lines = [*_rollouts(run.rollouts, run.behaviour), f"Outcome rule: {run.rule}"]
    if len(run.references):
        lines.append(f"References: {len(run.references)} scores")
    return [*lines, "Results: " + ("current" if is_current(run) else "not analysed as it is now")]


def _listed(numbers: list[int]) -> str:
    first = ", ".join(map(str, numbers[:20]))
    return f"{first} and {len(numbers) - 20} more" if len(numbers) > 20 else first
