"""The problems that one case of a raw dataset shows by itself, and what it takes to compare it with the others."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import some
from ..scans.cases import RawCase
from ..scans.geometry import Geometry
from ..scans.plausibility import Levels, flat_or_repeated
from ..scans.reading import NotOneVolume, Scan, distinct_values, read_file, reason_for
from .duplicates import scan_digest
from .mask_shapes import drawn_every, surrounds_background

# A cause and its fix.
Finding = tuple[str, str]


@dataclass
class CheckedCase:
    findings: list[Finding] = field(default_factory=list)
    # These three only if all its images can be read.
    digest: bytes = b""
    geometry: Geometry | None = None
    levels: list[Levels] = field(default_factory=list)
    surrounds_background: bool = False


@dataclass(frozen=True)
class CaseChecker:
    reader: type
    # Each is None if dataset.json does not say.
    channels: int | None
    labels: set[int] | None
    ignore_label: int | None

    def _channel_problems(self, case: RawCase) -> Iterator[Finding]:
        if not case.images:
            yield "it has a label but no image", "Add CASE_0000 to imagesTr, or remove the label."
        # One colour picture holds several channels.
        elif self.channels and self.reader.__name__ != "NaturalImage2DIO":
            expected = set(range(self.channels))
            for channel in sorted(expected - case.images.keys()):
                yield f"channel {channel:04d} is missing", "Add that image, or remove the case."
            for channel in sorted(case.images.keys() - expected):
                yield f"channel {channel:04d} is not in channel_names", "Declare it in dataset.json, or remove it."

    def _label_problems(self, voxels: np.ndarray) -> Iterator[Finding]:
        values = distinct_values(voxels)
        values = values[np.isfinite(values)]
        whole = values == np.round(values)
        if not whole.all():
            found = some(f"{value:g}" for value in values[~whole])
            yield f"the label has non-integer values ({found})", "Resample labels with nearest-neighbour interpolation."
        if self.labels and (undeclared := sorted({int(value) for value in values[whole]} - self.labels)):
            yield f"the label has undeclared values ({some(undeclared)})", "Declare them in dataset.json, or relabel."
        if step := drawn_every(voxels != 0):
            yield (
                f"the label is drawn on only one slice in {step}, so the others would be learnt as background",
                "Interpolate it, or give those slices the ignore label.",
            )

    def _read_files(self, case: RawCase, findings: list[Finding]) -> list[Scan | None]:
        """The channels and then the label, with None for each that cannot be used."""
        scans: list[Scan | None] = []
        first: tuple[str, Geometry] | None = None
        for path in [*case.channels, case.label]:
            name, scan = f"{'label' if path is case.label else 'image'} {path.name}", None
            try:
                scan = read_file(path, self.reader, is_label=path is case.label)
            except NotOneVolume as error:
                findings.append((f"{name} cannot be used: {error}", "Save each 3D volume as its own file."))
            except Exception as error:
                if path.exists() or path.is_symlink():
                    findings.append((f"{name} is truncated or unreadable ({reason_for(error)})", "Copy it again."))
                else:
                    findings.append((f"{name} is missing", "Add it, or remove the case."))
            if scan:
                first = first or (name, scan.geometry)
                if difference := scan.geometry.difference(first[1]):
                    cause = f"{name} is on another grid than {first[0]}: {difference}"
                    findings.append((cause, "Resample it onto that image's grid, as `nnunet-ext import` does."))
                if count := scan.voxels.size - np.count_nonzero(np.isfinite(scan.voxels)):
                    findings.append((f"{name} has {count} NaN or inf voxels", "Replace them with a background value."))
                    scan = None
            scans.append(scan)
        return scans

    def __call__(self, case: RawCase) -> CheckedCase:
        checked = CheckedCase(list(self._channel_problems(case)))
        *images, label = self._read_files(case, checked.findings)
        if label:
            voxels = label.voxels[0]
            checked.findings += self._label_problems(voxels)
            checked.surrounds_background = surrounds_background((voxels != 0) & (voxels != self.ignore_label))
        readable = [image for image in images if image]
        if readable and len(readable) == len(images):
            channels = [channel for image in readable for channel in image.voxels]
            checked.digest, checked.geometry = scan_digest(readable), readable[0].geometry
            checked.levels = [Levels.of(channel) for channel in channels]
            fix = "Export the right image, or remove the case."
            checked.findings += [(cause, fix) for cause in flat_or_repeated(channels, checked.levels)]
        return checked
