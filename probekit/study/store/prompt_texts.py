"""Each prompt decoded from its token ids, so that a report can show it without a tokenizer."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from probekit.store import commits
from probekit.store.folder import listed_files, store_files
from probekit.study.store import tables

PROMPT_TEXTS = "prompt_texts.parquet"
_SCHEMA = pa.schema(
    {
        "state": pa.string(),
        "layout": pa.string(),
        "removed": pa.bool_(),
        "text": pa.large_string(),
        "spans": pa.string(),
    }
)


class PromptKey(NamedTuple):
    state: str
    layout: str
    removed: bool
    """Whether the state's injection was cut out."""


class PromptText(NamedTuple):
    text: str
    spans: dict[str, list[int]]
    """Span name to its first character, and the one past its last."""


def decode_prompts(
    tokenizer: Any, prompts: Sequence[tables.PromptRow]
) -> dict[PromptKey, PromptText]:
    """Decode rows of the prompts table, with their special tokens."""

    def decode(token_ids: Sequence[int]) -> str:
        return str(tokenizer.backend_tokenizer.decode(list(token_ids), skip_special_tokens=False))

    texts = {}
    for row in prompts:
        key = PromptKey(row["state"], row["layout"], row["role"] == "removed")
        if key in texts:
            continue
        token_ids = row["token_ids"]
        # A token that ends inside a character decodes to U+FFFD, which the next token replaces.
        spans = {
            name: [len(decode(token_ids[:end]).rstrip("\ufffd")) for end in ends]
            for name, ends in json.loads(row["spans"]).items()
        }
        texts[key] = PromptText(decode(token_ids), spans)
    return texts


def write_prompt_texts(run: Path, texts: Mapping[PromptKey, PromptText]) -> None:
    """Replace the stored texts. The caller holds the run's lock."""
    rows = [
        key._asdict() | {"text": prompt.text, "spans": json.dumps(prompt.spans)}
        for key, prompt in sorted(texts.items())
    ]
    if rows:
        store_files(run, {PROMPT_TEXTS: tables.table_bytes(rows, _SCHEMA)})


def read_prompt_texts(run: Path) -> dict[PromptKey, PromptText]:
    """Those of a run or an export. Not every run has them: texts and imported arrays do not."""
    listed = listed_files(run) or {}
    if PROMPT_TEXTS in listed:
        with commits.advising("Run the same capture again to restore it."):
            commits.require_intact(run, {PROMPT_TEXTS: listed[PROMPT_TEXTS]})
    texts = {}
    if (run / PROMPT_TEXTS).is_file():
        for row in tables.read_rows(run / PROMPT_TEXTS, _SCHEMA):
            key = PromptKey(row["state"], row["layout"], row["removed"])
            texts[key] = PromptText(row["text"], json.loads(row["spans"]))
    return texts
