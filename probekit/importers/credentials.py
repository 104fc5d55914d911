"""Take credentials out of a log's metadata, which is stored and exported with every run."""

import json
import re
from typing import Any

from probekit.core.files import parse_if_json
from probekit.importers.fields import fold

_NAME = re.compile(
    r"(?:^|[_.])(?:(?:api|access|secret|private|subscription|account|virtual|openai)_?key(?:_id)?s?"
    r"|authorization|auth|bearer|jwt|headers?|cookies?|credentials?|password|passwd|secrets?"
    r"|(?<![be]os_)(?<!pad_)(?<!stop_)token)$"
)
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s@]+@|(?<=[?&])(?:[\w-]*(?:key|token|secret|password)|sig)=[^&\s]+"
    r"|\bBearer [\w.~+/=-]{8,}|\b(?:sk-|hf_)[\w-]{20,}",
    re.IGNORECASE,
)


def without_credentials(value: Any) -> Any:
    """A copy without the entries whose names say that they are secret, at any depth."""
    if isinstance(value, dict):
        return {
            key: without_credentials(item)
            for key, item in value.items()
            if not _is_secret(key) and not _names_a_secret(item)
        }
    if isinstance(value, list):
        return [without_credentials(item) for item in value if not _names_a_secret(item)]
    if not isinstance(value, str):
        return value
    parsed = parse_if_json(value)
    if isinstance(parsed, dict | list):  # Tracing services keep nested values as JSON text.
        cleaned = without_credentials(parsed)
        return value if cleaned == parsed else json.dumps(cleaned, ensure_ascii=False)
    return _IN_TEXT.sub("", value)


def _is_secret(name: Any) -> bool:
    return isinstance(name, str) and bool(_NAME.search(fold(name)))


def _names_a_secret(entry: Any) -> bool:
    """Whether it is a pair of such a name and a value, as in lists of headers or attributes."""
    if isinstance(entry, list):
        return len(entry) == 2 and _is_secret(entry[0])
    named = isinstance(entry, dict) and "value" in entry
    return named and _is_secret(entry.get("name") or entry.get("key"))
