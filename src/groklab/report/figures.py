"""What all figures share: sizes, colours, fonts and saving."""

from __future__ import annotations

import base64
import io
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groklab.errors import InputError
from groklab.files import check_output_path, write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
COLUMN, PAGE, SCREEN = 3.25, 6.75, 11.0  # inches. The first two are a two-column journal's
NARROW = 4.5  # below this, panels stand one above the other
# Okabe and Ito's, which readers with any kind of colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Matplotlib's own font has no Chinese, Japanese or Korean. Linux, macOS and Windows ship these.
CJK_FONTS = (
    "Noto Sans CJK JP",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


def width_for(
    width: float | str | None, path: Path | None, on_screen: float, in_print: float
) -> float:
    """In inches. Unless it is given, a PDF or SVG is sized for print."""
    if width is None:
        return in_print if path and path.suffix.lower() in (".pdf", ".svg") else on_screen
    try:
        inches = {"column": COLUMN, "page": PAGE}.get(str(width).lower()) or float(width)
    except ValueError:
        inches = 0
    if not 2 <= inches <= 30:
        raise InputError(f"The width {width} must be column, page, or inches from 2 to 30.")
    return inches


def lettering(width: float) -> AbstractContextManager[None]:
    """Draw inside this. A figure for print is not scaled, so it needs a journal's small type."""
    from matplotlib import rc_context

    is_print = width < NARROW or width == PAGE
    return rc_context({"font.size": 8 if is_print else 10, "legend.frameon": False})


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no display, and leaves pyplot's global state alone."""
    from matplotlib import rc_context, rcParams
    from matplotlib.figure import Figure

    size = rcParams["font.size"]

    class OwnFigure(Figure):
        def savefig(self, *arguments: Any, **options: Any) -> None:
            with rc_context({"font.size": size, "pdf.fonttype": 42}):  # journals refuse Type 3
                super().savefig(*arguments, **options)

        def _repr_png_(self) -> bytes:
            return figure_bytes(self, "png", dpi=100)

    return OwnFigure(figsize=(width, height), layout="constrained")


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


def plain_log_ticks(axes: Axes, which: str = "xy") -> None:
    """Logarithmic axes with labels such as 0.2, 0.5 and 1. Call it once the data are drawn."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, NullLocator

    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        low, high = axis.get_view_interval()
        if high < 6 * low:
            axis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), minor_locator=NullLocator())
        else:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())


def _add_fallback_fonts(figure: Figure) -> None:
    from matplotlib.font_manager import get_font_names
    from matplotlib.text import Text

    installed = sorted(set(CJK_FONTS).intersection(get_font_names()))
    for text in figure.findobj(Text) if installed else ():
        if not text.get_text().isascii():
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *installed])))


def _with_font(svg: bytes) -> bytes:
    """Its text stays text, and looks the same to a reader who lacks the font."""
    from fontTools import subset, ttLib
    from matplotlib.font_manager import FontProperties, findfont

    font = ttLib.TTFont(findfont(usual := FontProperties()))
    subsetter = subset.Subsetter(subset.Options(drop_tables=["FFTM", "GPOS", "GSUB", "MATH"]))
    subsetter.populate(text=svg.decode())
    subsetter.subset(font)
    font.save(buffer := io.BytesIO())
    source = f"url(data:font/ttf;base64,{base64.b64encode(buffer.getvalue()).decode()})"
    face = f"<style>@font-face {{font-family: '{usual.get_name()}'; src: {source}}}</style>"
    return svg.replace(b"<defs>", f"<defs>{face}".encode(), 1)


def figure_bytes(figure: Figure, format: str, dpi: int = 150) -> bytes:
    from matplotlib import rc_context

    _add_fallback_fonts(figure)
    with warnings.catch_warnings(), rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the figure shows a box
        warnings.filterwarnings("ignore", "Attempting to set identical low and high")
        figure.savefig(buffer := io.BytesIO(), format=format, dpi=dpi)
    return _with_font(buffer.getvalue()) if format == "svg" else buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    suffix = check_output_path(path, FIGURE_SUFFIXES)
    dpi = 150 if figure.get_figwidth() > PAGE else 300
    write_atomically(path, figure_bytes(figure, suffix[1:], dpi))
