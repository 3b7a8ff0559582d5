"""The typed settings that a plans file stores, and the `KEY=VALUE` form in which users give them."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..core.errors import InputError
from ..scans.orientation import ModelOrder
from .migration import FORMAT_VERSION, SETTINGS_KEY, migrate_configuration


def _as_list(value: Any) -> Any:
    """Reads `32,48,32`, `32x48x32`, `[32, 48, 32]` and `none`."""
    if not isinstance(value, str) or value in ("auto", "all"):
        return value
    return [] if value == "none" else re.findall(r"[^\s,x×()\[\]]+", value)


Listed = BeforeValidator(_as_list)
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Size = Annotated[int, Field(ge=1, le=1024)]
Shape = Annotated[tuple[Size, Size, Size], Listed]
Side = Annotated[int, Field(ge=2, le=1024)]
Patch = Annotated[tuple[Side, Side, Side], Listed]
Axis = Annotated[int, Field(ge=0, le=2)]
Axes = Annotated[tuple[Axis, ...], AfterValidator(lambda axes: tuple(sorted(set(axes))))]
Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Auto = Literal["auto"]
COUNT = "a whole number from 1 to 1000000"
SWITCH = "true or false"


class Section(BaseModel):
    """A group of settings. A field's description says what is allowed, and error messages quote it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 3e-3},
    "adam": {"lr": 2e-3, "weight_decay": 0, "betas": (0.9, 0.999)},
    "sgd": {"lr": 1e-2, "weight_decay": 3e-5, "warmup": 0},
}


class Training(Section):
    epochs: Count = Field(default=1000, description=COUNT)
    iterations_per_epoch: Count = Field(default=250, description=COUNT)
    val_iterations_per_epoch: Count = Field(default=50, description=COUNT)
    optimizer: Literal["muon", "adamw", "adam", "sgd"] = Field(default="muon", description="muon, adamw, adam or sgd")
    lr: Annotated[float, Field(gt=0, le=1)] | Auto = Field(default="auto", description="auto, or above 0 and up to 1")
    weight_decay: float = Field(default=0.05, ge=0, le=1, description="a number from 0 to 1")
    warmup: float = Field(default=0.05, ge=0, lt=1, description="a share of all steps, from 0 to below 1")
    precision: Literal["auto", "nnunet", "fp32", "fp16", "bf16"] = Field(
        default="auto", description="auto, nnunet, fp32, fp16 or bf16"
    )
    mirror_axes: Annotated[Axes | Literal["auto", "all"], Listed] = Field(
        default="auto", description="auto, all, none, or axes from 0 to 2 such as 0,1"
    )
    max_rotation: Annotated[float, Field(ge=0, le=180)] | Auto = Field(
        default="auto", description="auto, or degrees from 0 to 180"
    )
    augmented_share: Annotated[float, Field(ge=0, le=1)] | Auto = Field(
        default="auto", description="auto, or a share of the samples from 0 to 1"
    )
    patch_growth: Annotated[tuple[Share, ...], Listed] = Field(
        default=(), max_length=8, description="none, or up to 8 shares of the patch between 0 and 1, such as 0.25,0.45"
    )
    balance_classes: bool = Field(default=True, description=SWITCH)
    clamp_foreground_patches: bool = Field(default=False, description=SWITCH)
    average_bce_over_regions: bool = Field(default=True, description=SWITCH)
    min_recall: Annotated[float, Field(ge=0, le=1)] | Auto = Field(
        default="auto", description="auto, or a number from 0 to 1"
    )
    reorient: bool = Field(default=True, description=SWITCH)
    augmentation: Literal["nnunet", "3dtu"] = Field(default="nnunet", description="nnunet or 3dtu")
    seed: int = Field(default=12345, ge=0, lt=2**63, description="a whole number from 0 to 2^63 - 1")
    betas: Annotated[tuple[Beta, Beta], Listed] = Field(
        default=(0.9, 0.95), description="two numbers from 0 to below 1, such as 0.9,0.95"
    )
    momentum: float = Field(default=0.99, gt=0, lt=1, description="a number between 0 and 1")
    full_rate_width: Count = Field(default=32, description=COUNT)
    decay_exponent: float = Field(default=0.9, ge=0, le=10, description="a number from 0 to 10")
    max_warmup_steps: Count = Field(default=2500, description=COUNT)
    max_gradient_norm: float = Field(default=12.0, gt=0, description="a number above 0")
    foreground_odds: float = Field(default=0.04, gt=0, le=1000, description="a number above 0, up to 1000")
    deep_supervision_decay: float = Field(default=0.5, gt=0, le=1, description="a number above 0, up to 1")
    dice_smoothing: float = Field(default=1e-5, gt=0, le=1000, description="a number above 0, up to 1000")

    @model_validator(mode="before")
    @classmethod
    def _optimiser_brings_its_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = OPTIMIZER_DEFAULTS.get(str(values.get("optimizer")), {})
        completed = {**defaults, **values}
        # Only Muon's rate follows the length of the run.
        return completed | ({"lr": defaults["lr"]} if defaults and completed["lr"] == "auto" else {})

    @property
    def steps(self) -> int:
        return self.epochs * self.iterations_per_epoch


