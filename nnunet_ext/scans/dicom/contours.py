"""Between a slice's mask and its outlines. Points are (row, column), and pixels' centres are at whole numbers."""

from collections.abc import Iterable, Iterator

import numpy as np


def fill(outlines: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie within an odd number of outlines, so that one inside another is a hole."""
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    for outline in outlines:
        edges = np.stack([outline, np.roll(outline, -1, 0)], 1)
        # From its upper end, an edge that is walked both ways crosses a row at the same place both times.
        upper, lower = np.take_along_axis(edges, edges[..., :1].argsort(1), 1).transpose(1, 0, 2)
        first, stop = (np.ceil(end[:, 0]).clip(0, shape[0]).astype(int) for end in (upper, lower))
        counts = stop - first
        edge = np.repeat(np.arange(len(edges)), counts)
        rows = first[edge] + np.arange(len(edge)) - np.repeat(counts.cumsum() - counts, counts)
        rise, run = (lower - upper)[edge].T
        columns = upper[edge, 1] + (rows - upper[edge, 0]) * run / rise
        np.bitwise_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(crossings, 1)[:, :-1].astype(bool)


def _corners(outline: np.ndarray) -> np.ndarray:
    before, after = outline - np.roll(outline, 1, 0), np.roll(outline, -1, 0) - outline
    return outline[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]


def _with_hole(outer: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Joined by a slit of no width. Some planning systems would fill a hole that had an outline of its own."""
    start = np.linalg.norm(outer - hole[0], axis=1).argmin()
    return np.concatenate([outer[: start + 1], hole, hole[:1], outer[start:]])


def trace(mask: np.ndarray) -> Iterator[np.ndarray]:
    """One outline for each island, halfway between the centres of its pixels and those of its neighbours."""
    # These take long to import, and reading needs neither.
    from scipy.ndimage import find_objects, label
    from skimage.measure import find_contours

    islands, _ = label(mask)
    for number, box in enumerate(find_objects(islands), start=1):
        closed = find_contours(np.pad(islands[box] == number, 1), 0.5, fully_connected="low")
        outline, *holes = sorted((_corners(each[:-1]) for each in closed), key=lambda each: each[:, 0].min())
        for hole in holes:
            outline = _with_hole(outline, hole)
        yield outline + [side.start - 1 for side in box]
