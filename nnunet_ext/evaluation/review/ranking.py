"""Weighs each case's signs of a fault against those of the dataset's other cases."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .label_faults import HARD, SHIFTED, SLICES_MISSING, STRUCTURE_MISSING, SWAPPED, Findings, Sign

# The least spread that a cause's strength counts as having. An earlier cause also gives the signs of later ones.
LEAST_SPREADS = {SWAPPED: 0.05, STRUCTURE_MISSING: 0.1, SHIFTED: 0.015, SLICES_MISSING: 0.03, HARD: 0.03}
# From this many spreads above the median, a sign names the cause.
SUSPECT = 3
# A low Dice that no slip explains is more often the model's fault than the label's.
HARD_WEIGHT = 0.4
# From this share of its class's median volume, a structure counts in full.
FULL_SIZE = 0.3


@dataclass(frozen=True)
class Verdict:
    suspicion: float
    # None if the case is empty on both sides.
    sign: Sign | None


def _kind(sign: Sign) -> tuple[str, int | None]:
    """Each class has its own usual Dice."""
    return sign.cause, sign.value if sign.cause == HARD else None


def _usual_volumes(findings: Mapping[str, Findings]) -> dict[int, float]:
    volumes: dict[int, list[float]] = {}
    for each in findings.values():
        for value, volume in each.labelled_volume.items():
            volumes.setdefault(value, []).extend([volume] if volume else [])
    return {value: float(np.median(own)) for value, own in volumes.items() if own}


def _strongest(
    findings: Findings, usual_volumes: Mapping[int, float]
) -> dict[tuple[str, int | None], tuple[float, Sign]]:
    strongest: dict[tuple[str, int | None], tuple[float, Sign]] = {}
    for sign in findings.signs:
        usual = None if sign.value is None else usual_volumes.get(sign.value)
        strength = sign.strength * (min(1, sign.volume / usual / FULL_SIZE) if usual else 1)
        if _kind(sign) not in strongest or strength > strongest[_kind(sign)][0]:
            strongest[_kind(sign)] = strength, sign
    return strongest


def judge(findings: Mapping[str, Findings]) -> dict[str, Verdict]:
    """By case. Medians and quartiles stand for the sound cases, so up to about a quarter may be faulty."""
    usual_volumes = _usual_volumes(findings)
    strongest = {case: _strongest(each, usual_volumes) for case, each in findings.items()}
    scales = {}
    for kind in {kind for own in strongest.values() for kind in own}:
        strengths = [own[kind][0] if kind in own else 0 for own in strongest.values() if kind in own or kind[0] != HARD]
        median, quartile = np.percentile(strengths, [50, 75], method="lower")
        # A normal distribution's quartile lies this many standard deviations from its median.
        scales[kind] = median, max((quartile - median) / 0.6745, LEAST_SPREADS[kind[0]])
    verdicts, causes = {}, list(LEAST_SPREADS)
    for case, own in strongest.items():
        scored = [((strength - scales[kind][0]) / scales[kind][1], sign) for kind, (strength, sign) in own.items()]
        slips = [(score, sign) for score, sign in scored if sign.cause != HARD]
        hard = max((each for each in scored if each[1].cause == HARD), key=lambda each: each[0], default=(0, None))
        named = [sign for score, sign in slips if score >= SUSPECT]
        suspicion = max(0, HARD_WEIGHT * hard[0], *(score for score, _ in slips))
        verdicts[case] = Verdict(
            float(suspicion), min(named, key=lambda sign: causes.index(sign.cause), default=hard[1])
        )
    return verdicts
