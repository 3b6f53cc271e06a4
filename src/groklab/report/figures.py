"""What all figures share: formats, colours and saving."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groklab.files import check_output_path, write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
# Matplotlib's own font has no Chinese, Japanese or Korean. Linux, macOS and Windows ship these.
CJK_FONTS = (
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no display, and leaves pyplot's global state alone."""
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            return figure_bytes(self, "png", dpi=100)

    return NotebookFigure(figsize=(width, height), layout="constrained")


def ordered_colours(count: int) -> list[Any]:
    from matplotlib import colormaps

    return [
        colormaps["viridis"](0.88 * i / (count - 1) if count > 1 else 0.3) for i in range(count)
    ]


def tidy(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)


def literal(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics."""
    return text.replace("$", r"\$")


def plain_log_ticks(axes: Axes) -> None:
    """Logarithmic axes labelled 0.2, 0.5, 1, which read better over a decade or two."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())


def _add_fallback_fonts(figure: Figure) -> None:
    from matplotlib.font_manager import get_font_names
    from matplotlib.text import Text

    installed = sorted(set(CJK_FONTS).intersection(get_font_names()))
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *installed])))


def figure_bytes(figure: Figure, format: str, dpi: int = 150) -> bytes:
    _add_fallback_fonts(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the figure shows a box
        warnings.filterwarnings("ignore", "Attempting to set identical low and high")
        figure.savefig(buffer := io.BytesIO(), format=format, dpi=dpi)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    suffix = check_output_path(path, FIGURE_SUFFIXES)
    write_atomically(path, figure_bytes(figure, suffix[1:]))
