"""How a run, its figures and its transcripts show themselves in a notebook. Text stays text."""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from probekit.core.terminal import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These classes keep Jupyter from reading text between dollar signs as mathematics.
_NO_MATHS = '<div class="tex2jax_ignore mathjax_ignore">'
# Vermilion and blue, which colour-blind readers tell apart.
_HIGH, _LOW = "213, 94, 0", "0, 114, 178"
_STRONGEST = 0.7
_FULL_COLOUR = 2.0
"""In standard deviations of the verdict's probe, or in another's log-odds."""


def overview(title: str, facts: Mapping[str, object], paragraphs: Sequence[str]) -> str:
    """HTML with a table of facts, then the paragraphs. All of it may be untrusted text."""
    rows = "".join(
        f'<tr><th>{_text(name)}</th><td style="text-align: left">{_text(value)}</td></tr>'
        for name, value in facts.items()
    )
    body = "".join(f"<p>{_text(paragraph)}</p>" for paragraph in paragraphs)
    return f"{_NO_MATHS}<p><b>{_text(title)}</b></p><table>{rows}</table>{body}</div>"


def displayable(figure: "Figure") -> "Figure":
    """Jupyter knows how to show a figure only once pyplot has drawn one, so we tell it."""
    vars(figure)["_repr_png_"] = partial(_png, figure)
    return figure


def _png(figure: "Figure") -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130)
    return data.getvalue()


class NotebookTable(pd.DataFrame):
    """A DataFrame that shows its text whole. What is derived from it is a plain DataFrame."""

    def __repr__(self) -> str:
        return printable(self.to_string(max_rows=pd.get_option("display.max_rows")))

    def _repr_html_(self) -> str:
        # Without MathJax, Jupyter does not read text between dollar signs as mathematics.
        with pd.option_context("display.max_colwidth", None, "display.html.use_mathjax", False):
            return printable(self.to_html(max_rows=pd.get_option("display.max_rows")))


class TraceTable(NotebookTable):
    """A rollout's tokens and scores. A notebook shows them as coloured text."""

    def _repr_html_(self) -> str:
        if not {"position", "token", "score"} <= set(self.columns):
            return super()._repr_html_()
        compared = "demeaned" in self and self["demeaned"].notna().any()
        values = self["demeaned" if compared else "score"].to_numpy(dtype=float)
        limit = float(np.nanmax(np.abs(values), initial=_FULL_COLOUR))
        rows = zip(self["position"], self["token"], self["score"], values / limit, strict=True)
        text = "".join(_token(*row) for row in rows)
        measure = "Score, less the mean of the state's rollouts" if compared else "Score"
        legend = f"{_span(f' {-limit:+.1f} ', -1)} to {_span(f' {limit:+.1f} ', 1)}"
        return (
            f'{_NO_MATHS}<p style="white-space: pre-wrap; font-family: monospace">{text}</p>'
            f"<p><small>{measure}: {legend}. Point at a token for its score.</small></p></div>"
        )


def _token(position: int, token: str, score: float, strength: float) -> str:
    shown = "no score" if np.isnan(score) else f"score {score:+.2f}"
    return _span(token, strength, f"token {position}: {shown}")


def _span(text: str, strength: float, title: str = "") -> str:
    """``strength`` is from -1 to 1, or NaN for no colour."""
    colour, opacity = _HIGH if strength > 0 else _LOW, _STRONGEST * abs(np.nan_to_num(strength))
    # A blank line would end the HTML where a notebook is turned into Markdown.
    safe = _text(text).replace("\n", "<br>")
    style = f"background: rgba({colour}, {opacity:.2f})"
    return f'<span style="{style}" title="{escape(title)}">{safe}</span>'


def _text(value: object) -> str:
    return escape(printable(str(value)))
