"""Create, open and lock a study's directory, whose `manifest.json` lists the frozen stimuli and labels.

NumPy and Pillow are imported inside functions, so that `status` starts quickly.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from dissonance.errors import DissonanceError
from dissonance.io.files import PathLike, compute_digest, create_directory_atomically, write_durably
from dissonance.io.text import StrictModel, as_path, read_json, read_text, read_toml, validate
from dissonance.study.settings import Settings, format_settings

if TYPE_CHECKING:
    import numpy as np


FORMAT = 1


class Label(StrictModel):
    """One of the study's classes."""

    name: str
    """The name that participants see; unique in the study."""
    synonyms: tuple[str, ...] = ()
    wnid: str | None = None
    given: str = ""
    """The spelling in the input, which is matched with a model's custom classes."""


class Stimulus(StrictModel):
    id: str
    """Also the name of its files in `stimuli/` and `segments/`."""
    label: str
    source: str = ""
    """The photo's path within the directory that it came from."""
    original_size: tuple[int, int] = (0, 0)
    labelled_by: str | None = None
    """The model whose prediction is the label, if any."""
    role: Literal["item", "example", "practice"] = "item"
    """Only items are analysed. Examples are shown, with their labels, before a classify task."""
    set: int | None = None
    """The set of items that it belongs to in a classify task."""
    digest: str = ""
    """The digest of its files at `init`."""


class Manifest(StrictModel):
    format: int = FORMAT
    task: Literal["segments", "classify"] = "segments"
    n_segments: int = 0
    """Zero where the stimuli have no segments, as in a classify study."""
    cropped: bool = False
    labels: tuple[Label, ...]
    stimuli: tuple[Stimulus, ...] = ()
    filtered_by: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """For each model in `correct_by`, the counts of correctly classified and of all candidate images."""


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A study's directory. Any function that takes a study's path takes this too.

    Attributes
    ----------
    path : Path
        The directory.
    settings : Settings
        The contents of `study.toml`.
    manifest : Manifest
        The stimuli and labels that `init_study` froze.

    Examples
    --------
    >>> study = dn.open_study("study")
    >>> name = next(iter(study.items))
    >>> pixels, segments = study.image(name), study.segments(name)
    """

    path: Path
    settings: Settings
    manifest: Manifest

    def __repr__(self) -> str:
        return f"<Study {self.path}: {len(self.items)} images, {len(self.labels)} classes>"

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def stimuli(self) -> dict[str, Stimulus]:
        """Every image by its id, with those for practice."""
        return {stimulus.id: stimulus for stimulus in self.manifest.stimuli}

    @cached_property
    def items(self) -> dict[str, Stimulus]:
        """The stimuli that are analysed."""
        return {name: stimulus for name, stimulus in self.stimuli.items() if stimulus.role == "item"}

    @cached_property
    def labels(self) -> dict[str, Label]:
        """The classes, by name."""
        return {label.name: label for label in self.manifest.labels}

    @cached_property
    def secret(self) -> str:
        return read_text(self.path / "secret").strip()

    def require_segments(self) -> None:
        if not self.manifest.n_segments:
            raise DissonanceError(f"{self.path} is a classify study, and its images have no segments.")

    def files(self, image: str) -> list[bytes]:
        """A stimulus's PNG and, if it has one, its segment map's, checked to be as they were frozen."""
        paths = _get_stimulus_paths(self.path, image)[: 2 if self.manifest.n_segments else 1]
        contents = [path.read_bytes() if path.is_file() else b"" for path in paths]
        if compute_digest(*contents) != self.stimuli[image].digest:
            raise DissonanceError(
                f"{' or '.join(map(str, paths))} was changed or removed after init. "
                "Restore it: responses and results refer to the original."
            )
        return contents

    def image(self, image: str) -> np.ndarray:
        """An image's pixels: uint8, of shape (height, width, 3)."""
        return _decode(self.files(image)[0])

    def segments(self, image: str) -> np.ndarray:
        """The segment of each of an image's pixels, numbered from 0."""
        return _decode(self.files(image)[1]).astype(int)


def open_study(path: PathLike) -> Study:
    """Open a study that `init_study` or `dissonance init` made.

    Parameters
    ----------
    path : path
        The study's directory.

    Returns
    -------
    Study
        Its settings, labels, images and segments.

    Examples
    --------
    >>> dn.open_study("study")
    <Study study: 8 images, 4 classes>
    """
    directory = as_path(path)
    manifest = directory / "manifest.json"
    if not manifest.is_file():
        raise DissonanceError(f"{directory} is not a study. Make one with `dissonance init`.")
    try:
        stored = read_json(manifest)
        is_newer = stored["format"] > FORMAT
    except (DissonanceError, KeyError, TypeError):
        raise DissonanceError(f"{manifest} is damaged. Restore it from a backup.") from None
    if is_newer:
        raise DissonanceError(f"{directory} was made by a newer Dissonance. Upgrade to open it.")
    return Study(
        directory, read_toml(directory / "study.toml", Settings), validate(Manifest, stored, manifest)
    )


def create_study(
    path: PathLike,
    settings: Settings,
    manifest: Manifest,
    stimuli: Iterable[tuple[Stimulus, np.ndarray, np.ndarray | None]],
    populate: Callable[[Study], None] | None = None,
) -> Study:
    """Create a study atomically from `stimuli`, with their pixels and segments, and what `populate` adds."""
    from dissonance.io.images import encode_image

    with create_directory_atomically(Path(path), last="manifest.json") as temporary_directory:
        frozen = []
        for stimulus, pixels, segments in stimuli:
            arrays = [pixels] if segments is None else [pixels, segments.astype("uint8")]
            contents = [encode_image(array, compress_level=3) for array in arrays]
            for file, content in zip(
                _get_stimulus_paths(temporary_directory, stimulus.id), contents, strict=False
            ):
                write_durably(file, content)
            frozen.append(stimulus.model_copy(update={"digest": compute_digest(*contents)}))
        write_durably(temporary_directory / "study.toml", format_settings(settings), private=True)
        write_durably(temporary_directory / "secret", secrets.token_urlsafe(24) + "\n", private=True)
        write_durably(
            temporary_directory / "manifest.json",
            manifest.model_copy(update={"stimuli": tuple(frozen)}).model_dump_json(indent=1),
        )
        if populate:
            populate(open_study(temporary_directory))
    return open_study(path)


def _get_stimulus_paths(directory: Path, image: str) -> list[Path]:
    return [directory / kind / f"{image}.png" for kind in ("stimuli", "segments")]


def _decode(png: bytes) -> np.ndarray:
    import io

    import numpy as np
    from PIL import Image

    return np.array(Image.open(io.BytesIO(png)))


@contextmanager
def acquire_lock_or_fail(study: Study, command: str) -> Iterator[None]:
    """Hold the lock of `command`, or raise if another process does. It is released on exit or crash."""
    from filelock import FileLock, Timeout  # It imports asyncio, which `status` can do without.

    try:
        lock = FileLock(study.path / f".{command}.lock").acquire(blocking=False)
    except Timeout:
        raise DissonanceError(
            f"Another `dissonance {command}` is running on {study.path}. Use that one, or stop it first."
        ) from None
    with lock:
        yield


def wait_for_lock(study: Study, command: str) -> AbstractContextManager[object]:
    """Hold the lock of `command`, blocking until it is free."""
    from filelock import FileLock

    return FileLock(study.path / f".{command}.lock")
