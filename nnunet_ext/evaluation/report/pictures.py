"""A case in three planes: each channel as a grey picture, over which the browser draws the outlines."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contourpy import contour_generator
from PIL import Image

from ...core.errors import InputError
from ...scans.geometry import Geometry
from ...scans.meanings import channel_names
from ..case_scans import ScanOf
from ..folder_scores import Scorer
from ..metrics import Structures, structure_mask
from .views import CaseView, Plane, view_case

# After Okabe and Ito, without their dark blue, which is lost on a scan.
COLOURS = ("#FFA500", "#3DB8FF", "#00D68F", "#FF7AC8", "#F0E442", "#FF4A1F", "#FFFFFF")
MAX_PIXELS = 320
MAX_CHANNELS = 8
FLAT = 1.6
# With more structures than colours, those within this many millimetres of the trouble are outlined.
NEAR_MM = 15
# Of a speckled structure, the longest outlines are kept up to this many points.
MAX_POINTS = 1500


@dataclass(frozen=True)
class Outline:
    colour: str
    # SVG's, in half voxels.
    path: str
    is_dashed: bool


@dataclass(frozen=True)
class Panel:
    source: str
    # In voxels.
    shape: tuple[int, ...]
    height_mm: float
    width_mm: float
    outlines: Sequence[Outline]


@dataclass(frozen=True)
class CasePicture:
    title: str
    remarks: Sequence[str]
    # Each row's caption, and its columns of planes.
    rows: Sequence[tuple[str, Sequence[Sequence[Panel]]]]
    # Each structure's colour.
    legend: Mapping[str, str]


def embedded(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _grey(image: np.ndarray, black: float, white: float) -> str:
    picture = Image.fromarray(
        np.interp(image, (black, white if white > black else black + 1), (0, 255)).astype(np.uint8)
    )
    picture.thumbnail((MAX_PIXELS, MAX_PIXELS))
    picture.save(content := io.BytesIO(), "jpeg", quality=88, optimize=True)
    return embedded(content, "jpeg")


def outline_path(mask: np.ndarray) -> str:
    """Along the edge of the mask's voxels, with no point in the middle of a straight run."""
    lines, paths, left = contour_generator(z=np.pad(mask, 1).astype(float)).lines(0.5), [], MAX_POINTS
    for line in sorted(map(np.asarray, lines), key=len, reverse=True):
        points = np.rint(2 * line - 1).astype(int)
        turns = np.diff(points, 2, axis=0).any(1)
        points = points[np.concatenate([[True], turns, [False]])]
        steps = " ".join(map(str, np.diff(points, axis=0).ravel().tolist())).replace(" -", "-")
        paths.append(f"M{points[0, 0]} {points[0, 1]}l{steps}z")
        if (left := left - len(points)) < 0:
            break
    return "".join(paths)


def _outlines(plane: Plane, titles: Sequence[str], structures: Structures) -> list[Outline]:
    return [
        Outline(colour, outline_path(mask), is_dashed=number > 0)
        for number, title in enumerate(titles)
        for values, colour in zip(structures.values(), COLOURS, strict=False)
        if (mask := structure_mask(plane.segmentations[title], values)).any()
    ]


def _row(view: CaseView, channel: int, titles: Sequence[str], structures: Structures) -> list[list[Panel]]:
    """Flat side views share a column, which leaves more room for all."""
    panels = [
        Panel(
            _grey(plane.channels[channel], *view.grey_ranges[channel]),
            plane.channels.shape[1:],
            plane.height_mm,
            plane.width_mm,
            _outlines(plane, titles, structures),
        )
        for plane in view.planes
    ]
    are_flat = len(panels) > 2 and sum(panel.height_mm for panel in panels[1:]) <= FLAT * panels[0].height_mm
    return [panels[:1], panels[1:]] if are_flat else [[panel] for panel in panels]


def _near(structures: Structures, maps: Sequence[np.ndarray], grid: Geometry, voxel: Sequence[int]) -> Structures:
    if len(structures) <= len(COLOURS):
        return structures
    reach = np.ceil(NEAR_MM / grid.spacing).astype(int)
    around = np.stack(
        [each[*(slice(max(0, i - n), i + n + 1) for i, n in zip(voxel, reach, strict=True))] for each in maps]
    )
    at_voxel = {int(each[tuple(voxel)]) for each in maps}
    weights = {
        name: (bool(at_voxel & {*own}), int(structure_mask(around, own).sum())) for name, own in structures.items()
    }
    nearest = sorted(structures, key=weights.__getitem__, reverse=True)[: len(COLOURS)]
    return {name: structures[name] for name in nearest if weights[name][1]} or {nearest[0]: structures[nearest[0]]}


@dataclass(frozen=True)
class Painter:
    scorer: Scorer
    reader: type
    scan_of: ScanOf

    def read(self, files: Mapping[str, Path]) -> tuple[dict[str, np.ndarray], Geometry]:
        read = {title: self.scorer.read_labels(path, self.reader) for title, path in files.items()}
        return {title: labels for title, (labels, _) in read.items()}, list(read.values())[-1][1]

    def _channels(self, case: str, grid: Geometry) -> tuple[np.ndarray, list[str]]:
        """Black if the scan cannot be shown, and then a remark says why."""
        try:
            scan = self.scan_of(case, self.reader)
            if difference := scan.geometry.difference(grid):
                raise InputError(f"it is on another grid than the labels: {difference}")
        except InputError as error:
            return np.zeros((1, *grid.shape), np.uint8), [f"The scan is not shown, as {error}."]
        return scan.voxels[:MAX_CHANNELS], []

    def paint(
        self,
        case: str,
        title: str,
        remarks: Sequence[str],
        segmentations: Mapping[str, np.ndarray],
        grid: Geometry,
        voxel: Sequence[int],
    ) -> CasePicture:
        """The first segmentation is drawn solid, and the second dashed on every channel. Each other gets one row."""
        channels, lacks = self._channels(case, grid)
        structures = _near(self.scorer.structures, list(segmentations.values()), grid, voxel)
        view = view_case(channels, grid, segmentations, [v for values in structures.values() for v in values], voxel)
        names, titles = channel_names(self.scorer.dataset_json), list(segmentations)
        if len(names) != len(channels):
            names = [f"channel {number}" for number in range(len(channels))]
        rows = []
        for shown, numbers in [
            (titles[:2], range(len(channels))),
            *(([titles[0], other], [0]) for other in titles[2:]),
        ]:
            for number in numbers:
                caption = [*shown[1:] * (len(titles) > 2), *[names[number]] * (len(channels) > 1)]
                rows.append((", ".join(caption), _row(view, number, shown, structures)))
        return CasePicture(title, [*remarks, *lacks], rows, dict(zip(structures, COLOURS, strict=False)))