class Layout(Section):
    """Choices that end up in nnU-Net's own fields of the plans. The planner makes those left open."""

    patch_size: Patch | None = Field(default=None, description="three sizes from 2 to 1024, such as 64,128,128")
    batch_size: Size | None = Field(default=None, description="a whole number from 1 to 1024")
    normalization: Literal["nnunet", "zscore"] = Field(default="nnunet", description="nnunet or zscore")


class InitialWeights(Section):
    """The checkpoint from which every fold starts."""

    path: str
    # Of the weights. Formats 1 to 3 have that of the file.
    sha256: str
    # The names of that model's input channels.
    channels: tuple[str, ...]


class TimeBudget(Section):
    """A fold's time. The first fold to start chooses sizes and steps to suit, on the machine that trains it."""

    minutes: float
    # In GiB. None for the card that trains.
    gpu_memory: float | None = None
    # Those of patch_size, batch_size, architecture and patch_growth that are not to be chosen.
    fixed: tuple[str, ...] = ()
    patch_multiple: Shape = (1, 1, 1)
    thin_labels: bool = False
    # The kind of device that was timed, once it has been.
    fitted_on: str | None = None


class TrainingData(Section):
    """What a model's first fold found. All other folds, and prediction, keep to it."""

    # Of the preprocessed cases and their labels.
    digest: str
    # None if the scans are taken as they are stored.
    order: ModelOrder | None
    # The orientation of most training files. Unlike `order.usual`, it does not depend on the reader.
    usual_file_order: str | None = None
    # Whether the saved plans name a reader that turns scans to RAS.
    reorienting_reader: bool
    # The patch's axes along which two classes mirror each other.
    sided_axes: tuple[int, ...]
    has_tiny_class: bool = False
    started_from_other_weights: bool = False


class Settings(Section):
    """What a configuration holds under `SETTINGS_KEY`. An objective's settings stand beside these, under its key."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    preset: str = "base"
    training: Training = Training()
    initial_weights: InitialWeights | None = None
    # The network's settings as they were asked for. The architecture holds what followed from them.
    network_options: dict[str, str] | None = None
    time_budget: TimeBudget | None = None
    # The settings of `training` that were `auto` until the first fold.
    left_to_recipe: tuple[str, ...] = ()
    data: TrainingData | None = None

    @property
    def sided_axes(self) -> tuple[int, ...]:
        return self.data.sided_axes if self.data else ()


def _validated[AnySection: Section](section: type[AnySection], stored: Any, *path: str) -> AnySection:
    try:
        return section.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (SETTINGS_KEY, *path, *first["loc"])))
        raise InputError(f"The plans' {where} is {first['input']!r}: {first['msg']}.") from error


def read_section[AnySection: Section](
    configuration: Mapping[str, Any], key: str, section: type[AnySection]
) -> AnySection:
    return _validated(section, configuration.get(SETTINGS_KEY, {}).get(key) or {}, key)


def read_settings(configuration: Mapping[str, Any]) -> Settings:
    stored = migrate_configuration(configuration).get(SETTINGS_KEY, {})
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"These plans have settings format {stored['format_version']}, but this nnunet-ext reads formats up to "
            f"{FORMAT_VERSION}: upgrade it."
        )
    return _validated(Settings, stored)


def parse_assignments(assignments: Iterable[str], sections: Iterable[type[Section]]) -> dict[str, str]:
    allowed = sorted(key for section in sections for key in section.model_fields)
    values: dict[str, str] = {}
    for assignment in assignments:
        key, equals, value = (part.strip().lower() for part in assignment.partition("="))
        if key not in allowed:
            guess = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, allowed, n=1))
            raise InputError(f"Unknown setting {key!r}.{guess} Allowed: {', '.join(allowed)}.")
        if not equals:
            raise InputError(f"Setting {key!r} has no value; write --set {key}=VALUE.")
        if values.setdefault(key, value) != value:
            raise InputError(f"Setting {key!r} is given twice, as {values[key]!r} and {value!r}; keep one.")
    return values


def fill[AnySection: Section](section: type[AnySection], values: Mapping[str, Any]) -> AnySection:
    """A section from those of `values` that belong to it."""
    try:
        return section.model_validate({key: values[key] for key in section.model_fields if key in values})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        allowed = section.model_fields[key].description
        raise InputError(f"{key}={values[key]!r} is not allowed; use {allowed}.") from error
