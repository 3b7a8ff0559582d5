"""PET in standardised uptake values by body weight."""

from collections.abc import Sequence
from datetime import datetime

import pydicom
from pydicom.valuerep import DT, TM

from ...core.errors import InputError

DAY = 86400
# Anonymisers shift some dates and not others, so for the usual tracers only the times of day are trusted.
DATES_MATTER_FROM_HALF_LIFE = 4 * 3600
# Some scanners are given grams or megabecquerels.
KILOGRAMS, BECQUERELS = (0.005, 700), (1e4, 1e11)


def _number(item: pydicom.Dataset, keyword: str, limits: tuple[float, float]) -> float:
    if not item.get(keyword) or not limits[0] <= float(item[keyword].value) <= limits[1]:
        raise InputError(f"its SUV cannot be worked out, as {keyword} is missing or in another unit")
    return float(item[keyword].value)


def _seconds_after_injection(header: pydicom.Dataset, event: str, tracer: pydicom.Dataset) -> float:
    """`event` is Series or Acquisition."""
    time, date = header.get(f"{event}Time"), header.get(f"{event}Date")
    start, dated_start = tracer.get("RadiopharmaceuticalStartTime"), tracer.get("RadiopharmaceuticalStartDateTime")
    needs_dates = float(tracer.RadionuclideHalfLife) > DATES_MATTER_FROM_HALF_LIFE
    if not (time and (date and dated_start if needs_dates else start or dated_start)):
        raise InputError("its SUV cannot be worked out, as the time of the injection or of the scan is missing")
    if needs_dates:
        return (DT(f"{date}{time}") - DT(dated_start).replace(tzinfo=None)).total_seconds()
    scan, injection = (
        datetime.combine(datetime.min, t) for t in (TM(time), TM(start) if start else DT(dated_start).time())
    )
    # A dynamic scan can begin just before the injection, and any scan after midnight.
    return ((scan - injection).total_seconds() + 3600) % DAY - 3600


def _decay_seconds(header: pydicom.Dataset, series: Sequence[pydicom.Dataset], tracer: pydicom.Dataset) -> float:
    """From the injection to the moment that the slice's values stand for."""
    match header.get("DecayCorrection"):
        case "ADMIN":
            return 0
        case "START":
            # Reprocessing gives a series a later time than its scan had.
            timed = {each.AcquisitionTime: each for each in series if each.get("AcquisitionTime")}
            starts = [_seconds_after_injection(each, "Acquisition", tracer) for each in timed.values()]
            if header.get("SeriesTime") or not starts:
                is_same_day = not starts or header.get("SeriesDate") == header.get(
                    "AcquisitionDate", header.get("SeriesDate")
                )
                starts += [_seconds_after_injection(header, "Series", tracer)] * is_same_day
            return min(starts)
        case "NONE":
            middle = float(header.get("ActualFrameDuration") or 0) / 1000 / 2
            return _seconds_after_injection(header, "Acquisition", tracer) + middle
    raise InputError("its SUV cannot be worked out, as DecayCorrection is missing")


def suv_factor(header: pydicom.Dataset, series: Sequence[pydicom.Dataset]) -> float:
    """What the values of one file are multiplied by."""
    units, kind = header.get("Units"), header.get("SUVType") or "BW"
    if (units, kind) == ("GML", "BW"):
        return 1
    if units != "BQML":
        raise InputError(
            f"its PET is in {f'SUV by {kind}' if units == 'GML' else units or 'no known unit'}; export it in Bq/ml, or "
            "as a NIfTI file in SUV by body weight"
        )
    tracer = (header.get("RadiopharmaceuticalInformationSequence") or [pydicom.Dataset()])[0]
    grams = 1000 * _number(header, "PatientWeight", KILOGRAMS)
    dose = _number(tracer, "RadionuclideTotalDose", BECQUERELS)
    half_life = _number(tracer, "RadionuclideHalfLife", (1, 1e9))
    return grams / (dose * 0.5 ** (_decay_seconds(header, series, tracer) / half_life))
