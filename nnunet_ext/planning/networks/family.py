from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from ...objectives import OBJECTIVES, Objective
from ...store.settings import SWITCH, Section

Ratio = Annotated[int, Field(ge=1, le=16, description="a whole number from 1 to 16")]
# nnU-Net's augmentation, sampling and loss at any length of run, which the `paper` presets build on.
PUBLISHED_RECIPE = {
    "mirror_axes": "all",
    "max_rotation": 180,
    "augmented_share": 1,
    "balance_classes": False,
    "min_recall": 0,
}


class NetworkOptions(Section):
    """A network's own settings, and the rule that completes them for a patch."""

    def arguments(self, patch_size: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        raise NotImplementedError

    def patch_multiple(self) -> Sequence[int]:
        """What the patch must be a multiple of, beyond nnU-Net's own rule."""
        return (1, 1, 1)


class TransformerOptions(NetworkOptions):
    norm: Literal["instance", "batch"] = Field(default="instance", description="instance or batch")
    dropout: float = Field(default=0, ge=0, lt=1, description="a number from 0 to below 1")
    activation_checkpointing: bool = Field(default=False, description=SWITCH)


@dataclass(frozen=True)
class Family:
    key: str
    title: str
    class_name: str
    trainer: str
    options: type[NetworkOptions]
    # A preset is a list of settings, as a user could give them.
    presets: Mapping[str, Mapping[str, Any]]
    # Four sets of settings from small to large, for a time budget to choose from.
    sizes: Sequence[Mapping[str, Any]] = ({},) * 4
    # Its defaults for structures of a voxel or two.
    for_thin_labels: Mapping[str, Any] = field(default_factory=dict)
    # The arguments that nnU-Net must turn from dotted names into classes.
    imported_arguments: Sequence[str] = ()
    # The trainer of the `paper` preset, if it is another.
    paper_trainer: str | None = None
    volumetric: bool = True

    @property
    def objectives(self) -> list[type[Objective]]:
        """Those that were made for this network."""
        return [objective for objective in OBJECTIVES if self.key in objective.trainers]

    @property
    def trainers(self) -> list[str]:
        return [self.trainer, *(objective.trainers[self.key] for objective in self.objectives)]

    def architecture(self, options: NetworkOptions, patch: Sequence[int], spacing: Sequence[float]) -> dict[str, Any]:
        """A configuration's `architecture` entry."""
        return {
            "network_class_name": self.class_name,
            "arch_kwargs": options.arguments(patch, spacing),
            "_kw_requires_import": list(self.imported_arguments),
        }
