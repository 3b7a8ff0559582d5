"""The cases to predict, from a table, a folder of volumes, a folder of DICOM files, or one file."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError, some
from .case_table import read_case_table
from .cases import VOLUME_ENDINGS, files_below, find_scans, has_images
from .sources import Source, is_dicom
from .structures import plain

TABLE_ENDINGS = (".csv", ".tsv", ".txt")
LOGGER = logging.getLogger("nnunet_ext")


@dataclass(frozen=True)
class Inputs:
    cases: dict[str, list[Source]]
    # Why each other case cannot be predicted.
    problems: dict[str, str]


def _of_table(path: Path, channels: Sequence[str]) -> Inputs:
    """Columns are matched by name, so that their order cannot swap two channels."""
    table = read_case_table(path)
    titles = {plain(title): title for title in table.channels}
    if len(set(map(plain, channels))) == len(channels) and titles.keys() >= set(map(plain, channels)):
        chosen = [titles[plain(channel)] for channel in channels]
    elif (
        len(table.channels) == len(channels)
        and len(set(channels)) == 1
        and (len(channels) > 1 or plain(channels[0]) in ("zscore", "nonorm"))
    ):
        # Such names only tell nnU-Net how to normalise.
        chosen = table.channels
    else:
        raise InputError(f"The model takes the channels {some(channels)}, and {path} has {some(table.channels)}.")
    inputs = Inputs({}, {})
    for row in table.rows:
        try:
            inputs.cases[row.case] = [Source(title, table.file(row, f"image:{title}")) for title in chosen]
        except InputError as error:
            inputs.problems[row.case] = str(error)
    return inputs


def _case_names(root: Path, cases: Sequence[Sequence[Path]], uids: Sequence[str]) -> list[str]:
    """From the folders that each case's files are in, since headers name the patient."""
    homes = [Path(os.path.commonpath([path.parent for path in paths])).relative_to(root) for paths in cases]
    names = [
        re.sub(r"[^\w.-]", "_", "_".join(home.parts) or root.resolve().name)[-100:].lstrip(".-") or "case"
        for home in homes
    ]
    counts = Counter(name.casefold() for name in names)
    return [
        name if counts[name.casefold()] == 1 else f"{name}_{hashlib.sha256(uid.encode()).hexdigest()[:8]}"
        for name, uid in zip(names, uids, strict=True)
    ]


def _of_dicom(folder: Path, channels: Sequence[str]) -> Inputs:
    """With one channel, each series that suits it is a case. With more, each frame of reference is."""
    from .dicom.catalogue import catalogue, damage_beside, suiting, volumes_by_frame

    entries, damaged = catalogue(files_below(folder))
    by_frame = volumes_by_frame(entries)
    cases = [[suiting(channel, own) for channel in channels] for own in by_frame.values()]
    cases = [[[entry]] for (found,) in cases for entry in found] if len(channels) == 1 else list(filter(any, cases))
    if not cases:
        kinds = some(sorted({entry.modality for entry in entries}))
        raise InputError(
            f"{folder} has no scan for the channels {some(channels)}" + f", only {kinds} files" * bool(kinds) + "."
        )
    used = [[entry for found in case for entry in found] for case in cases]
    if others := sum(map(len, by_frame.values())) - len({id(entry) for own in used for entry in own}):
        LOGGER.warning(f"Passing over {others} series that are not {' or '.join(channels)}.")
    paths = [[path for entry in own for path in entry.paths] for own in used]
    names, inputs = _case_names(folder, paths, [own[0].header.SeriesInstanceUID for own in used]), Inputs({}, {})
    for name, case, own in zip(names, cases, used, strict=True):
        causes = [
            f"{len(found)} series in its frame of reference could be {channel}, and images are not registered. A "
            "table of cases can name the series"
            for channel, found in zip(channels, case, strict=True)
            if len(found) != 1
        ]
        if causes := [*causes, *filter(None, (damage_beside(entry, damaged) for entry in own))]:
            inputs.problems[name] = causes[0]
        else:
            inputs.cases[name] = [
                Source(channel, entry.paths[0], tuple(entry.paths))
                for channel, entry in zip(channels, own, strict=True)
            ]
    return inputs


def find_inputs(source: Path, channels: Sequence[str], ending: str) -> Inputs:
    """`channels` and `ending` are the model's. One for pictures or TIFF stacks takes only nnU-Net's layout."""
    takes_volumes = ending.lower() in VOLUME_ENDINGS
    if takes_volumes and source.is_file():
        if source.suffix.lower() in TABLE_ENDINGS:
            return _of_table(source, channels)
        if len(channels) > 1 or is_dicom(source):
            raise InputError(f"{source} is not a whole case of {some(channels)}; give its folder, or a table as CSV.")
        stem = next(source.name[: -len(end)] for end in VOLUME_ENDINGS if source.name.lower().endswith(end))
        return Inputs({stem.removesuffix("_0000"): [Source(channels[0], source)]}, {})
    if takes_volumes and source.is_dir() and not has_images(source) and _may_hold_dicom(source):
        return _of_dicom(source, channels)
    files, problems = find_scans(source, ending, channels)
    names = [*channels, *[""] * max(map(len, files.values()), default=0)]
    # A picture is a whole scan, and must not be taken for one slice of a series that fills its folder.
    cases = {
        case: [Source(name, path, () if takes_volumes else (path,)) for name, path in zip(names, paths, strict=False)]
        for case, paths in files.items()
    }
    return Inputs(cases, problems)


def _may_hold_dicom(folder: Path) -> bool:
    """A folder of folders of NIfTI files is another slip, which needs another message."""
    known = (*VOLUME_ENDINGS, *TABLE_ENDINGS, ".json", ".md", ".pth", ".safetensors", ".pkl", ".npz", ".png")
    return any(not path.name.lower().endswith(known) for path in files_below(folder))
