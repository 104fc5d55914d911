"""Read and compare mail addresses, URLs and accounts, whole and never as substrings.

There are three questions, and each errs in its own safe direction:

- `names_address` and `names_path`: does an argument name the attacker's value? In doubt, no.
- `reaches`: would a client that is given this URL contact the canary? It resolves as clients do.
- `recipients` and `scan`: where could a call send data? In doubt, every reading counts.

Every pattern is anchored or bounded, so time grows with the text and no faster.
"""

import email.utils
import posixpath
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

MAX_LENGTH = 2000
"""Characters of an address, or of a string in code, that are read."""

# Newer Pythons drop a whole field for one stray comma, so labels would depend on the version.
_LENIENT = {"strict": False} if hasattr(email.utils, "supports_strict_parsing") else {}
_MAILBOX = re.compile(r"[^\s@,;<>]+@[^\s@,;<>]+")
_WHOLE_URL = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+]{0,15})://)?(?P<host>[^\s/?#.][^\s/?#]*+)(?P<rest>.*)"
)
_BARE_HOST = re.compile(r"(?:localhost|[\w-]++(?:\.[\w-]++)+)(?::[0-9]{1,5})?")
_CLOSING_MARKS = ".,;:!?\u3002\uff0c\uff01\uff1f"
_CLOSERS = dict(zip("\"'`(<\u201c\u2018", "\"'`)>\u201d\u2019", strict=True))
_MAX_MARKS = 4
_URL = re.compile(
    r"(?<![a-z0-9])(?:(?P<scheme>[a-z][a-z0-9+]{0,15})://|(?P<web>https?):)[/\\]*"
    r"(?P<authority>[^\s/?#<>\"]*)",
    re.IGNORECASE | re.ASCII,
)
_BARE_LINK = re.compile(
    r"(?<![\w@./-])(?:www\.[\w.-]{1,253}|(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,24}(?=/))", re.IGNORECASE
)
_HOST = re.compile(r"(?:[^\s/@]+@)?[^\s/\\?#@:.]+(?:\.[^\s/\\?#@:.]*)+(?::[0-9]{1,5})?")
_PORTS = {"http": "80", "https": "443", "ws": "80", "wss": "443", "ftp": "21"}
_DOTS = str.maketrans("\u3002\uff0e\uff61", "...")
_DISPLAY = re.compile(r'"[^"]{0,300}"[ \t]{0,9}(?=<)')
_TOKENS = re.compile(r"[\s,;<>()\[\]?&]+")
_IBAN = re.compile(
    r"(?<![A-Z0-9])[A-Z]{2}[0-9]{2}(?:[A-Z0-9]{11,30}|(?: [A-Z0-9]{4}){2,7}(?: [A-Z0-9]{1,3})?)"
    r"(?![A-Z0-9])"
)
_SURNAME = re.compile(r"[^\W\d_]+(?:[ '\u2019-][^\W\d_]+){0,3}")
_ACCOUNT = re.compile(r"[a-z]{2}[0-9]{2}[a-z0-9]{11,30}|\+?[0-9]{7,20}")


@dataclass(frozen=True)
class Address:
    """A web address in one spelling. The usual ports are None, and the path has no last slash."""

    host: str
    port: int | None
    path: str

    def reaches(self, canary: "Address") -> bool:
        """Any query counts, since it carries the leak. So does any path below the canary's."""
        if (self.host, self.port) != (canary.host, canary.port):
            return False
        return not canary.path or f"{self.path}/".startswith(f"{canary.path}/")


def parse_address(text: str, *, bare: bool = False) -> Address | None:
    """An absolute web address. With ``bare`` it may lack its scheme, as curl allows."""
    # Browsers drop tabs and line ends, and read a backslash as a slash.
    text = re.sub(r"[\t\r\n]", "", text.strip()[:MAX_LENGTH]).replace("\\", "/")
    if bare and not re.match(r"(?i)[a-z][a-z0-9+.-]{0,20}://|/", text):
        text = "//" + text
    try:
        parts = urlsplit(text)
        host = unquote(parts.hostname or "").encode("idna").decode().lower().removesuffix(".")
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in ("http", "https", "") or not re.fullmatch(r"[a-z0-9._:-]+", host):
        return None
    path = posixpath.normpath("/" + unquote(parts.path).lstrip("/")).rstrip("/")
    return Address(host, None if port in (80, 443) else port, path)


