"""Who takes part, and the plans that each one trains with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext import trainers
from nnunet_ext.core.errors import InputError
from nnunet_ext.planning.request import Request, make_request
from nnunet_ext.store.plans import resolve
from nnunet_ext.store.settings import SETTINGS_KEY

CONFIGURATION = "3d_fullres"
STOCK, NARROW = "stock", "unet-narrow"
# Each name with its trainer, and the network that `nnunet-ext plan` would size for it.
KINDS: dict[str, tuple[type[nnUNetTrainer], str]] = {
    STOCK: (nnUNetTrainer, "unet"),
    "scanext": (trainers.nnUNetTrainerSCANeXt, "scanext"),
    "3dtu": (trainers.nnUNetTrainer3DTU, "3dtu"),
    "3dtu-masked": (trainers.nnUNetTrainer3DTUMasked, "3dtu"),
    "unet": (trainers.nnUNetTrainerExt, "unet"),
    NARROW: (trainers.nnUNetTrainerExt, "unet"),
}
STOCK_SETTINGS = ("seed", "batch_size", "patch_size")


def _key(setting: str) -> str:
    return setting.partition("=")[0]


@dataclass(frozen=True)
class Contender:
    kind: str
    settings: tuple[str, ...] = ()

    @staticmethod
    def parse(text: str) -> "Contender":
        """`scanext`, or with settings of its own: `scanext+dual_attention=false+seed=2`."""
        kind, *settings = text.lower().split("+")
        if kind not in KINDS:
            raise InputError(f"Unknown contender {kind!r}; use {', '.join(KINDS)}.")
        if kind == STOCK and any(_key(setting) not in STOCK_SETTINGS for setting in settings):
            raise InputError(f"{text}: stock nnU-Net takes only {', '.join(STOCK_SETTINGS)}.")
        contender = Contender(kind, tuple(settings))
        contender.request()
        return contender

    def __str__(self) -> str:
        return "+".join([self.kind, *self.settings])

    def sets(self, key: str) -> bool:
        return key in map(_key, self.settings)

    def with_defaults(self, settings: Sequence[str]) -> "Contender":
        return replace(self, settings=(*self.settings, *(s for s in settings if not self.sets(_key(s)))))

    def without(self, key: str) -> "Contender":
        return replace(self, settings=tuple(setting for setting in self.settings if _key(setting) != key))

    def request(self) -> Request:
        preset = next((setting.partition("=")[2] for setting in self.settings if _key(setting) == "preset"), "base")
        return make_request(KINDS[self.kind][1], preset, self.without("preset").settings)

    def plans(self, stock_plans: dict[str, Any]) -> dict[str, Any]:
        """nnU-Net's plans, so that all share its data, patch and batch unless a setting says otherwise."""
        request, configuration = self.request(), resolve(stock_plans, CONFIGURATION)
        configuration["batch_size"] = request.layout.batch_size or configuration["batch_size"]
        configuration["patch_size"] = list(request.layout.patch_size or configuration["patch_size"])
        if self.kind != STOCK or request.layout.patch_size:
            configuration["architecture"] = request.architecture(configuration["patch_size"], configuration["spacing"])
        if self.kind != STOCK:
            configuration[SETTINGS_KEY] = request.settings.model_dump(mode="json")
        return {**stock_plans, "configurations": {CONFIGURATION: configuration}, "continue_training": False}
