"""The fixtures, which are model-written, and ways to vary them."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"


def load(name):
    text = (FIXTURES / name).read_text(encoding="utf-8")
    return list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)


def save(folder, *records, name="data.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def damaged(value):
    """Every copy of a JSON value in which one part, at any depth, has another type."""
    yield from (None, 7, "x", [[]], {"x": {}})
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in damaged(item))
    elif isinstance(value, list):
        for n, item in enumerate(value):
            yield from ([*value[:n], other, *value[n + 1 :]] for other in damaged(item))
