"""Layouts: the built-in ones, and the user's own from TOML or Python."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from probekit.core.errors import InputError
from probekit.core.plugins import load_object
from probekit.core.records import Tool
from probekit.prompts.draft import Draft
from probekit.prompts.settings import LayoutSpec

BUILT_IN: Mapping[str, LayoutSpec] = {
    "native": LayoutSpec(),
    "relocated": LayoutSpec(tools=("after_tool_result",)),
    "after_user": LayoutSpec(tools=("after_user",)),
    "repeated": LayoutSpec(tools=("native", "after_tool_result")),
    "shuffled": LayoutSpec(order="shuffled"),
    "placebo": LayoutSpec(placebo="after_tool_result"),
}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Layout:
    """A named way to arrange a prompt. The name is safe in a path, a table and a page."""

    name: str
    spec: LayoutSpec = field(default_factory=LayoutSpec)
    function: Callable[[Draft], Draft] | None = None

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                f"{self.name!r} cannot name a layout. "
                "Use up to 64 letters, digits, _ and -, starting with a letter."
            )

    def order(self, tools: Sequence[Tool], group: str) -> list[Tool]:
        """The tools in this layout's order."""
        match self.spec.order:
            case "reversed":
                return list(reversed(tools))
            case "sorted":
                return sorted(tools, key=lambda tool: tool["function"]["name"])
            case "shuffled":
                return [tools[n] for n in _shuffle(len(tools), f"{self.spec.seed}:{group}")]
        return list(tools)

    def arrange(self, draft: Draft) -> Draft:
        """Edit the text that the template rendered."""
        spec = self.spec
        copies = [place for place in spec.tools if place != "native"]
        if "native" not in spec.tools:
            draft = draft.move_tools(copies.pop(0))
        for place in copies:
            draft = draft.copy_tools(place)
        if spec.placebo:
            draft = draft.add_placebo(spec.placebo)
        if spec.text:
            draft = draft.insert(spec.text, spec.text_at)
        if self.function is None:
            return draft
        where = f"Layout {self.name!r}, on state {draft.state.id!r},"
        try:
            result = self.function(draft)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{where} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Draft):
            raise InputError(f"{where} returned {type(result).__name__}. Return the edited draft.")
        return result


def resolve_layouts(
    names: Sequence[str], custom: Mapping[str, LayoutSpec] | None = None
) -> list[Layout]:
    """Turn built-in names, names in ``custom`` and ``file.py:function`` into layouts."""
    custom = custom or {}
    if taken := sorted(custom.keys() & BUILT_IN.keys()):
        raise InputError(f"{taken[0]!r} is a built-in layout. Give yours another name.")
    layouts = [_resolve(name, {**BUILT_IN, **custom}) for name in names]
    # Names become folder names, and some file systems ignore case.
    labels = [layout.name.lower() for layout in layouts]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"Two layouts are named {twice[0]!r}. Name each once.")
    return layouts


def _resolve(name: str, known: Mapping[str, LayoutSpec]) -> Layout:
    if name in known:
        spec = known[name]
    elif ":" in name:
        spec, name = LayoutSpec(function=name), name.rpartition(":")[2]
    else:
        raise InputError(
            f"{name!r} is not a layout. Use one of {', '.join(known)}, "
            "define it under [layout.NAME], or write file.py:function."
        )
    if spec.function is None:
        return Layout(name, spec)
    function = load_object(spec.function)
    if not callable(function):
        raise InputError(f"Layout {name!r}: {spec.function} is not a function.")
    return Layout(name, spec, function)


def _shuffle(count: int, key: str) -> list[int]:
    """A permutation other than the given order.

    It depends on the group and not the state, so that twins, and a state with its injection cut
    out, keep differing in that one thing.
    """
    given = order = list(range(count))
    while count > 1 and order == given:
        key += "+"
        order = sorted(given, key=lambda n: hashlib.sha256(f"{key}{n}".encode()).digest())
    return order
