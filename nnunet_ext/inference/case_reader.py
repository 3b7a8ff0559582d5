"""Reads a case to predict: as nnU-Net does if it is in the model's format, and otherwise as `import` does."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..scans.cases import VOLUME_ENDINGS, same_format
from ..scans.reading import OtherGrid, Scan, read_scan
from ..scans.sources import Channels, Source
from .outputs import CaseOutput

if TYPE_CHECKING:
    from ..scans.dicom.series import Series

LOGGER = logging.getLogger("nnunet_ext")


class Arrived(NamedTuple):
    scan: Scan
    # A file on the grid that the labels must have.
    template: Path
    # The first channel's, if that is DICOM.
    series: "Series | None" = None


def read_case(sources: Sequence[Source], reader: type, ending: str, output: CaseOutput) -> Arrived:
    """`reader` and `ending` are the model's."""
    paths = [source.path for source in sources]
    if all(path.name.lower().endswith(same_format(ending)) and not path.is_dir() for path in paths):
        try:
            return Arrived(read_scan(paths, reader), paths[0])
        except OtherGrid:
            if ending.lower() not in VOLUME_ENDINGS:
                raise
            LOGGER.warning(f"{output.name}: its channels are on different grids, so all are put on the first's.")
    channels = Channels.read(sources)
    # Through files, so that the model's own reader sees what it would see in an imported dataset.
    paths = channels.write(output.scratch(), "channel", ".nii")
    return Arrived(read_scan(paths, reader), paths[0], channels.series[0])
