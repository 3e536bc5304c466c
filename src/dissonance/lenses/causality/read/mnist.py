"""Handwritten digits: MNIST from IDX files or a table, or the small ones of scikit-learn."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from skimage.transform import resize
from sklearn.datasets import load_digits

from dissonance.errors import DissonanceError
from dissonance.io.columns import parse_numbers, raise_row_error
from dissonance.io.rows import HEADER_ROWS
from dissonance.io.tables import TABLE_SUFFIXES, read_grid
from dissonance.lenses.causality.measures import SIDE

MAX_DIGITS = 300_000

Digits = tuple[np.ndarray, np.ndarray]
"""Images as uint8 (n, 28, 28), and their labels from 0 to 9."""


def load_bundled_digits() -> Digits:
    """Load scikit-learn's 1,797 digits of 8×8 pixels, resized to 20×20 and padded like MNIST's."""
    digits = load_digits()
    enlarged = resize(digits.images / 16, (len(digits.images), 20, 20), order=1)
    return _validate_digits(np.pad(enlarged, [(0, 0), (4, 4), (4, 4)]), digits.target, "scikit-learn")


def read_mnist(path: Path) -> Digits:
    """Read an IDX file of images, a directory with the training set's, or a table."""
    if path.is_dir():
        matches = sorted(file for file in path.rglob("train*images*ubyte*") if file.is_file())
        if not matches:
            raise DissonanceError(f"There is no train-images-idx3-ubyte file in {path}.")
        path = matches[0]
    if not re.search(r"idx|ubyte", path.name.lower()) or {*map(str.lower, path.suffixes)} & {*TABLE_SUFFIXES}:
        return _validate_digits(*_read_table(path), path)
    images = _read_idx(path, (SIDE, SIDE))
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    for labels in (path.with_name(name), path.with_name(f"{name}.gz")):
        if labels != path and labels.is_file():
            return _validate_digits(images, _read_idx(labels, ()), path)
    raise DissonanceError(f"{path} needs its labels beside it, named with 'labels' in place of 'images'.")


def _read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Read an IDX file: a magic number, big-endian axis lengths, then bytes."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, count, *sides = np.frombuffer(file.read(8 + 4 * len(shape)), ">u4").tolist()
            if magic != 0x801 + len(shape) or tuple(sides) != shape or count > MAX_DIGITS:
                raise ValueError
            return np.frombuffer(file.read(count * SIDE ** len(shape)), np.uint8).reshape(count, *shape)
    except FileNotFoundError:
        raise DissonanceError(f"There is no file {path}.") from None
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile):
        raise DissonanceError(
            f"{path} is damaged, or is not an IDX file of up to {MAX_DIGITS:,} 28×28 digits or their labels."
        ) from None


def _read_table(path: Path) -> Digits:
    """Read rows of 784 pixels, with the label in the first or last column."""
    grid = read_grid(path)
    cells = grid.to_numpy()
    codes, distinct = pd.factorize(cells.ravel())
    numbers = (
        parse_numbers(pd.Series(distinct)).clip(-1, 1e9).to_numpy(np.float32)[codes].reshape(cells.shape)
    )
    # A title or header row has few numbers, or pandas's consecutive column indices.
    head = numbers[:HEADER_ROWS]
    is_data_row = (np.isfinite(head).sum(axis=1) > SIDE * SIDE // 2) & (np.diff(head[:, 1:700]) != 1).any(
        axis=1
    )
    first_row = int(is_data_row.argmax()) if is_data_row.any() else len(cells)
    numeric_columns = np.flatnonzero(np.isfinite(numbers[first_row:]).any(axis=0))
    if (
        len(numeric_columns) == SIDE * SIDE + 2
        and (np.diff(numbers[first_row:, numeric_columns[0]]) > 0).all()
    ):  # Row numbers.
        numeric_columns = numeric_columns[1:]
    if len(numeric_columns) != SIDE * SIDE + 1:
        raise DissonanceError(f"{path} needs rows of 784 pixels, with the digit first or last.")
    rows = numbers[first_row:, numeric_columns]
    if np.isnan(rows).any():
        row, column = np.argwhere(np.isnan(rows))[0]
        cell = cells[first_row + row, numeric_columns[column]]
        raise_row_error(
            str(path),
            grid.index[first_row + row],
            f"column {numeric_columns[column] + 1} is {cell[:60]!r}, not a number.",
        )
    names = [
        re.findall(r"\d+", name) for name in (cells[first_row - 1, numeric_columns] if first_row else [])
    ]
    if sum(not indices for indices in names) == 1:  # label, and pixel0 or 1x1 onwards, in any order.
        rows = rows[:, sorted(range(len(names)), key=lambda index: [*map(int, names[index])])]
    # The corners of a digit are nearly always blank, so the label is the end that is less often zero.
    label_first = np.count_nonzero(rows[:, 0]) >= np.count_nonzero(rows[:, -1])
    return (rows[:, 1:], rows[:, 0]) if label_first else (rows[:, :-1], rows[:, -1])


def _validate_digits(pixels: np.ndarray, labels: np.ndarray, source: object) -> Digits:
    if len(pixels) != len(labels) or not np.isin(labels, range(10)).all() or len(np.unique(labels)) < 2:
        raise DissonanceError(f"{source} needs a label from 0 to 9 for each image, and at least two digits.")
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise DissonanceError(f"{source} needs pixels from 0 to 255, or from 0 to 1.")
    pixels = pixels * 255 if pixels.max() <= 1 else pixels
    return pixels.round().astype(np.uint8).reshape(-1, SIDE, SIDE), labels.astype(int)
