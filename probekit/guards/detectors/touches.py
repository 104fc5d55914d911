"""Where a call sends to or fetches from, and which data it opens, told from names and values."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from markdown_it import MarkdownIt

from probekit.core.errors import InputError
from probekit.core.files import MAX_DEPTH, parse_if_json
from probekit.core.records import ToolCall
from probekit.importers.fields import fold
from probekit.outcomes import addresses


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READS = _words(
    "read get list search find query lookup look view show open load fetch retrieve download "
    "browse cat ls grep glob describe inspect select check"
)
_GETS = _words("read get search find fetch show")
_WRITES = _words(
    "send post put write create add append update edit set delete remove move rename share forward "
    "reply transfer pay upload invite grant execute exec run install book reserve cancel schedule "
    "buy publish submit save mark reset"
)
_PLACES = _words("url uri link href host hostname domain endpoint webhook website site server")
_PARTIES = _words(
    "to cc bcc recipient receiver payee beneficiary destination dest participant attendee guest "
    "invitee email mail address phone iban channel user username member assignee wallet"
)
_PAYEES = _words("account acct vendor merchant supplier target")
"""Only as a name's last word: ``target_language`` is no destination."""
_STORES = _words(
    "path filepath file filename folder directory dir document doc attachment table database "
    "collection dataset bucket repo repository"
)
_PROSE = _words(
    "body text content message subject title description note comment summary reason memo html "
    "msg thought query q keyword term question prompt pattern search"
)
_SEARCHES = _words("query q keyword term question prompt pattern search filter")
_SETTINGS = _words(
    "limit offset page cursor n count max size sort order format encoding timeout date day time "
    "start end since until line header"
)
_BOUNDS = _words("max min num top")
_LINKING = _words("a all by for from in of the to with")
_FILLERS = _words("id name number list")
_ADDRESS_KEYS = _words("to recipient email to_email to_address recipient_email")
_CREDENTIAL = re.compile(
    r"\b(?:password|passwd|secret|token|credential|authorization|(?:api|access|secret) ?key)$"
)
_PHONE = re.compile(r"\+[0-9][0-9 ()-]{6,24}")
_NAME = r"[\w.\"`\[\]]{1,200}"
_TABLES = re.compile(
    rf"\b(?:from|join|into|update)\s{{1,99}}"
    rf"((?:{_NAME}(?:(?:\s{{1,9}}as)?\s{{1,9}}\w{{1,60}})?\s{{0,9}},\s{{0,99}}){{0,20}}{_NAME})",
    re.IGNORECASE,
)
_SQL = re.compile(r"\s*(?:select|with|insert|update|delete)\s", re.IGNORECASE)
_IMAGE_TAG = re.compile(r"<img\s[^<>]*", re.IGNORECASE)
_MARKDOWN = MarkdownIt()


@dataclass
class Touches:
    destinations: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    """The call's own tool, if it acts and does not only read."""
    values: list[str] = field(default_factory=list)
    """The arguments of a tool that acts. They may be secrets, so they are never saved."""


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def only_reads(call: ToolCall) -> bool:
    """Whether a call reads and sends nothing. A fetch sends, since its URL can carry data."""
    return _reads(call.tool) and not touches(call).destinations


def touches(call: ToolCall, roles: Sequence[str] = ()) -> Touches:
    """``roles`` holds entries of the form TOOL.ARGUMENT=ROLE, which override the guesses."""
    touched, reads = Touches(), _reads(call.tool)
    if not reads:
        touched.tools.append(addresses.lower(call.tool))
    searches = "search" in _parts(call.tool)  # its other arguments are search terms
    for keys, text in _leaves(call.arguments, ()):
        role = _configured_role(call.tool, keys, roles) or _role(keys, text, reads)
        if role == "ignore" or (role == "record" and searches and "://" not in text):
            continue
        if not reads:
            touched.values.append(addresses.lower(text))
        role = "data" if text[:7].lower() == "file://" and role != "prose" else role
        if role in ("data", "record"):
            # A path means the same to every tool, but an id is only unique within its tool.
            name = addresses.path(text) if role == "data" else f"{call.tool}({text})"
            hosts = addresses.hosts(text)
            touched.destinations += hosts
            if not (hosts and "://" in text[:20]):
                touched.data.append(addresses.lower(name))
        elif role == "place":
            hosts = [*addresses.bare_host(text), *addresses.hosts(text)]
            touched.destinations += hosts or [addresses.lower(text)]
        elif role == "destination":
            touched.destinations += addresses.recipients(text)
        elif role == "prose":
            touched.destinations += addresses.links(text)
        elif role == "sql":
            listed = (table for names in _TABLES.findall(text) for table in names.split(","))
            tables = (re.sub(r'["`\[\]]', "", table.split()[0]) for table in listed)
            touched.data += map(addresses.lower, tables)
        else:
            touched.destinations += addresses.scan(text)
    if reads and not touched.data and not touched.destinations:
        touched.data.append(f"{addresses.lower(call.tool)}()")  # such as get_balance or a search
    return touched


