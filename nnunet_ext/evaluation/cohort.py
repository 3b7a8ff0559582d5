"""Whose scan each case is, and from which site."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import InputError
from ..data.patients import (
    patients_from_names,
    patients_from_table,
    repeat_scan_pattern,
    sites_from_table,
    table_columns,
)
from .statistics import FEW_PATIENTS, Patients

NO_SITE = "(no site)"
MAX_SITES = 200
LOGGER = logging.getLogger("nnunet_ext")


@dataclass(frozen=True)
class Cohort:
    """Both by case, and empty if nothing tells."""

    patient_of: Mapping[str, str] = field(default_factory=dict)
    site_of: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of_table(path: Path, cases: Sequence[str], ending: str) -> "Cohort":
        patients = patients_from_table(path, cases, ending) if "patient" in table_columns(path) else {}
        sites = sites_from_table(path, cases, ending)
        if len(set(sites.values())) > MAX_SITES:
            raise InputError(f"{path} names more sites than the limit of {MAX_SITES}; is that the right column?")
        return Cohort(patients, sites)

    @staticmethod
    def of_found_table(path: Path | None, cases: Sequence[str], ending: str) -> "Cohort":
        """From a table that nobody named, and that may be about other cases. If it is of no use, one line says why."""
        try:
            return Cohort.of_table(path, cases, ending) if path and path.exists() else Cohort()
        except InputError as error:
            LOGGER.warning(f"No patients or sites are taken from {path}: {error}")
            return Cohort()

    @staticmethod
    def of_names(cases: Sequence[str], pattern: str | None = None) -> "Cohort":
        """Without a pattern, by what the names plainly show."""
        pattern = pattern or repeat_scan_pattern(cases)
        return Cohort(patients_from_names(pattern, cases) if pattern else {})

    def of_repeat_scans(self) -> "Cohort":
        """An imported table that was given no patients lists each case as its own, and the names may know better."""
        has_repeats = len(set(self.patient_of.values())) < len(self.patient_of)
        return self if has_repeats else Cohort({}, self.site_of)

    def failing_that(self, other: "Cohort") -> "Cohort":
        return Cohort(self.patient_of or other.patient_of, self.site_of or other.site_of)

    def patients(self, cases: Sequence[str]) -> Patients:
        return Patients([self.patient_of.get(case, case) for case in cases])

    def by_site(self, cases: Sequence[str]) -> dict[str, list[str]]:
        sites: dict[str, list[str]] = {}
        for case in cases if self.site_of else ():
            sites.setdefault(self.site_of.get(case, NO_SITE), []).append(case)
        return dict(sorted(sites.items()))

    def notes(self, cases: Sequence[str]) -> Iterator[str]:
        count = len({self.patient_of.get(case, case) for case in cases})
        if self.patient_of:
            yield f"Intervals and tests resample {count} patients."
        else:
            yield "Intervals and tests take each case for a patient of its own, as no table, split or name shows any."
        if count < FEW_PATIENTS:
            yield "With so few patients the intervals come out too narrow, though any p-value holds."
