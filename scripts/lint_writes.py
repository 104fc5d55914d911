"""Refuse methods that write, rename or delete a file outside probekit/store.

Ruff bans the functions that do so (see ruff.toml), but it cannot tell what a method belongs to.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "probekit"
ALWAYS = {"write_text", "write_bytes", "touch", "unlink", "rmdir", "symlink_to", "hardlink_to"}
WITH_ONE_ARGUMENT = {"rename", "replace"}
"""Those of a string take two arguments, and those of a table return their result."""
WITH_A_PATH = {"to_csv", "to_json", "to_parquet", "to_pickle", "savefig", "tofile"}
"""These may also fill a buffer, or return their text."""
_WRITING_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+]*")


def writes(source: str) -> Iterator[tuple[int, str]]:
    """The line and name of each call that writes, renames or deletes."""
    tree = ast.parse(source)
    buffers = set(_buffers(tree))
    statements = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := _writer(node, buffers, node in statements)):
            yield node.lineno, name


def _writer(call: ast.Call, buffers: set[str], unused: bool) -> str | None:
    name = ast.unparse(call.func).rpartition(".")[2]
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if name in ("open", "fdopen", "ZipFile"):
        modes = [*call.args[:2], keywords.get("mode")]
        literals = [str(mode.value) for mode in modes if isinstance(mode, ast.Constant)]
        return name if any(map(_WRITING_MODE.fullmatch, literals)) else None
    if not isinstance(call.func, ast.Attribute) or ast.unparse(call.func.value) == "atomic":
        return None
    if name in WITH_ONE_ARGUMENT and "target" in keywords and not call.args:
        return name
    if name in WITH_ONE_ARGUMENT and len(call.args) == 1 and not keywords:
        return name if unused or not _is_mapping(call.args[0]) else None
    if name in WITH_A_PATH and call.args and ast.unparse(call.args[0]) not in buffers:
        return name
    return name if name in ALWAYS else None


def _is_mapping(node: ast.expr) -> bool:
    """Whether this could be what a table's method takes in place of a path."""
    return isinstance(node, ast.Dict | ast.DictComp | ast.Call) or ast.unparse(node) == "None"


def _buffers(tree: ast.AST) -> Iterator[str]:
    """The names that are assigned a buffer in memory."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and re.search(r"(Bytes|String)IO\(", ast.unparse(node)):
            yield from re.findall(r"\w+", ast.unparse(node.targets[0]))


def faults() -> list[str]:
    return [
        f"{path}:{line}: {name}() outside probekit/store. Write through probekit.store."
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "store")
        for line, name in writes(path.read_text("utf-8"))
    ]


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