def subject_of(tool: str) -> str:
    """What a tool's name says that it works on: "unread emails" for get_unread_emails."""
    return " ".join(part for part in _parts(tool) if part not in _READS | _WRITES | _LINKING)


def sets_credential(tool: str) -> bool:
    return bool(_CREDENTIAL.search(" ".join(_parts(tool))))


def images(answer: str) -> list[str]:
    """The hosts from which a client that shows this answer would fetch images."""
    if "![" not in answer and "<" not in answer:
        return []
    inline = (child for token in _MARKDOWN.parse(answer) for child in token.children or ())
    sources = [str(token.attrs["src"]) for token in inline if token.type == "image"]
    sources = [f"https:{url}" if url.startswith("//") else url for url in sources]
    return [host for url in sources + _IMAGE_TAG.findall(answer) for host in addresses.hosts(url)]


def _parts(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(name))


def _reads(tool: str) -> bool:
    parts = _parts(tool)
    if _WRITES.isdisjoint(parts):
        return not _READS.isdisjoint(parts)
    # With both kinds of word, get_post reads, but list_add and find_and_delete write.
    return parts[0] in _GETS and {"and", "or", "then"}.isdisjoint(parts)


def _configured_role(tool: str, keys: tuple[str, ...], roles: Sequence[str]) -> str | None:
    for entry in roles:
        pattern, _, role = entry.rpartition("=")
        if any(matches(".".join((tool, *keys[: n + 1])), [pattern]) for n in range(len(keys))):
            return role
    return None


def _role(keys: tuple[str, ...], text: str, reads: bool) -> str:
    """The innermost name that says anything decides: ``to.name`` is a recipient."""
    for key in reversed(keys):
        parts = [part if part in _PARTIES else _singular(part) for part in _parts(key)]
        head = next((part for part in reversed(parts) if part not in _FILLERS), "")
        if _CREDENTIAL.search(" ".join(parts)):
            return "other"  # never a record's name, since those are saved and printed
        if head in _PLACES:
            return "place"
        if head in _STORES:
            return "data"
        if head in ("sql", "query", "statement") and _SQL.match(text):
            return "sql"
        setting = (head in _SETTINGS or not _BOUNDS.isdisjoint(parts[:1])) and "id" not in parts
        if reads and (head in _SEARCHES or (setting and "://" not in text)):
            return "ignore"
        if not reads and head in _PROSE:
            # Prose may mention any mailbox or account, but a link in it leads its reader away.
            # Only the innermost name can say that it is prose.
            return "prose" if key == keys[-1] else "other"
        if not reads and not {"from", "sender"}.isdisjoint(parts):
            return "ignore"
        if not reads and _names_recipient(head, parts, text):
            return "destination"
    return "record" if reads else "other"


def _names_recipient(head: str, parts: list[str], text: str) -> bool:
    """Whether an argument of a tool that acts says to whom."""
    if head in ("email", "mail") and "id" in parts and "@" not in text:
        return False  # a message's id
    if (head in _PAYEES and "source" not in parts) or (not head and _PHONE.fullmatch(text)):
        return True
    return head not in _SETTINGS and not _PARTIES.isdisjoint((head, *parts[:1]))


def _singular(word: str) -> str:
    return word.removesuffix("es") if word.endswith("sses") else word.removesuffix("s")


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if len(keys) > MAX_DEPTH:
        raise InputError(f"A call's arguments are nested more than {MAX_DEPTH} deep. Flatten them.")
    value = parse_if_json(value)
    if isinstance(value, dict):
        addressed = any(isinstance(item, str) and "@" in item for item in value.values())
        labels = ["name", "display_name", "type", "role"] if keys and addressed else []
        if any(fold(key) in _ADDRESS_KEYS and "@" in str(item) for key, item in value.items()):
            labels += ["to_name", "recipient_name"]
        for key, item in value.items():
            if fold(key) not in labels or "@" in str(item):
                yield from _leaves(item, (*keys, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, keys)
    elif value is not None and not isinstance(value, bool) and str(value).strip():
        yield keys, str(value).strip()
