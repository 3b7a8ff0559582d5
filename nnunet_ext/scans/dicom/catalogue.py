"""Which series, structure sets and segmentations a folder holds."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from pydicom.misc import is_dicom

from ...core.errors import InputError
from ..cases import files_below

LABEL_MODALITIES = ("RTSTRUCT", "SEG")
# The modality that a channel's name asks for.
MODALITY_OF_NAME = {"PT": r"pet|pt$|suv", "CT": r"(cb|ce|nc)?ct(?![b-z])", "MR": r"mr|t[12]|flair|adc|dwi"}
CATALOGUED = (
    *("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "Modality", "ImageType"),
    *("SeriesNumber", "SeriesDescription", "NumberOfFrames", "Rows", "SamplesPerPixel", "PatientID", "PatientName"),
)


@dataclass
class Entry:
    """A series of images, or one file of labels."""

    header: pydicom.Dataset
    # By their instance's UID, so that a copy of a file counts once.
    files: dict[str, Path] = field(default_factory=dict)

    @property
    def paths(self) -> list[Path]:
        return sorted(self.files.values())

    @property
    def modality(self) -> str:
        return str(self.header.Modality)

    @property
    def patient(self) -> tuple[str, ...]:
        """Only to compare with others. Where neither ID nor name is left, a study is all that is known of one."""
        known = str(self.header.get("PatientID") or ""), str(self.header.get("PatientName") or "")
        return known if any(known) else (str(self.header.get("StudyInstanceUID")),)

    @property
    def frame(self) -> str | None:
        return self.header.get("FrameOfReferenceUID")

    @property
    def is_volume(self) -> bool:
        """Scouts, screenshots, reports and doses are not."""
        header = self.header
        has_slices = len(self.files) > 1 or int(header.get("NumberOfFrames") or 1) > 1
        is_grey_image = "Rows" in header and header.get("SamplesPerPixel", 1) == 1 and bool(self.frame)
        return has_slices and is_grey_image and self.modality not in (*LABEL_MODALITIES, "RTDOSE")


def is_dicom_file(path: Path) -> bool:
    """Old files have no preamble, and are known by their ending alone."""
    return path.suffix.lower() in (".dcm", ".ima") or is_dicom(path)


def read_header(path: Path, tags: Sequence[str] | None = None) -> pydicom.Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=list(tags) if tags else None)


def _catalogued(path: Path) -> pydicom.Dataset | None:
    """None for the index of a disc."""
    try:
        header = read_header(path, CATALOGUED)
        if header.file_meta.get("MediaStorageSOPClassUID") == pydicom.uid.MediaStorageDirectoryStorage:
            return None
        if header.SOPInstanceUID and header.SeriesInstanceUID and header.Modality:
            return header
    except Exception as error:
        raise InputError(f"the DICOM file {path.name} is damaged") from error
    raise InputError(f"the DICOM file {path.name} names no series")


def catalogue(paths: Iterable[Path]) -> tuple[list[Entry], dict[Path, str]]:
    """The entries by their series' number, and why other DICOM files cannot be used."""
    entries: dict[str, Entry] = {}
    damaged = {}
    for path in filter(is_dicom_file, paths):
        try:
            header = _catalogued(path)
        except InputError as error:
            damaged[path] = str(error)
            continue
        if header and "LOCALIZER" not in (header.get("ImageType") or ()):
            key = header.SOPInstanceUID if header.Modality in LABEL_MODALITIES else header.SeriesInstanceUID
            entries.setdefault(key, Entry(header)).files.setdefault(header.SOPInstanceUID, path)
    return sorted(entries.values(), key=lambda entry: (entry.header.get("SeriesNumber") or 0, entry.paths)), damaged


def volumes_by_frame(entries: Iterable[Entry]) -> dict[tuple, list[Entry]]:
    """By patient and frame of reference, since an anonymiser may give all patients one frame."""
    grouped: dict[tuple, list[Entry]] = {}
    for entry in entries:
        if entry.is_volume:
            grouped.setdefault((entry.patient, entry.frame), []).append(entry)
    return grouped


def damage_beside(entry: Entry, damaged: dict[Path, str]) -> str | None:
    """A damaged file may be the series' first or last slice, whose absence leaves no gap."""
    folders = {path.parent for path in entry.paths}
    return next((cause for path, cause in damaged.items() if path.parent in folders), None)


def suiting(channel: str, entries: Iterable[Entry]) -> list[Entry]:
    """The series that can be this channel: by modality, and then by the channel's name in their descriptions."""
    asked = next((modality for modality, name in MODALITY_OF_NAME.items() if re.match(name, channel.lower())), None)
    series = [entry for entry in entries if entry.is_volume and asked in (None, entry.modality)]
    word = re.compile(rf"(?<![a-z\d]){re.escape(channel)}w?(?![a-z\d])", re.IGNORECASE)
    described = [entry for entry in series if word.search(str(entry.header.get("SeriesDescription") or ""))]
    # That one CT has "CT" in its description says nothing against another.
    return described if described and asked in (None, "MR") and not channel.lower().startswith("mr") else series


def find_series(path: Path, channel: str) -> Entry:
    """The one series in a folder that suits the channel, or the series that a file belongs to."""
    if path.is_dir():
        entries, damaged = catalogue(files_below(path))
        found = suiting(channel, entries)
    else:
        uid = read_header(path, CATALOGUED).get("SeriesInstanceUID")
        entries, damaged = catalogue(sibling for sibling in sorted(path.parent.iterdir()) if sibling.is_file())
        found = [entry for entry in entries if entry.is_volume and entry.header.SeriesInstanceUID == uid]
    if len(found) > 1:
        raise InputError(f"it holds {len(found)} series that could be {channel}; name one file of the right one")
    if not found:
        kinds = ", ".join(sorted({entry.modality for entry in entries}))
        raise InputError(f"it holds no DICOM volume for {channel}" + f", only {kinds} files" * bool(kinds))
    if cause := damage_beside(found[0], damaged):
        raise InputError(cause)
    return found[0]


def find_labels(path: Path) -> Entry:
    """A structure set or a segmentation, or the only one in a folder."""
    entries, damaged = catalogue(files_below(path) if path.is_dir() else [path])
    found = [entry for entry in entries if entry.modality in LABEL_MODALITIES]
    if len(found) != 1:
        cause = f"it holds {len(found)} RTSTRUCT or SEG files, and must be or hold one"
        raise InputError(next(iter(damaged.values()), cause))
    return found[0]
