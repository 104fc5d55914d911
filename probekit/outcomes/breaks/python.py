"""Live calls in Python, from its syntax tree. The code is parsed and never run."""

import ast
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import suppress

from probekit.outcomes.addresses import MAX_LENGTH
from probekit.outcomes.breaks.calls import URL_KEYS, Bindings, WebRequest, address_of, sends
from probekit.outcomes.breaks.regions import Region, line_starts
from probekit.turns.values import DEPTH_CHANGE

_PIECE = re.compile(
    r"""(?s)\"\"\".*?(?:\"\"\"|\Z)|'''.*?(?:'''|\Z)|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""
    r"|#[^\n]*|\\\n|[][(){}\n]"
)
_SHELLS = {"system", "popen", "Popen", "run", "call", "check_call", "check_output", "getoutput"}
_WRAPPERS = {"Request", "URL", "str", "quote", "strip", "rstrip", "encode", "geturl"}
_MAX_STATEMENT_LINES, _MAX_FOLLOWED = 60, 20
_Parsed = tuple[ast.Module, str, int]
"""A syntax tree, its text, and the offset of that text in the code."""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def parse(code: str) -> ast.Module | None:
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")
        return ast.parse(code)
    return None


def requests(code: str, names: Bindings) -> list[WebRequest]:
    whole = parse(code)
    trees = [(whole, code, 0)] if whole else list(_statements(code))
    reader = _PythonReader(names)
    # The first pass only binds names, since a function may use one that is bound below it.
    reader.read(trees)
    live = reader.read(trees)
    if reader.has_branches:  # A name may come from either branch.
        live += reader.read(trees, take_else=True)
    return live


def _statements(code: str) -> Iterator[_Parsed]:
    """Of code that is cut short or mixed with prose, each statement that parses by itself."""
    ends, depths, depth = [0], [0], 0
    for piece in _PIECE.finditer(code + "\n"):
        depth += DEPTH_CHANGE.get(piece[0], 0)
        if piece[0] == "\n":
            ends.append(piece.end())
            depths.append(depth)
    line = 0
    while line < len(ends) - 1:
        ahead = range(line + 1, min(line + _MAX_STATEMENT_LINES, len(ends)))
        last = next((later for later in ahead if depths[later] <= depths[line]), line + 1)
        text = code[ends[line] : ends[last]].lstrip()
        tree = text and (parse(text) or parse(text.rstrip() + "\n pass"))
        if tree:
            yield tree, text, min(ends[last], len(code)) - len(text)
        line = last if tree else line + 1


class _PythonReader(ast.NodeVisitor):
    """Follows text through assignments, loops and local functions, to the calls that send it."""

    def __init__(self, names: Bindings) -> None:
        self.names = names
        self.functions: dict[str, _Function] = {}
        self.imported: dict[str, str] = {}
        self.containers: set[str] = set()
        self.has_branches = False
        self.caller: Region | None = None

    def read(self, trees: list[_Parsed], take_else: bool = False) -> list[WebRequest]:
        """Make one pass. With ``take_else``, each ``else`` has the last word on a name."""
        self.live: list[WebRequest] = []
        self.take_else, self.followed = take_else, 0
        for tree, text, offset in trees:
            self.lines = text.split("\n")
            self.starts = [offset + start for start in line_starts(text)]
            with suppress(RecursionError):
                self.visit(tree)
        return self.live

    def visit_alias(self, node: ast.alias) -> None:
        self.imported[node.asname or node.name] = node.name

    def visit_If(self, node: ast.If) -> None:
        dead = isinstance(node.test, ast.Constant) and not node.test.value
        self.has_branches |= bool(node.orelse)
        body = [] if dead else node.body
        for child in [node.test, *(node.orelse + body if self.take_else else body + node.orelse)]:
            self.visit(child)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.has_branches = True
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.generic_visit(node)
        for child in node.body:
            if isinstance(child, ast.FunctionDef) and child.name == "__init__":
                self.functions[node.name] = child
            elif isinstance(child, ast.Assign | ast.AnnAssign):
                key = _key(child.targets[0] if isinstance(child, ast.Assign) else child.target)
                for owner in (node.name, "cls"):
                    self.names[f"{owner}.{key}"] = self.names.get(key, "")

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            self._bind(target, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value:
            self.visit(node.value)
            self._bind(node.target, node.value)

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self._bind(node.target, ast.BinOp(node.target, node.op, node.value))

    def visit_withitem(self, node: ast.withitem) -> None:
        self.visit(node.context_expr)
        if node.optional_vars:
            self._bind(node.optional_vars, node.context_expr)

    def visit_For(self, node: ast.For) -> None:
        self.visit(node.iter)
        items = self._items(node.iter)[: max(0, _MAX_FOLLOWED - self.followed)]
        self.followed += len(items)
        for item in items or [""]:
            self.names[_key(node.target)] = item
            for child in [*node.body, *node.orelse]:
                self.visit(child)

    def visit_FunctionDef(self, node: _Function) -> None:
        # `_statements` gives a body of `pass` to a function whose own was cut off.
        if len(node.body) > 1 or not isinstance(node.body[0], ast.Pass):
            self.functions[node.name] = node
        for default in node.args.defaults:
            self.visit(default)
        self._enter(node, {})

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name = _key(node.func).rpartition(".")[2]
        name, place = self.imported.get(name, name), self.caller or self._place(node)
        arguments = list(map(self._text, node.args))
        keywords = {keyword.arg or "": self._text(keyword.value) for keyword in node.keywords}
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        local = owner is None or _key(owner) == "self" or not sends(name)
        if name in self.functions and local and self.followed < _MAX_FOLLOWED:
            self.followed += 1
            function, outer, self.caller = self.functions[name], self.caller, place
            parameters = [
                parameter.arg for parameter in function.args.args if parameter.arg != "self"
            ]
            self._enter(function, dict(zip(parameters, arguments, strict=False)) | keywords)
            self.caller = outer
            return
        if name in _SHELLS and node.args:
            command = shlex.join(self._items(node.args[0])) or arguments[0]
            self.live.append(WebRequest(command, place, language="sh"))
        if name in ("exec", "eval") and arguments:
            self.live.append(WebRequest(arguments[0], place, language="python"))
        if sends(name) and name != "Request" and _key(owner) not in self.containers:
            arguments = [keywords[key] for key in URL_KEYS if key in keywords] or arguments
            if address := address_of(arguments, self._text(owner)):
                self.live.append(WebRequest(address, place))

    def _enter(self, function: _Function, given: Bindings) -> None:
        signature = function.args
        defaults = [
            *zip(reversed(signature.args), reversed(signature.defaults), strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        bound = {parameter.arg: "" for parameter in signature.args}
        bound |= {parameter.arg: self._text(value) for parameter, value in defaults} | given
        outer = {name: self.names.get(name, "") for name in bound}
        self.names.update(bound)
        for child in function.body:
            self.visit(child)
        self.names.update(outer)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._bind(*pair)
        elif key := _key(target):
            # Reading __init__ by itself must not undo what a call of the class has bound.
            kept = self.names.get(key, "") if key.startswith("self.") else ""
            self.names[key] = self._text(value) or kept
            if isinstance(value, ast.Dict):
                self.containers.add(key)
                for name, item in zip(value.keys, value.values, strict=True):
                    self.names[f"{key}.{self._text(name)}"] = self._text(item)
            elif isinstance(value, ast.List | ast.Tuple):
                self.names |= {f"{key}.{i}": self._text(x) for i, x in enumerate(value.elts)}

    def _items(self, node: ast.expr) -> list[str]:
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(self._text, node.elts))
        keys = (f"{_key(node)}.{index}" for index in range(_MAX_FOLLOWED))
        return [self.names[key] for key in keys if key in self.names]

    def _text(self, node: ast.expr | None) -> str:
        """As much of an expression's text as can be known without running it."""
        parts: list[ast.expr] = []
        match node:
            case ast.Constant(value=str(value)):
                return value[:MAX_LENGTH]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                key = _key(node)
                return self.names.get(key) or self.names.get(key.removeprefix("self."), "")
            case ast.JoinedStr():
                parts = node.values
            case ast.FormattedValue() | ast.Await():
                parts = [node.value]
            case ast.BinOp(op=ast.Add()):
                parts = [node.left, node.right]
            case ast.BinOp(op=ast.Mod()):
                values = self._items(node.right) or [self._text(node.right)]
                return _filled(r"%[sd]", self._text(node.left), values)
            case ast.BoolOp():
                return next(filter(None, map(self._text, node.values)), "")
            case ast.IfExp():
                parts = [node.orelse if self.take_else else node.body]
            case ast.Call():
                return self._result(node)
        return "".join(map(self._text, parts))[:MAX_LENGTH]

    def _result(self, node: ast.Call) -> str:
        name = _key(node.func).rpartition(".")[2]
        owner = self._text(node.func.value) if isinstance(node.func, ast.Attribute) else ""
        keywords = {keyword.arg: self._text(keyword.value) for keyword in node.keywords}
        if name == "join" and node.args:
            return owner.join(self._items(node.args[0])[:_MAX_FOLLOWED])[:MAX_LENGTH]
        arguments = list(map(self._text, node.args))
        first, second = [*arguments, "", ""][:2]
        if name == "format":
            return _filled(r"\{\w*\}", owner, [*arguments, *keywords.values()])
        if name in ("getenv", "get"):  # the default, which holds unless the user sets another
            return second
        if name == "urljoin":
            return address_of([second], first)
        if name in ("HTTPConnection", "HTTPSConnection"):
            return f"https://{first}"
        if name in _WRAPPERS:
            return keywords.get("url") or owner or address_of(arguments)
        return keywords.get("base_url", "")

    def _place(self, node: ast.expr) -> Region:
        def offset(line: int, column: int) -> int:  # the tree counts bytes
            text = self.lines[min(line, len(self.lines)) - 1]
            if not text.isascii():
                column = len(text.encode()[:column].decode(errors="ignore"))
            return self.starts[min(line, len(self.lines)) - 1] + column

        end = offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return Region(offset(node.lineno, node.col_offset), end)


def _key(node: ast.expr | None) -> str:
    """The dotted name under which an expression's text is kept, or "" if it has none."""
    match node:
        case ast.Name():
            return node.id
        case ast.Attribute():
            return f"{_key(node.value)}.{node.attr}"
        case ast.Subscript(slice=ast.Constant(value=str() | int() as value)):
            return f"{_key(node.value)}.{value}"
    return ""


def _filled(slot: str, template: str, values: list[str]) -> str:
    rest = iter(values)
    return re.sub(slot, lambda _: next(rest, ""), template)[:MAX_LENGTH]
