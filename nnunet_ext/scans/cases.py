"""Finds the cases in a folder: a raw dataset's, those to predict, and label files."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from . import nifti

VOLUME_ENDINGS = (*nifti.ENDINGS, ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl", ".hdr", ".mnc")
IMAGE_ENDINGS = (*VOLUME_ENDINGS, ".png", ".bmp", ".tif", ".tiff")


@dataclass
class RawCase:
    label: Path
    images: dict[int, Path] = field(default_factory=dict)

    @property
    def channels(self) -> list[Path]:
        return [self.images[channel] for channel in sorted(self.images)]


def composed(text: str) -> str:
    """macOS writes the ü of a file's name as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", text)


def visible_files(folder: Path) -> list[Path]:
    """Broken links count. Hidden files do not, such as the `._` twins that macOS makes."""
    return sorted(path for path in folder.glob("*") if not path.name.startswith(".") and not path.is_dir())


def files_below(folder: Path) -> list[Path]:
    """At any depth, but for hidden ones."""
    files = (path for path in folder.rglob("*", recurse_symlinks=True) if path.is_file())
    return sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def has_images(folder: Path) -> bool:
    return any(path.name.lower().endswith(VOLUME_ENDINGS) for path in visible_files(folder))


def list_cases(folder: Path, dataset_json: Mapping[str, Any], part: str = "Tr") -> dict[str, RawCase]:
    """A raw dataset's, by name and in order. A case counts if it has an image or a label: the other may be missing."""
    if "dataset" in dataset_json and part == "Tr":
        return {
            name: RawCase(
                folder / os.path.expandvars(files["label"]),
                {channel: folder / os.path.expandvars(image) for channel, image in enumerate(files["images"])},
            )
            for name, files in sorted(dataset_json["dataset"].items())
        }
    ending, labels = dataset_json["file_ending"], folder / f"labels{part}"
    label_files = (path for path in visible_files(labels) if path.name.endswith(ending))
    cases = {path.name.removesuffix(ending): RawCase(path) for path in label_files}
    for path in visible_files(folder / f"images{part}"):
        if match := re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", path.name):
            cases.setdefault(match[1], RawCase(labels / f"{match[1]}{ending}")).images[int(match[2])] = path
    return dict(sorted(cases.items()))


def same_format(ending: str) -> tuple[str, ...]:
    """The endings, in lower case, that are as good as this one."""
    return nifti.ENDINGS if ending.lower() in nifti.ENDINGS else (ending.lower(),)


def _image_files(folder: Path, ending: str, failing_that: Sequence[str] = ()) -> tuple[dict[str, Path], dict[str, str]]:
    """By their names without the ending: the files of this format, and why each other image cannot be used."""
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.")
    accepted = same_format(ending)
    files: dict[str, Path] = {}
    others: dict[str, Path] = {}
    twins, other_formats = {}, {}
    for path in visible_files(folder):
        if found := next((end for end in (*accepted, *IMAGE_ENDINGS) if path.name.lower().endswith(end)), None):
            stem = path.name[: -len(found)]
            if found not in (*accepted, *failing_that):
                other_formats[stem] = f"{path.name} is not a {ending} file"
            elif (first := (files if found in accepted else others).setdefault(stem, path)) != path:
                twins[stem] = f"it has both {first.name} and {path.name}; keep one"
    files = others | files
    problems = {stem: problem for stem, problem in other_formats.items() if stem not in files} | twins
    return {stem: path for stem, path in files.items() if stem not in problems}, problems


def find_label_files(folder: Path, ending: str) -> tuple[dict[str, Path], dict[str, str]]:
    """Each case's file, and why other files that look like labels cannot be used."""
    files, problems = _image_files(folder, ending)
    # A preview picture beside volumes is no case.
    problems = {stem: problem for stem, problem in problems.items() if not re.search(r"\.(png|bmp) is not", problem)}
    return {composed(k): path for k, path in files.items()}, {composed(k): text for k, text in problems.items()}


def _channel_of(stem: str, channels: Sequence[str], is_numbered: bool) -> tuple[str, int] | None:
    """The case and the channel's number, from `CASE_0001`, `CASE_PET`, or any name if there is only one channel."""
    if (is_numbered or len(channels) > 1) and (match := re.fullmatch(r"(.+)_(\d{4})", stem)):
        return match[1], int(match[2])
    if len(channels) == 1:
        return stem, 0
    named = {
        n: match
        for n, name in enumerate(channels)
        if (match := re.fullmatch(rf"(?i)(.+)[_. -]{re.escape(name)}", stem))
    }
    return next((match[1], number) for number, match in named.items()) if len(named) == 1 else None


def find_scans(folder: Path, ending: str, names: Sequence[str]) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Each case's files by channel, and why other files that look like scans cannot be used."""
    takes_volumes = ending.lower() in VOLUME_ENDINGS
    files, unusable = _image_files(folder, ending, VOLUME_ENDINGS if takes_volumes else ())
    is_numbered = any(stem.endswith("_0000") for stem in [*files, *unusable])
    # Beside numbered scans, a file with a plain name is more likely somebody's labels than a scan.
    by_name = names if takes_volumes and not is_numbered else ()
    channels: dict[str, dict[int, Path]] = {}
    problems, without_channel = {}, {}
    for stem in sorted([*files, *unusable]):
        found = _channel_of(stem, by_name, is_numbered or not takes_volumes)
        if found and stem in files:
            if (first := channels.setdefault(found[0], {}).setdefault(found[1], files[stem])) != files[stem]:
                problems[found[0]] = f"it has both {first.name} and {files[stem].name}; keep one"
        elif found and (is_numbered or not re.search(r"\.(png|bmp) is not", unusable[stem])):
            problems[found[0]] = unusable[stem]
        elif stem in files:
            without_channel[stem] = f"{files[stem].name} has no channel number, such as _0000"
    for name, paths in channels.items():
        if sorted(paths) != list(range(len(paths))):
            problems.setdefault(name, f"its files have the channel numbers {sorted(paths)}, which must count up from 0")
    problems |= {name: problem for name, problem in without_channel.items() if name not in channels}
    if not channels:
        hint = "".join(f": {problem}" for problem in list(problems.values())[:1])
        raise InputError(f"{folder} has no files named CASE_0000{ending}{hint}.")
    return {
        name: [paths[n] for n in sorted(paths)] for name, paths in channels.items() if name not in problems
    }, problems
