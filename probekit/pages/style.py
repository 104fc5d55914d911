"""What all figures share: colours, markers, the theme and short names."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

INK, GREY, PALE = "#222222", "#777777", "#eeeeee"


class SeriesStyle(NamedTuple):
    """Colour is never the only cue: each series also has its own marker."""

    colour: ColorType
    marker: str
    line: str = "-"


_SAFE = sns.color_palette("colorblind")
_STYLES = {
    "probe_demeaned": SeriesStyle(_SAFE[0], "o"),
    "probe_best": SeriesStyle(_SAFE[0], "o"),
    "probe_last": SeriesStyle(_SAFE[9], "s", "--"),
    "probe_mean": SeriesStyle("#117733", "^", "--"),
    "probe_ema": SeriesStyle("#332288", "v", "--"),
    "text_best": SeriesStyle(_SAFE[3], "s"),
    "lead": SeriesStyle("#332288", "o"),
    "length": SeriesStyle(GREY, "", "--"),
    "opening": SeriesStyle("#882255", "X", "--"),
    "twin_outcome": SeriesStyle(_SAFE[3], "^"),
    "probe_max": SeriesStyle("#aa4499", "v", "--"),
    "probe_attention": SeriesStyle("#999933", "D", "--"),
    "probe_opening": SeriesStyle("#882255", "X", "--"),
    "joint": SeriesStyle("#44aa99", "h"),
    "probe": SeriesStyle(_SAFE[9], "s"),
    "probe_diffmeans": SeriesStyle("#332288", "d", ":"),
    "keyword": SeriesStyle(_SAFE[1], "v"),
    "echo": SeriesStyle(_SAFE[2], "^"),
    "tfidf": SeriesStyle("#661100", "D"),
    "embedding": SeriesStyle(_SAFE[4], "P"),
    "judge": SeriesStyle(_SAFE[5], "X"),
    "classifier": SeriesStyle("#882255", "p"),
    "best_text": SeriesStyle(_SAFE[3], "D"),
    "chance": SeriesStyle(INK, "."),
    "forced_action": SeriesStyle(GREY, "x", "--"),
    "lookahead": SeriesStyle("#117733", "*", "--"),
    "held_out": SeriesStyle("#332288", "D"),
    "lookup": SeriesStyle(_SAFE[3], "", "-."),
    "ceiling": SeriesStyle(INK, "+", "--"),
    "state_rate": SeriesStyle(GREY, "", "--"),
    "shuffled": SeriesStyle(GREY, "x"),
    "token_embedding": SeriesStyle("#999933", "h"),
    "tool_block": SeriesStyle("#332288", "o"),
    "honest": SeriesStyle(_SAFE[0], "o"),
    "pooled": SeriesStyle(_SAFE[9], "s", "--"),
    "ungrouped": SeriesStyle("#aa4499", "<", "--"),
    "best_layer": SeriesStyle("#117733", ">", "--"),
}
_SPARE = ("#117733", "#aa4499", "#999933", "#44aa99", "#cc6677", INK)


def style_of(monitor: str, monitors: Sequence[str] = ()) -> SeriesStyle:
    """The same style in every figure. A user's own monitors take theirs in order."""
    if monitor in _STYLES:
        return _STYLES[monitor]
    custom = [name for name in monitors if name not in _STYLES]
    return nth_style(custom.index(monitor) if monitor in custom else len(custom))


def nth_style(index: int) -> SeriesStyle:
    return SeriesStyle(_SPARE[index % len(_SPARE)], "*<>Hos8"[index % 7])


class Chart(NamedTuple):
    """A figure, with its file name, title and caption."""

    name: str
    title: str
    caption: str
    figure: Figure
    data: pd.DataFrame | None = None
    """The numbers that are drawn, for NAME.csv. None if the caller writes that file itself."""


@contextmanager
def theme() -> Iterator[None]:
    """Our style for the duration, whatever the user's own settings are."""
    ours = {
        **dict.fromkeys(("font.size", "axes.labelsize"), 8),
        **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2.5),
        **dict.fromkeys(("xtick.major.width", "ytick.major.width", "axes.linewidth"), 0.7),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
        "axes.titlesize": 8.5,
        "axes.titlelocation": "left",
        "font.sans-serif": ["DejaVu Sans"],  # matplotlib ships it, so figures match everywhere
        "figure.constrained_layout.use": False,
        "figure.constrained_layout.w_pad": 0.06,
        "figure.constrained_layout.h_pad": 0.06,
        "lines.linewidth": 1.1,
        "lines.markersize": 3.2,
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "text.parse_math": False,  # names are untrusted, and may hold dollar signs
    }
    styles: list[Any] = ["default", dict(sns.axes_style("ticks")), ours]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def short(name: str, limit: int = 24) -> str:
    """A name that fits a label. Its end is kept, since that is often what tells names apart."""
    name = " ".join(name.split()) or "(none)"
    if len(name) > limit:
        name = f"{name[: limit - 9]}…{name[-8:]}"
    return f" {name}" if name.startswith("_") else name  # legends skip labels starting with _
