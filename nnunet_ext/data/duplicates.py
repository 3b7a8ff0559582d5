"""Cases that hold the same scan under different names."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from ..scans.orientation import RAS, Turn
from ..scans.reading import Scan


def upright(scan: Scan) -> np.ndarray:
    order = scan.geometry.stored.order
    return Turn.between(order, RAS).apply(scan.voxels) if order else scan.voxels


def scan_digest(channels: Iterable[Scan]) -> bytes:
    """The same for the same values, whatever the files' type, compression and storage order."""
    return b"".join(hashlib.sha256(np.ascontiguousarray(upright(s), np.float32).data).digest() for s in channels)


def identical_scans(digests: Mapping[str, bytes]) -> list[list[str]]:
    by_digest: dict[bytes, list[str]] = {}
    for name, digest in digests.items():
        if digest:
            by_digest.setdefault(digest, []).append(name)
    return [names for names in by_digest.values() if len(names) > 1]


def label_agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Of the voxels that either marks as foreground, the share that both give the same label."""
    if first.shape != second.shape:
        return 0
    foreground = int(np.count_nonzero((first != 0) | (second != 0)))
    return 1 - int(np.count_nonzero(first != second)) / max(1, foreground)
