"""Lets our trainers be combined with nnU-Net's variants and with a user's overrides, or refuses at once."""

import inspect
from abc import ABCMeta
from collections.abc import Mapping

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from ..core.errors import InputError


def _our_base(order: list[type]) -> type:
    return [each for each in order if isinstance(each, VariantsFirst)][-1]


class VariantsFirst(ABCMeta):
    """Puts our base trainer right above `nnUNetTrainer`, whatever the order of a subclass's bases.

    A variant changes nnU-Net's defaults and expects to be called before them. Ours are the defaults here.
    """

    def mro(cls) -> list[type]:
        order = super().mro()
        order.remove(base := _our_base(order))
        order.insert(order.index(nnUNetTrainer), base)
        return order


def _overrides(trainer_class: type, hook: str) -> list[type]:
    order = list(trainer_class.__mro__)
    return [each for each in order[: order.index(_our_base(order))] if hook in vars(each)]


def overrides(trainer_class: type, hook: str) -> bool:
    return bool(_overrides(trainer_class, hook))


def replaced_by(trainer_class: type, hook: str) -> str | None:
    """The name of a class whose override cannot be calling ours: it never names the hook, or only nnU-Net's."""
    for each in _overrides(trainer_class, hook):
        if code := getattr(inspect.unwrap(getattr(each, hook)), "__code__", None):
            goes_past_ours = nnUNetTrainer.__name__ in code.co_names and "super" not in code.co_names
            if hook not in code.co_names or goes_past_ours:
                return each.__name__
    return None


def require_kept(trainer_class: type, reasons: Mapping[str, str | None]) -> None:
    """`reasons` has, for each hook, what would be lost without ours. None if nothing would."""
    for hook, reason in reasons.items():
        if reason and (culprit := replaced_by(trainer_class, hook)):
            raise InputError(f"{culprit} replaces {hook} without calling super().{hook}, so {reason}.")
