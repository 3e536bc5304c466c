"""Segment values drawn on their images: heat maps, contact sheets, and the gallery that the browser draws."""

import base64
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from skimage.segmentation import find_boundaries

from dissonance.io.images import encode_image, limit_image_size, make_fill_image, resize_labels
from dissonance.lenses.segments.analysis.implicit import ImplicitResult
from dissonance.lenses.segments.analysis.lens import Player, Segments
from dissonance.lenses.segments.measures import Target
from dissonance.lenses.segments.report.naming import format_people, format_source
from dissonance.report.charts import MUTED, PALETTE, WIDTH, use_chart_style
from dissonance.report.document import FigureSpec, Panel, encode_data_uri, render_template
from dissonance.report.wording import format_number, shorten_names, truncate_name
from dissonance.stats.inference import create_rng
from dissonance.stats.rankings import reveal_order

MAX_IMAGES = 1000
_THUMBNAIL_SIDE, _TILE_SIDE = 224, 280
_GREEN, _OUTLINE = (0, 150, 70), np.array([255, 220, 0], np.uint8)
_FADE = 0.45
"""The share of white in the photo under a heat map."""


class Photos(Protocol):
    """The source of each image's pixels and segment map."""

    def image(self, image: str) -> np.ndarray: ...

    def segments(self, image: str) -> np.ndarray: ...


def _compute_opacity(values: np.ndarray) -> np.ndarray:
    """As in the paper, segments with values of 0 or less are transparent."""
    return 0.8 * values.clip(0) / max(values.max(), 1e-300)


def compute_excess(target: Target) -> np.ndarray:
    """Subtract the minimum from people's distribution, since a uniform part carries no location."""
    return target.distribution - target.distribution.min()


def draw_heat_map(pixels: np.ndarray, segments: np.ndarray, values: np.ndarray) -> np.ndarray:
    background = pixels.mean(axis=2, keepdims=True) * (1 - _FADE) + 255 * _FADE
    opacity = _compute_opacity(values)[segments][..., None]
    return (background * (1 - opacity) + opacity * _GREEN).astype(np.uint8)


def encode_thumbnail(pixels: np.ndarray) -> str:
    return encode_data_uri(
        encode_image(limit_image_size(pixels, _THUMBNAIL_SIDE), "JPEG", quality=72), "image/jpeg"
    )


@use_chart_style
def plot_explanation(
    pixels: np.ndarray, segments: np.ndarray, values: np.ndarray, errors: np.ndarray, title: str
) -> Figure:
    figure = Figure((WIDTH, 2.6))
    figure.suptitle(title, fontsize=10)
    photo, overlay, bars = figure.subplots(1, 3)
    for axes, picture in ((photo, pixels), (overlay, draw_heat_map(pixels, segments, values))):
        axes.imshow(picture)
        axes.set_axis_off()
    order = np.argsort(-values)
    bars.bar(range(len(values)), values[order], color=PALETTE[1])
    bars.errorbar(range(len(values)), values[order], 1.96 * errors[order], fmt="none", color=MUTED, lw=0.6)
    bars.set(xlabel="Segments, best first", ylabel="Shapley value", xticks=[])
    return figure


def build_gallery(
    photos: Photos,
    lens: Segments | Player,
    results: Sequence[ImplicitResult],
    model_taus: Mapping[str, float],
) -> list[FigureSpec | Panel]:
    """Build the gallery and the paper's Figures 5 and 1. `model_taus` is the order if `results` is empty."""
    tiles, per_pixel = {}, bool(results) and results[0].people.per_pixel
    for people in (result.people for result in results):
        name = format_people(people).capitalize()
        name += f" ({people.name})" if len(results) > 1 or name in lens.models.attributions else ""
        tiles[name] = {image: compute_excess(target) for image, target in people.targets.items()}
    for model, by_image in lens.models.attributions.items():
        tiles[model] = {
            image: attribution.get_ranked_values(lens.images[image].geometry, per_pixel)
            for image, attribution in by_image.items()
        }
    mean_taus = results[0].mean_tau_by_image if results else model_taus
    images = [image for image in lens.images if any(image in values for values in tiles.values())]
    images.sort(key=lambda image: mean_taus.get(image, np.inf))
    if not images:
        return []
    caption = (
        "The deeper the green, the more a segment counts; those that count for nothing, "
        "or against, stay grey."
    )
    if per_pixel:
        caption += " Values are per pixel, so that a large segment does not count for more."
    if mean_taus:
        pair = f"models and {format_source(results[0].people)}" if results else "the models"
        unscored = "" if mean_taus.keys() >= set(images) else ", and those without that score last"
        caption = f"The images with the lowest mean weighted τ between {pair} come first{unscored}. {caption}"
    if len(images) > MAX_IMAGES:
        caption += f" Only the first {MAX_IMAGES:,} images are shown."
    taus = results[0].scores.set_index(["image", "model"])["tau"].to_dict() if results else {}
    gallery = _Gallery(photos, lens, images[:MAX_IMAGES], tiles, taus)
    sheets = {"heat_maps": gallery.draw_heat_map, "top_five": gallery.draw_top_segments}
    return [
        Panel("gallery", "Where they look", caption, gallery.render),
        *(
            FigureSpec(name, name, "", partial(gallery.plot_sheet, draw), raster=True, on_page=False)
            for name, draw in sheets.items()
        ),
    ]


