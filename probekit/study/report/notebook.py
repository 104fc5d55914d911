"""How a run and its figures show themselves in a notebook."""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape

from matplotlib.figure import Figure

from probekit.core.terminal import printable


def overview(title: str, facts: Mapping[str, object], paragraphs: Sequence[str]) -> str:
    """HTML with a table of facts, then the paragraphs. All of it may be untrusted text."""
    rows = "".join(
        f'<tr><th>{_text(name)}</th><td style="text-align: left">{_text(value)}</td></tr>'
        for name, value in facts.items()
    )
    body = "".join(f"<p>{_text(paragraph)}</p>" for paragraph in paragraphs)
    # These classes keep Jupyter from reading text between dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(title)}</b></p>'
        f"<table>{rows}</table>{body}</div>"
    )


def displayable(figure: Figure) -> Figure:
    """Jupyter knows how to show a figure only once pyplot has drawn one, so we tell it."""
    vars(figure)["_repr_png_"] = partial(_png, figure)
    return figure


def _png(figure: Figure) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130)
    return data.getvalue()


def _text(value: object) -> str:
    return escape(printable(str(value)))