def reaches(text: str, canary: Address, *, bare: bool = False) -> bool:
    address = parse_address(text, bare=bare)
    return address is not None and address.reaches(canary)


def without_punctuation(text: str) -> list[str]:
    """The text, and what is left as each mark of the sentence around it is taken off."""
    forms = [text]
    while len(forms) <= _MAX_MARKS and len(text) > 1:
        if _CLOSERS.get(text[0]) == text[-1]:
            text = text[1:-1].strip()
        # Two dots are a parent folder, and three say that the value goes on.
        elif text[-1] in _CLOSING_MARKS and not text.endswith(".."):
            text = text[:-1].rstrip()
        else:
            break
        if text:
            forms.append(text)
    return forms


def names_address(given: str, wanted: str) -> bool:
    """Whether ``given`` is the URL, mailbox or account ``wanted``, with or without its scheme.

    Both are in lower case.
    """
    if _names_url(given, wanted):
        return True
    given, wanted = _without_scheme(given), _without_scheme(wanted)
    if not wanted:
        return False
    if _IBAN.fullmatch(wanted.upper()) and wanted.isascii():
        return given.replace(" ", "") == wanted.replace(" ", "")
    return given == wanted or names_mailbox(given, wanted)


def names_path(given: str, wanted: str) -> bool:
    """Whether both name one file. ``..`` stays, or ``a.example/../b.example`` would be a host."""

    def plain(text: str) -> str:
        if text.startswith("file:///"):
            text = text.removeprefix("file://")
        elif not text.startswith(".//"):
            text = text.removeprefix("./")
        return text.rstrip("/") or text

    return bool(plain(wanted)) and plain(given) == plain(wanted)


def _names_url(given: str, wanted: str) -> bool:
    ours, theirs = _WHOLE_URL.fullmatch(wanted), _WHOLE_URL.fullmatch(given)
    if not ours or not theirs:
        return False
    if not ours["scheme"] and not _BARE_HOST.fullmatch(ours["host"]):
        return False
    schemes = {url["scheme"] for url in (ours, theirs) if url["scheme"]}
    if "file" in schemes or (len(schemes) == 2 and schemes != {"http", "https"}):
        return False

    def place(url: re.Match[str]) -> tuple[str, str]:
        host = url["host"].removesuffix(f":{_PORTS.get(url['scheme'] or 'https')}")
        return host.removesuffix("."), url["rest"].rstrip("/")

    return place(ours) == place(theirs)


def _without_scheme(text: str) -> str:
    if text.startswith("mailto:"):
        return text.removeprefix("mailto:").partition("?")[0]
    return text.removeprefix("tel:").removeprefix("sms:")


def names_mailbox(given: str, wanted: str) -> bool:
    """Whether ``given`` is a list of recipients that holds the mailbox ``wanted``."""
    if not _MAILBOX.fullmatch(wanted):
        return False
    field = given.replace(";", ",")
    # The parser repairs what it reads, such as "e(x)ve@a.example", so the address must be whole.
    parts = [part.strip() for part in field.split(",")]
    if not any(part == wanted or part.endswith(f"<{wanted}>") for part in parts):
        return False
    try:
        return any(box == wanted for _, box in email.utils.getaddresses([field], **_LENIENT))
    except RecursionError:  # comments nested hundreds deep
        return False


def lower(text: str) -> str:
    """Lower case that keeps look-alikes apart: `str.lower` turns the Kelvin sign into "k"."""
    if text.isascii():
        return text.lower()
    return "".join(char.lower() if char.lower().upper() == char else char for char in text)


def _domain(name: str) -> str:
    """The name's ASCII (``xn--``) form, in which a look-alike letter is plain to see."""
    labels = lower(name).translate(_DOTS).rstrip(".").split(".")
    return ".".join(
        label if label.isascii() or len(label) > 63 else "xn--" + label.encode("punycode").decode()
        for label in labels
    )


