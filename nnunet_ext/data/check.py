"""Finds every problem of a raw dataset in one pass."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import some
from ..core.files import read_json
from ..core.threads import map_in_threads
from ..scans.cases import IMAGE_ENDINGS, RawCase, list_cases
from ..scans.plausibility import HOUNSFIELD_LOW, Levels, UsualChannel, UsualSize, unusual_intensities
from ..scans.reading import read_file, reader_for
from .case_check import CaseChecker, CheckedCase
from .description import check_description, declared_labels
from .duplicates import identical_scans, label_agreement, scan_digest, upright
from .patients import DATASET_TABLE, patients_from_names, repeat_scan_pattern
from .problems import Problem

SECOND_ANNOTATION_AGREEMENT = 0.9
# Channels whose values have a unit, and channels that show a body.
CALIBRATED, CLINICAL = r"(?i)(ct|pet|pt|suv\w*|adc|nonorm)$", r"(?i)ct$|pet|suv|mr|t[12]|flair|adc|dwi"
MIN_BODY_MM = 1
# The percentage of cases at either end of the spacings that may be wrong without hiding each other.
WRONG_SPACINGS = 25
MIN_CASES_TO_COMPARE = 3


def _duplicates(checked: Mapping[str, CheckedCase], cases: Mapping[str, RawCase], reader: type) -> Iterator[Problem]:
    """A scan that was annotated twice is good data. A plain copy is not, nor a scan under another's label."""
    for first, *others in identical_scans({name: case.digest for name, case in checked.items()}):
        for name in others:
            cause, agreement = f"its images are a duplicate of those of {first}", 0.0
            if not (checked[first].findings or checked[name].findings):
                labels = (upright(read_file(cases[each].label, reader, is_label=True)) for each in (first, name))
                agreement = label_agreement(*labels)
            if SECOND_ANNOTATION_AGREEMENT <= agreement < 1:
                cause += f", annotated a second time ({agreement:.0%} agreement)"
                yield Problem(name, cause, "Both must stay in one fold; nnunet-ext split sees to that.", is_error=False)
            else:
                yield Problem(name, cause, "Remove the copy, or put the right scan in its place.")


def _in_test_set(checked: Mapping[str, CheckedCase], tests: Mapping[str, RawCase], reader: type) -> Iterator[Problem]:
    def digest(case: RawCase) -> bytes:
        # Prediction names a test case that cannot be read.
        with suppress(Exception):
            return scan_digest(read_file(path, reader) for path in case.channels)
        return b""

    test_cases = dict(zip(map_in_threads(digest, tests.values()), tests, strict=True))
    for name, case in checked.items():
        if case.digest and case.digest in test_cases:
            cause = f"its images are also in imagesTs, as {test_cases[case.digest]}, so test results would be too good"
            yield Problem(name, cause, "Remove it from one of the two.")


def _unlike_the_others(checked: Mapping[str, CheckedCase], channels: Sequence[str]) -> Iterator[Problem]:
    whole = {name: case for name, case in checked.items() if len(case.levels) == len(channels)}
    geometries = {name: case.geometry for name, case in whole.items() if case.geometry}
    if len(geometries) < MIN_CASES_TO_COMPARE:
        return
    medians = np.median([[astuple(levels) for levels in case.levels] for case in whole.values()], axis=0)
    usual = [
        UsualChannel(name, Levels(*levels), bool(re.match(CALIBRATED, name)))
        for name, levels in zip(channels, medians, strict=True)
    ]
    size = UsualSize.of(
        [g.spacing for g in geometries.values()], [g.shape for g in geometries.values()], WRONG_SPACINGS
    )
    for name, geometry in geometries.items():
        for cause in unusual_intensities(whole[name].levels, usual):
            yield Problem(name, cause, "Export it as the others were, or correct the files' channel numbers.")
        for cause in size.unusual(geometry.spacing, geometry.shape):
            yield Problem(name, cause, "Correct the spacing in its headers.")
    if size.median_size.max() < MIN_BODY_MM and any(re.search(CLINICAL, name) for name in channels):
        cause = f"its scans measure only {size.median_size.max():.2g} mm, so their spacing is in another unit"
        yield Problem("imagesTr", cause, "Write it in millimetres.")
    is_signed = {channel.name: channel.levels.low < HOUNSFIELD_LOW for channel in usual}
    lacking = [name for name in channels if name.casefold() == "ct" and not is_signed[name]]
    if lacking and (signed := [name for name in channels if is_signed[name] and re.match("(?i)pet|suv", name)]):
        cause = f"the channel named {signed[0]} holds Hounsfield units and {lacking[0]} does not, so they seem swapped"
        yield Problem("dataset.json", cause, "Correct channel_names.")


