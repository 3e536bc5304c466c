"""SLIC superpixels (Achanta et al. 2012), made an exact number, and their geometry."""

from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array
from skimage import color, measure, segmentation

from dissonance.errors import DissonanceError

MAX_SEGMENTS = 255


def segment(image: np.ndarray, n_segments: int = 50) -> np.ndarray:
    """Split an image into an exact number of connected superpixels.

    Parameters
    ----------
    image : numpy.ndarray
        uint8 RGB of shape (H, W, 3), as `read_image` gives.
    n_segments : int
        How many, from 1 to 255.

    Returns
    -------
    numpy.ndarray
        Each pixel's segment, numbered from 0, of shape (H, W).

    References
    ----------
    Achanta, Shaji, Smith, Lucchi, Fua and Süsstrunk (2012). SLIC superpixels compared to state-of-the-art
    superpixel methods. IEEE Transactions on Pattern Analysis and Machine Intelligence 34 (11).

    Examples
    --------
    >>> import numpy as np
    >>> image = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
    >>> np.unique(dn.segment(image, 4)).tolist()
    [0, 1, 2, 3]
    """
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype.kind not in "iu":
        raise DissonanceError(
            f"An image must be uint8 of shape (H, W, 3), not {image.dtype} {image.shape}. See read_image."
        )
    height, width = image.shape[:2]
    if not isinstance(n_segments, int | np.integer) or not 1 <= n_segments <= min(
        MAX_SEGMENTS, height * width
    ):
        raise DissonanceError(
            f"An image of {width}×{height} pixels cannot have {n_segments!r} segments (1 to {MAX_SEGMENTS})."
        )
    lab = color.rgb2lab(image.astype(np.float32) / 255)
    # slic scales its input to [0, 1], so the compactness is scaled too.
    compactness = 20 / max(float(np.ptp(lab)), 1)
    requested_count = 1.15 * n_segments  # slic usually returns fewer than requested.
    while round(requested_count) < height * width:
        labels = segmentation.slic(
            lab,
            round(requested_count),
            compactness,
            sigma=1,
            convert2lab=False,
            min_size_factor=0.3,
            start_label=1,
        )
        regions = measure.label(labels, connectivity=1) - 1
        if regions.max() + 1 >= n_segments:
            return _merge_smallest(regions, lab, n_segments)
        requested_count *= max(1.15, n_segments / (regions.max() + 1))
    return _merge_smallest(np.arange(height * width).reshape(height, width), lab, n_segments)


def compute_centroids(segments: np.ndarray) -> np.ndarray:
    """Each segment's mean row and column, in pixels from the top left corner: shape (n, 2)."""
    areas = np.maximum(np.bincount(segments.ravel()), 1)
    grid = np.indices(segments.shape, float)
    return np.stack([pool(grid[axis], segments) / areas + 0.5 for axis in (0, 1)], axis=1)


def pool(pixels: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """The sum of a pixel map over each segment."""
    return np.bincount(segments.ravel(), weights=pixels.ravel())


def pool_map(pixels: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """The mass of a map, at any resolution, within each segment. Pixels are shared out by area."""
    if pixels.shape != segments.shape:
        rows, columns = map(_compute_overlaps, segments.shape, pixels.shape)
        pixels = rows @ (columns @ pixels.T).T
    return pool(pixels, segments)


@lru_cache(maxsize=64)
def _compute_overlaps(new: int, old: int) -> csr_array:
    """The share of each of `old` pixels along a side that falls in each of `new`."""
    edges = np.linspace(0, old, new + 1)
    return csr_array(np.diff(np.subtract.outer(edges, np.arange(old)).clip(0, 1), axis=0))


def compute_cell_coverage(segments: np.ndarray, which: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """The share of each cell of a grid over the image that each of `which` covers: (cells, segments)."""
    rows, columns = map(_compute_overlaps, grid, segments.shape)
    areas = np.array([(rows @ (segments == number) @ columns.T).ravel() for number in which])
    return areas.T * (grid[0] * grid[1] / segments.size)


def compute_window_weights(segments: np.ndarray, which: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """How much of each segment of `which` lies in a Gaussian window on each cell of a grid over the image.

    The shape is (cells, segments). The windows' σ is 0.16 of the image's side: 36 px of 224.
    """
    rows, columns = (
        np.exp(
            -(np.subtract.outer((np.arange(cells) + 0.5) / cells, (np.arange(side) + 0.5) / side) ** 2)
            / (2 * 0.16**2)
        )
        for cells, side in zip(grid, segments.shape, strict=True)
    )
    windows = [rows @ (segments == number) @ columns.T for number in which]
    return np.reshape(windows, (len(which), grid[0] * grid[1])).T


def _merge_smallest(regions: np.ndarray, lab: np.ndarray, n_segments: int) -> np.ndarray:
    """Join the smallest region to the neighbour nearest in colour until `n_segments` remain."""
    areas = np.bincount(regions.ravel()).astype(float)
    count = len(areas)
    colours = np.stack([pool(lab[..., channel], regions) for channel in range(3)], axis=1)
    touching = np.zeros((count, count), bool)
    touching[regions[:-1], regions[1:]] = touching[regions[:, :-1], regions[:, 1:]] = True
    touching |= touching.T
    owner = np.arange(count)
    for _ in range(count - n_segments):
        small = int(areas.argmin())
        touching[small, small] = False
        near = np.flatnonzero(touching[small])
        gaps = np.linalg.norm(colours[near] / areas[near, None] - colours[small] / areas[small], axis=1)
        into = near[gaps.argmin()]
        owner[owner == small] = into
        colours[into] += colours[small]
        areas[into], areas[small] = areas[into] + areas[small], np.inf
        touching[into, near] = touching[near, into] = True
        touching[:, small] = False
    return np.unique(owner, return_inverse=True)[1][regions]
