"""Label maps that are well-formed, and still cannot be what was meant."""

import numpy as np

# Gaps of up to this many slices, all of one length, between slices that agree this well, are slices left undrawn.
MAX_GAP, MIN_AGREEMENT, MIN_DRAWN_SLICES = 4, 0.5, 3


def surrounds_background(is_foreground: np.ndarray) -> bool:
    """As an inverted mask does: it fills most of the scan, and all its corners."""
    corners = is_foreground[np.ix_(*([0, -1],) * 3)]
    return bool(corners.all() and is_foreground.mean() > 0.5)


def drawn_every(is_annotated: np.ndarray) -> int | None:
    """The n for which only every nth slice along some axis has labels, if there is one."""
    for axis in range(3):
        drawn = np.flatnonzero(is_annotated.any(tuple(other for other in range(3) if other != axis)))
        if len(drawn) < MIN_DRAWN_SLICES:
            continue
        steps = np.diff(drawn)
        step = int(np.median(steps))
        if 1 < step <= MAX_GAP + 1 and np.mean(steps == step) >= 0.75:
            slices = np.moveaxis(is_annotated, axis, 0)[drawn]
            if 2 * (slices[1:] & slices[:-1]).sum() >= MIN_AGREEMENT * (slices[1:].sum() + slices[:-1].sum()):
                return step
    return None
