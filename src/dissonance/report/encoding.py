"""Encode a Matplotlib figure as SVG, PNG and PDF, with one layout for all formats."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from fontTools import subset
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from matplotlib.text import Text

from dissonance.io.cache import open_user_cache
from dissonance.io.files import compute_digest

_SETTINGS: dict[Any, Any] = {
    "svg.hashsalt": "dissonance",
    "svg.fonttype": "none",  # Text stays text, so the reader's fonts supply any script that is missing here.
    "pdf.fonttype": 42,  # TrueType, since publishers reject the default Type 3.
    "pdf.use14corefonts": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 150, "pil_kwargs": {"compress_level": 3}},
    "pdf": {"dpi": 150, "metadata": {"CreationDate": None}},
}
_COMMON_CHARACTERS = "".join(map(chr, range(32, 127))) + "αβκρτ×·−–‘’“”…"


def encode_figure(figure: Figure, *formats: str) -> dict[str, bytes]:
    """Return the file content for each of `formats`. The contents have no dates, so they are reproducible."""
    contents, engine = {}, figure.get_layout_engine()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        # With a layout engine, each `savefig` would repeat the layout and draw the figure twice.
        figure.set_layout_engine(None)
        try:
            if engine:
                engine.execute(figure)
            for name in formats:
                with _use_reduced_fonts(figure) if name == "pdf" else nullcontext():
                    figure.savefig(buffer := io.BytesIO(), format=name, **_OPTIONS[name])
                contents[name] = buffer.getvalue()
        finally:
            figure.set_layout_engine(engine)
    return contents


@contextmanager
def _use_reduced_fonts(figure: Figure) -> Iterator[None]:
    """Embed from reduced copies of the fonts, if they suffice. Each PDF parses every font that it uses."""
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    characters = {character for text in texts for character in text.get_text()}
    fonts = [text.get_fontproperties() for text in texts if characters <= {*_COMMON_CHARACTERS, "\n"}]
    previous_files: list[Any] = [font.get_file() for font in fonts]
    # The font of placeholders for missing glyphs takes longer to embed than a chart takes to draw.
    settings: dict[Any, Any] = dict.fromkeys(matplotlib.rcParams.find_all("enable_last_resort"), False)
    try:
        paths = [findfont(font) for font in fonts]
        reduced = {path: _reduce_font(path) for path in set(paths)}
        for font, path in zip(fonts, paths, strict=True):
            font.set_file(reduced[path])
        with matplotlib.rc_context(settings):
            yield
    finally:
        for font, file in zip(fonts, previous_files, strict=True):
            font.set_file(file)


def _reduce_font(path: str) -> str:
    """Return a cached copy of a font of Matplotlib's own with only `_COMMON_CHARACTERS`, or else `path`."""
    if not Path(path).name.startswith("DejaVu"):
        return path
    fonts = open_user_cache("fonts", expires=False)
    name = f"{compute_digest(Path(path).name, matplotlib.__version__, _COMMON_CHARACTERS)}.ttf"
    if not (fonts.directory / name).is_file() and not fonts.write(name, _subset_font(path)):
        return path
    return str(fonts.directory / name)


@cache
def _subset_font(path: str) -> bytes:
    options = subset.Options(layout_features=["kern"], hinting=False, glyph_names=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(text=_COMMON_CHARACTERS)
    with subset.load_font(str(path), options) as font:
        subsetter.subset(font)
        font.save(buffer := io.BytesIO())
    return buffer.getvalue()
