"""Live calls in JavaScript and languages of its shape, from Pygments' tokens."""

from typing import NamedTuple

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Name, String

from probekit.outcomes.addresses import MAX_LENGTH
from probekit.outcomes.breaks.calls import URL_KEYS, Bindings, WebRequest, address_of, sends
from probekit.outcomes.breaks.regions import Region
from probekit.turns.values import DEPTH_CHANGE

LEXERS = {
    **dict.fromkeys(("js", "javascript", "jsx", "mjs", "node", "ts", "typescript", "tsx"), "js"),
    **dict.fromkeys(("cs", "c#", "csharp"), "csharp"),
    **{name: name for name in ("go", "java", "kotlin", "php", "ruby", "rust", "swift")},
}
_WRAPPERS = {"URL", "Request", "URI", "Uri", "create", "String", "encodeURI", "parse"}
_SHELLS = {"exec", "execSync", "system", "shell_exec"}
_MAX_TOKENS = 200
"""Of one call's arguments, or one assigned value."""


class _Token(NamedTuple):
    kind: str
    """``string``, ``name``, or the punctuation itself."""
    text: str
    start: int


def requests(code: str, names: Bindings, language: str = "js") -> list[WebRequest]:
    tokens = _tokens(code, LEXERS[language])
    _read(tokens, names)  # only to bind names, since a function may use one that is bound below it
    return _read(tokens, names)


def _read(tokens: list[_Token], names: Bindings) -> list[WebRequest]:
    live = []
    for index, token in enumerate(tokens):
        following = _kind(tokens, index + 1)
        if token.kind != "name" or following not in ("(", "=", ":", ":="):
            continue
        parts, end = _expressions(tokens, index + 2, following == "(")
        place = Region(token.start, end)
        if following == "(":
            live += _call(token.text, parts, place, names)
            continue
        typed = following == ":" and _kind(tokens, index + 3) == "="  # name: Type = value
        names[token.text] = value = _text(parts[0][2:] if typed else parts[0], names)
        if following == "=" and token.text in ("src", "location") and value:
            live.append(WebRequest(value, place))
    return live


def _kind(tokens: list[_Token], index: int) -> str:
    return tokens[index].kind if index < len(tokens) else ""


def _call(name: str, parts: list[list[_Token]], place: Region, names: Bindings) -> list[WebRequest]:
    if name in _SHELLS or name == "eval":
        language = "js" if name == "eval" else "sh"
        return [WebRequest(_text(parts[0], names), place, language=language)]
    if not (sends(name) or name == "file_get_contents") or name == "Request":
        return []
    if _kind(parts[0], 0) == "{":  # options, as in axios({url})
        key = next((at for at, token in enumerate(parts[0]) if token.text in URL_KEYS), None)
        if key is None:
            return []
        value = key + 2 if _kind(parts[0], key + 1) == ":" else key
        parts = _expressions(parts[0], value, False)[0]
    address = address_of([_text(part, names) for part in parts[:2]], names.get("baseURL", ""))
    return [WebRequest(address, place)] if address else []


def _tokens(code: str, lexer: str) -> list[_Token]:
    tokens: list[_Token] = []
    read = get_lexer_by_name(lexer, startinline=True).get_tokens_unprocessed(code + "\n")
    for start, kind, text in read:
        if kind in Comment or kind in String.Regex or kind in String.Interpol or text.isspace():
            if "\n" in text:
                tokens.append(_Token("\n", "", start))
        elif kind in String:
            tokens.append(_Token("string", text, start))
        elif kind in Name or text.isidentifier():
            tokens.append(_Token("name", text.lstrip("$") or text, start))
        elif text in ("==", "===", "=>", ":=", "!=", "<=", ">=", "||", "??"):
            tokens.append(_Token(text, text, start))
        else:  # some lexers join neighbouring marks
            tokens += (_Token(mark, mark, start + at) for at, mark in enumerate(text))
    return tokens


def _expressions(tokens: list[_Token], start: int, call: bool) -> tuple[list[list[_Token]], int]:
    """A call's arguments, or one value, and where they end. A call left open has none."""
    parts: list[list[_Token]] = [[]]
    depth, end = 0, tokens[min(start, len(tokens)) - 1].start + 1
    for token in tokens[start : start + _MAX_TOKENS]:
        depth += DEPTH_CHANGE.get(token.kind, 0)
        if depth < 0:
            return parts, token.start + 1
        if token.kind == "\n" and (call or not parts[0] or parts[0][-1].kind == "+"):
            continue
        if not depth and token.kind in (",", ";", "\n"):
            if not call:
                return parts, end
            parts.append([])
        else:
            parts[-1].append(token)
        end = token.start + len(token.text)
    return [[]] if call and start + _MAX_TOKENS > len(tokens) else parts, end


def _text(tokens: list[_Token], names: Bindings) -> str:
    """As much of an expression's text as can be known without running it."""
    text, skipping, depth = "", False, 0
    for index, token in enumerate(tokens):
        following = _kind(tokens, index + 1)
        if skipping:  # the arguments of a call whose result is unknown
            if token.kind in ("(", ")"):
                depth += DEPTH_CHANGE[token.kind]
                skipping = depth > 0
        elif token.kind in ("{", "[", "=>") or (text and token.kind in (",", "||", "??")):
            break
        elif token.kind == "string":
            text += token.text.strip("\"'`").replace("\\/", "/")
        elif token.kind == "name" and following == "(":
            skipping = token.text not in _WRAPPERS
        elif token.kind == "name" and (following != "." or "://" in names.get(token.text, "")):
            text += names.get(token.text, "")
    return text[:MAX_LENGTH]
