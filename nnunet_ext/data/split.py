"""Splits a raw dataset, with each patient on one side."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..core.csv_file import as_csv
from ..core.errors import InputError, some
from ..core.files import read_json, write_atomically
from ..core.threads import map_in_threads
from ..scans.cases import list_cases
from ..scans.reading import distinct_values, read_file, reader_for
from ..store import folders
from ..store.split_file import own_test_set
from .description import check_description
from .duplicates import scan_digest
from .folds import Split, balanced_split, folds_from
from .patients import DATASET_TABLE, patients_from_names, patients_from_table, sites_from_table

PUBLISHED = Path(__file__).with_name("published_splits.json")
PUBLISHED_PATIENTS = {"acdc": r"patient\d+", "covid20": r"radiopaedia_\d+_\d+|.+"}
PUBLISHED_NOTES = {
    "acdc": "The published split is one fold: train fold 0.",
    "msd_brats": "The published split is one fold: train fold 0.",
    "synapse": "No validation cases were published, so the folds divide the 18 training cases.",
    "covid20": "Kept as published, although radiopaedia_10_85902_1 and radiopaedia_10_85902_3 seem to be one "
    "patient and lie in different folds.",
}


class Splitter:
    """Splits a raw dataset."""

    def __init__(self, dataset: str, folds: int, seed: int, test_share: float | None = None) -> None:
        """Without a `test_share`, an earlier test set stays out, since its files may be in use."""
        self.dataset, self.folds, self.seed, self.test_share = dataset, folds, seed, test_share
        self.folder = folders.root(folders.RAW) / dataset
        self.dataset_json = read_json(self.folder / "dataset.json")
        problems, cases_can_be_listed = check_description(self.dataset_json)
        if not cases_can_be_listed:
            raise InputError(str(problems[0]))
        self.cases = {name: case for name, case in list_cases(self.folder, self.dataset_json).items() if case.images}
        if not self.cases:
            raise InputError(f"{self.folder} has no cases; see `nnunet-ext check -d {dataset}`.")

    def _balanced(self, patients: Mapping[str, str], pattern: str | None = None) -> Split:
        reader = reader_for(self.dataset_json, next(iter(self.cases.values())).label)

        def survey(name: str) -> tuple[set[int], bytes]:
            case = self.cases[name]
            try:
                values = distinct_values(read_file(case.label, reader, is_label=True).voxels)
                digest = scan_digest(read_file(path, reader) for path in case.channels)
                return {int(value) for value in values if value}, digest
            except Exception as error:
                raise InputError(f"Cannot read case {name}; see `nnunet-ext check -d {self.dataset}`.") from error

        surveys = dict(zip(patients, map_in_threads(survey, patients), strict=True))
        classes = {name: present for name, (present, _) in surveys.items()}
        digests = {name: digest for name, (_, digest) in surveys.items()}
        kept = own_test_set(self.dataset) if self.test_share is None else ()
        return balanced_split(patients, classes, digests, self.folds, self.seed, pattern, self.test_share or 0, kept)

    def by_table(self, path: Path) -> Split:
        arguments = path, list(self.cases), self.dataset_json["file_ending"]
        patients, sites = patients_from_table(*arguments), sites_from_table(*arguments)
        return replace(self._balanced(patients), sites=sites)

    def by_pattern(self, pattern: str) -> Split:
        return self._balanced(patients_from_names(pattern, list(self.cases)), pattern)

    def as_published(self, name: str) -> Split:
        known, name = read_json(PUBLISHED), name.lower()
        if name not in known:
            raise InputError(f"Unknown split {name!r}; --published takes {', '.join(known)}.")
        lists = known[name]
        used = [case for cases in lists.get("val_folds") or [lists["train"], lists.get("val", [])] for case in cases]
        if missing := [case for case in used if case not in self.cases]:
            raise InputError(f"{self.dataset} lacks {some(missing)}, which the published {name} split uses.")
        patients = patients_from_names(PUBLISHED_PATIENTS.get(name, ".+"), used)
        if "val_folds" in lists:
            folds = folds_from(lists["val_folds"])
        else:
            folds = (
                [{"train": lists["train"], "val": lists["val"]}] if "val" in lists else self._balanced(patients).folds
            )
        return Split(folds, patients, sorted(self.cases.keys() - set(used)), [PUBLISHED_NOTES[name]])

    def copy_test_set(self, split: Split, target: Path) -> None:
        """Into `images` and `labels`, named as `predict` and `evaluate` take them, with a table of its patients."""
        ending = self.dataset_json["file_ending"]
        for subfolder in ("images", "labels"):
            (target / subfolder).mkdir(parents=True, exist_ok=True)
        if split.patients.keys() >= set(split.held_out):
            rows = ([name, split.patients[name], split.sites.get(name)] for name in split.held_out)
            write_atomically(target / DATASET_TABLE, as_csv([["case", "patient", "site"], *rows]))
        for name in split.held_out:
            shutil.copyfile(self.cases[name].label, target / "labels" / f"{name}{ending}")
            for channel, image in self.cases[name].images.items():
                shutil.copyfile(image, target / "images" / f"{name}_{channel:04d}{ending}")