@dataclass(frozen=True)
class _Gallery:
    photos: Photos
    lens: Segments | Player
    images: list[str]
    tiles: Mapping[str, Mapping[str, np.ndarray]]
    """Segment values, by tile name and image."""
    taus: Mapping[tuple[str, str], float]
    """By image and model."""

    def render(self) -> Markup:
        with ThreadPoolExecutor() as pool:  # Decoding and resizing a photo dominate the time of a card.
            cards = list(pool.map(self._build_card, self.images))
        return render_template(
            "lenses/segments/templates/gallery.html",
            data={"green": _GREEN, "wash": _FADE, "cards": cards},
            labels=sorted({self.lens.images[image].label for image in self.images} - {""}),
        )

    @use_chart_style
    def plot_sheet(self, draw_tile: Callable[[str, np.ndarray], np.ndarray]) -> Figure:
        """Draw the first images in rows: the photo with its segments outlined, then each tile."""
        images, columns = self.images[:4], ["Photo", *self.tiles]
        # The margins are fixed, since an automatic layout of this many axes is slow.
        width, height = 1.9 * len(columns) + 0.3, 1.8 * len(images) + 0.3
        margins = {"left": 0.3 / width, "right": 0.995, "bottom": 0.005, "top": 1 - 0.3 / height}
        figure = Figure((width, height))
        figure.set_layout_engine("none")
        grid = figure.subplots(
            len(images), len(columns), squeeze=False, gridspec_kw=margins | {"wspace": 0.04, "hspace": 0.04}
        )
        for (photo, *panels), image in zip(grid, images, strict=True):
            is_boundary = find_boundaries(self.photos.segments(image), mode="inner")[..., None]
            _draw_tile(photo, np.where(is_boundary, _OUTLINE, self.photos.image(image)))
            label = truncate_name(self.lens.images[image].label or image)
            photo.text(-0.02, 0.5, label, transform=photo.transAxes, rotation=90, ha="right", va="center")
            for axes, values in zip(panels, self.tiles.values(), strict=True):
                if image in values:
                    _draw_tile(axes, draw_tile(image, values[image]))
        for axes in grid.ravel():
            axes.set_axis_off()
        titles = shorten_names(columns, 30)
        for axes, name in zip(grid[0], columns, strict=True):
            axes.set_title(titles[name], fontsize=8)
        return figure

    def draw_heat_map(self, image: str, values: np.ndarray) -> np.ndarray:
        return draw_heat_map(self.photos.image(image), self.photos.segments(image), values)

    def draw_top_segments(self, image: str, values: np.ndarray) -> np.ndarray:
        pixels, is_top = (
            self.photos.image(image),
            np.isin(self.photos.segments(image), self._select_top(image, values)),
        )
        return np.where(is_top[..., None], pixels, make_fill_image(pixels, self.lens.settings.fill))

    def _select_top(self, image: str, values: np.ndarray) -> np.ndarray:
        return reveal_order(values, create_rng(self.lens.settings.seed, image))[:5]

    def _build_card(self, image: str) -> dict[str, object]:
        thumbnail = limit_image_size(self.photos.image(image), _THUMBNAIL_SIDE)
        size = thumbnail.shape[0], thumbnail.shape[1]
        return {
            "id": image,
            "label": self.lens.images[image].label,
            "leftOut": image in self.lens.models.misclassified,
            "photo": encode_thumbnail(thumbnail),
            "size": size,
            "runs": _encode_runs(resize_labels(self.photos.segments(image), size)),
            "fill": make_fill_image(thumbnail, self.lens.settings.fill).mean(axis=(0, 1)).round().tolist(),
            "tiles": [
                {
                    "name": name,
                    "note": self._format_note(image, name),
                    "heat": np.rint(255 * _compute_opacity(values[image])).astype(int).tolist(),
                    "top": self._select_top(image, values[image]).tolist(),
                }
                for name, values in self.tiles.items()
                if image in values
            ],
        }

    def _format_note(self, image: str, name: str) -> str:
        result = self.lens.models.results.get(name, {}).get(image)
        attribution = self.lens.models.attributions.get(name, {}).get(image)
        label = self.lens.images[image].label if result else attribution and attribution.label
        parts = [f"for “{label}”"] if label else []
        parts += [f"τ {format_number(self.taus[image, name])}"] if (image, name) in self.taus else []
        parts += [f"says “{result.prediction}”"] if result and not result.correct else []
        parts += [f"rough: error {format_number(result.relative_error)}"] if result and result.capped else []
        return ", ".join(parts)


def _draw_tile(axes: Axes, pixels: np.ndarray) -> None:
    """Without interpolation, a PDF embeds `pixels` as they are, which is quicker than resampling them."""
    axes.imshow(limit_image_size(pixels, _TILE_SIDE), interpolation="none")


def _encode_runs(segments: np.ndarray) -> str:
    """Run-length encode each row of `segments`, as base64 bytes that alternate segment and length."""
    flat = segments.ravel()
    starts = np.flatnonzero(
        (np.diff(flat, prepend=-1) != 0) | (np.arange(flat.size) % segments.shape[1] == 0)
    )
    pairs = np.column_stack([flat[starts], np.diff(starts, append=flat.size)])
    return base64.b64encode(pairs.astype(np.uint8).tobytes()).decode()