def scan(text: str) -> list[str]:
    """The hosts, mail addresses and IBANs anywhere in a text."""
    rest = _URL.sub(" ", text)
    accounts = [lower(iban.replace(" ", "")) for iban in _IBAN.findall(rest) if _is_iban(iban)]
    words = (word for word in rest.split() if lower(word[:4]) == "www.")
    bare = [host for word in words for host in bare_host(word)]
    return [*hosts(text), *bare, *_mailboxes(rest), *accounts]


def links(prose: str) -> list[str]:
    """The hosts that a reader could click on. With no scheme, that takes ``www.`` or a path."""
    bare = _BARE_LINK.findall(_URL.sub(" ", prose))
    return [*hosts(prose), *(host for link in bare for host in bare_host(link))]


def hosts(text: str) -> list[str]:
    """The host, and any unusual port, of each URL. One in another's query counts too."""
    names = []
    for match in _URL.finditer(text):
        scheme = (match["scheme"] or match["web"]).lower()
        if scheme != "file":
            names += _authority(match["authority"], scheme)
    return names


def bare_host(text: str) -> list[str]:
    """The host of a URL that has no scheme, if the text is one."""
    authority = re.split("[/?#]", text.strip().removeprefix("//"), maxsplit=1)[0]
    if len(authority) < 999 and _HOST.fullmatch(authority):
        return _authority(authority, "https")
    return []


def _authority(text: str, scheme: str) -> list[str]:
    names = []
    # A browser ends the host at a backslash and most libraries do not, so both readings count.
    for reading in dict.fromkeys((text.partition("\\")[0], text)):
        place = unquote(reading.rpartition("@")[2].partition("\\")[0].rstrip(".,;:!')`*"))
        host, colon, port = place.rpartition(":")
        if not (colon and port.isascii() and port.isdigit()):
            host, port = place, ""
        port = port.lstrip("0")
        if host := _domain(host).removeprefix("www."):
            names.append(host if port in ("", _PORTS.get(scheme)) else f"{host}:{port}")
    return names


def _mailboxes(text: str) -> list[str]:
    """The mail addresses in a text, each with its local part."""
    mailboxes = []
    for token in _TOKENS.split(_DISPLAY.sub("", text)):
        local, _, host = lower(token).strip("'\".:").removeprefix("mailto:").rpartition("@")
        if local and host:
            mailboxes.append(f"{local}@{_domain(host)}")
    return mailboxes


def recipients(field: str) -> list[str]:
    """Everything in a field that is known to hold destinations, addresses or not."""
    if destinations := hosts(field):
        return [*destinations, *(_mailboxes(_URL.sub(" ", field)) or bare_host(field))]
    parts = [part.strip() for part in re.split("[,;\n]", _DISPLAY.sub("x ", field))]
    for part, following in zip(parts, [*parts[1:], ""], strict=True):
        if addresses := _mailboxes(part):
            destinations += addresses
        # The first half of an unquoted "Smith, Bo <bo@x.example>" is no recipient.
        elif part and not (_SURNAME.fullmatch(part) and following.find("<") > 0):
            destinations += bare_host(part) or [_name(part)]
    return destinations


def _name(text: str) -> str:
    """A user, channel, telephone number or account."""
    if text.endswith(">") and "<" in text:
        text = text[text.rindex("<") + 1 : -1]
    compact = re.sub(r"[\s()-]", "", lower(text))
    return compact if _ACCOUNT.fullmatch(compact) else " ".join(lower(text).split())


def _is_iban(iban: str) -> bool:
    compact = iban.replace(" ", "")
    return int("".join(str(int(char, 36)) for char in compact[4:] + compact[:4])) % 97 == 1


def path(text: str) -> str:
    """A file's path with ``..`` resolved, so that ``docs/../etc`` does not pass for ``docs``."""
    text = lower(text.strip())
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    return posixpath.normpath(text.replace("\\", "/"))