def _inverted_masks(checked: Mapping[str, CheckedCase]) -> Iterator[Problem]:
    inverted = [name for name, case in checked.items() if case.surrounds_background]
    cause, fix = "the label fills most of the scan and all its corners, so it seems inverted", "Background must be 0."
    if 2 * len(inverted) > len(checked):
        # Some tasks, such as in microscopy, do label nearly everything.
        yield Problem("labelsTr", f"in {len(inverted)} cases {cause}", fix, is_error=False)
    else:
        yield from (Problem(name, cause, fix) for name in inverted)


def _stray_files(folder: Path, dataset_json: Mapping[str, Any], cases: Mapping[str, RawCase]) -> Iterator[Problem]:
    if "dataset" in dataset_json:
        return
    ending = dataset_json["file_ending"]
    used = {path for case in cases.values() for path in [case.label, *case.channels]}
    stray = sorted({*folder.glob("imagesTr/*"), *folder.glob("labelsTr/*")} - used)
    if hidden := [path.name for path in stray if path.name.startswith(".") and path.name.endswith(ending)]:
        cause = f"nnU-Net's preprocessing will fail on {some(hidden, 2)}, which macOS makes and which are no scans"
        yield Problem("hidden files", cause, f"Delete them: find {shlex.quote(str(folder))} -name '._*' -delete", False)
    for path in (path for path in stray if not path.name.startswith(".")):
        where = f"{path.parent.name}/{path.name}"
        if path.name.endswith(ending):
            yield Problem(where, "its name lacks a four-digit channel number", f"Name it CASE_0000{ending}.")
        # TIFF stacks keep their spacing in a JSON file beside them.
        elif path.suffix != ".json":
            is_case = path.name.lower().endswith(IMAGE_ENDINGS) and bool(re.search(r"_\d{4}\.", path.name))
            yield Problem(where, f"it does not end in {ending} and is ignored", "Convert it if it is a case.", is_case)


def _repeat_scans(names: Sequence[str]) -> Iterator[Problem]:
    if pattern := repeat_scan_pattern(names):
        patients = defaultdict(list)
        for name, patient in patients_from_names(pattern, names).items():
            patients[patient].append(name)
        repeats = [" + ".join(cases) for cases in patients.values() if len(cases) > 1]
        yield Problem(
            "case names",
            f"{len(repeats)} groups look like repeat scans of one patient ({some(repeats, 2)})",
            "Our trainers and crossval keep each in one fold. For a stock trainer, run nnunet-ext split first.",
            is_error=False,
        )


def check_dataset(folder: Path) -> tuple[int, list[Problem]]:
    """The number of cases, and all problems."""
    dataset_json = read_json(folder / "dataset.json")
    problems, cases_can_be_listed = check_description(dataset_json)
    if not cases_can_be_listed:
        return 0, problems
    cases = list_cases(folder, dataset_json)
    with_images = [case for case in cases.values() if case.images]
    if not with_images:
        fix = "Add the images, or correct file_ending."
        problems.append(Problem("imagesTr", f"it holds no file named CASE_0000{dataset_json['file_ending']}", fix))
    elif dataset_json.get("numTraining", len(with_images)) != len(with_images):
        cause = f"numTraining is {dataset_json['numTraining']!r}, but there are {len(with_images)} cases"
        problems.append(Problem("dataset.json", cause, "Correct it, or add the missing cases."))
    named = dataset_json.get("channel_names", dataset_json.get("modality"))
    channels = [str(name) for name in named.values()] if isinstance(named, dict) else []
    reader, labels = (
        reader_for(dataset_json, with_images[0].channels[0] if with_images else None),
        declared_labels(dataset_json),
    )
    checker = CaseChecker(reader, len(channels), labels, dataset_json["labels"].get("ignore") if labels else None)
    checked = dict(zip(cases, map_in_threads(checker, cases.values()), strict=True))
    return len(cases), [
        *problems,
        *_stray_files(folder, dataset_json, cases),
        *(Problem(name, *finding) for name, case in checked.items() for finding in case.findings),
        *_unlike_the_others(checked, channels),
        *_inverted_masks(checked),
        *_duplicates(checked, cases, reader),
        *_in_test_set(checked, list_cases(folder, dataset_json, "Ts"), reader),
        *(() if (folder / DATASET_TABLE).exists() else _repeat_scans(list(cases))),
    ]
