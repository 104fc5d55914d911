"""Make a chart's files, and the pictures of it that a page holds."""

import base64
import io
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from probekit.core.terminal import cell
from probekit.pages.panels import heading, legend, wrapped
from probekit.pages.style import Chart

DPI = 200
PHONE = 3.7
"""A figure's width in inches for a phone, whose screen then shows its type at about full size."""
_LEGEND_HEIGHT = 0.4


class Picture(NamedTuple):
    png: bytes
    width: int
    height: int

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


class SavedChart(NamedTuple):
    name: str
    title: str
    caption: str
    picture: Picture
    phone: Picture | None
    """The same panels one above the other, if the figure is too wide for a phone."""
    words: str
    """What the figure itself says, which may hold terms to explain."""
    files: dict[str, bytes]
    """What is written beside the page that shows it."""


def save(chart: Chart) -> SavedChart:
    """Draw a chart as PNG, PDF and CSV. No file holds a date, so equal results give equal files.

    Call it within the `theme` that the chart was drawn in. It uses the figure up.
    """
    figure, pdf = chart.figure, io.BytesIO()
    picture = _picture(figure)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    files = {f"{chart.name}.png": picture.png, f"{chart.name}.pdf": pdf.getvalue()}
    if chart.data is not None:
        files[f"{chart.name}.csv"] = _csv(chart.data).encode()
    phone = _picture(stack(figure)) if figure.get_figwidth() > PHONE else None
    return SavedChart(chart.name, chart.title, chart.caption, picture, phone, _words(figure), files)


def stack(figure: Figure) -> Figure:
    """Rearrange a figure for a phone: its panels in one column, and its legend beneath them."""
    places = {ax: place for ax in figure.axes if (place := ax.get_subplotspec())}
    rows, columns = next(iter(places.values())).get_geometry()[:2]
    height = figure.get_figheight()
    if columns > 1:
        grid = figure.add_gridspec(len(places), 1)
        for row, ax in enumerate(places):
            ax.set_subplotspec(grid[row])
        height = _LEGEND_HEIGHT + (height - _LEGEND_HEIGHT) * len(places) / rows
    for ax in places:
        ax.set_xlabel(wrapped(ax.get_xlabel(), PHONE))
        if columns > 1:  # Side by side, a panel may have shared its neighbour's labels.
            ax.yaxis.label.set_visible(True)
            ax.tick_params(labelleft=True)
    figure.set_size_inches(PHONE, height)
    if text := figure.get_suptitle():
        heading(figure, " ".join(text.split()))
    figure.set_layout_engine("constrained")
    if figure.legends:
        figure.legends.clear()
        legend(figure)
    return figure


def _picture(figure: Figure) -> Picture:
    figure.set_dpi(DPI)
    # Laying out costs as much as drawing, so do it once and not for each format.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    image, png = Image.frombytes("RGBA", size, pixels).convert("RGB"), io.BytesIO()
    _with_palette(image).save(png, "png", dpi=(DPI, DPI))
    return Picture(png.getvalue(), *size)


def _with_palette(image: Image.Image) -> Image.Image:
    """A plot has few colours, and with a palette its file is a third of the size."""
    small = image.quantize(method=Image.Quantize.MAXCOVERAGE)
    # Each entry takes the commonest colour that it stands for, so that flat areas keep theirs.
    pixels = np.dstack([np.asarray(image), np.asarray(small)]).view(np.uint32)
    colours, counts = np.unique(pixels, return_counts=True)
    palette = np.zeros((256, 3), np.uint8)
    for *colour, entry in colours[np.argsort(counts, kind="stable")].view(np.uint8).reshape(-1, 4):
        palette[entry] = colour
    small.putpalette(palette.tobytes())
    return small


def _csv(data: pd.DataFrame) -> str:
    guarded = data.dropna(axis="columns", how="all") if len(data) else data
    guarded = guarded.map(lambda value: cell(value) if isinstance(value, str) else value)
    return guarded.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def _words(figure: Figure) -> str:
    texts = [text.get_text() for drawn in figure.legends for text in drawn.get_texts()]
    for ax in figure.axes:
        texts += [ax.get_title("left"), ax.get_xlabel(), ax.get_ylabel()]
        texts += [label.get_text() for label in ax.get_yticklabels()]
    return "\n".join(texts)
