"""Self-contained HTML pages with their figures inside. Users' text is always escaped."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from dermadapt import __version__

BLUE, ORANGE, GREY = "#1f6fb2", "#d9741a", "#8a8f98"
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "font.size": 9,
    "pdf.fonttype": 42,
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw in the reports' style, in which a `$` in a name is only a dollar sign."""
    with matplotlib.rc_context(_STYLE):
        yield


def render(template: str, **values: Any) -> str:
    """Fill one of the templates."""
    environment = Environment(
        loader=PackageLoader("dermadapt.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, embedded=embedded)
    return environment.get_template(template).render(version=__version__, **values)


def number(value: float | None, digits: int = 3) -> str:
    """A score as text."""
    return "undefined" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def percent(value: float | None) -> str:
    """A fraction as text, never rounded to none or all unless it is."""
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:.1%}" if 0 < min(value, 1 - value) < 0.05 else f"{value:.0%}"


def embedded(picture: Any) -> str:
    """A figure, or an array of pixels, as the source of an `img`."""
    buffer, kind = io.BytesIO(), "png" if isinstance(picture, Figure) else "jpeg"
    if isinstance(picture, Figure):
        picture.savefig(buffer, format=kind, dpi=150)
    else:
        Image.fromarray(picture).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
