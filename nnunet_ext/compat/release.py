"""The installed nnU-Net release, and the signatures that this package requires of it."""

import inspect
import pydoc
from collections.abc import Mapping
from importlib.metadata import version

from ..core.errors import InputError

NNUNET_VERSION = version("nnunetv2")
# 2.9 is the main path. Every branch on this constant is removed together with the support for 2.8.
IS_NNUNET_2_8 = NNUNET_VERSION.startswith("2.8.")
UPGRADE_COMMAND = "pip install --upgrade 'nnunetv2==2.9.*'"

_TRAINER = "training.nnUNetTrainer.nnUNetTrainer.nnUNetTrainer"
_DATASET = "training.dataloading.nnunet_dataset.nnUNetDatasetBlosc2"
_LOADER = "training.dataloading.data_loader.nnUNetDataLoader"
# By dotted name under `nnunetv2`, the leading parameters of each function.
PREDICTION_SIGNATURES = {
    "preprocessing.preprocessors.default_preprocessor.DefaultPreprocessor._normalize": (
        "self data seg configuration_manager foreground_intensity_properties_per_channel"
    ),
}
TRAINING_SIGNATURES = {
    f"{_TRAINER}.__init__": "self plans configuration fold dataset_json device",
    f"{_TRAINER}.build_network_architecture": "plans_manager configuration_manager num_input_channels",
    f"{_TRAINER}._build_loss": "self",
    f"{_TRAINER}._do_i_compile": "self",
    f"{_TRAINER}._get_deep_supervision_scales": "self",
    f"{_TRAINER}._save_debug_information": "self",
    f"{_DATASET}.__init__": "self folder identifiers folder_with_segs_from_previous_stage",
    f"{_DATASET}.load_case": "self identifier",
    f"{_LOADER}.__init__": "self data batch_size patch_size final_patch_size label_manager",
}
if IS_NNUNET_2_8:
    TRAINING_SIGNATURES[f"{_LOADER}.get_bbox"] = "self data_shape force_fg class_locations overwrite_class"
else:
    TRAINING_SIGNATURES[f"{_LOADER}.get_bbox"] = "self identifier data_shape force_fg overwrite_class"
    TRAINING_SIGNATURES[f"{_TRAINER}._install_exit_signal_handler"] = "self"


def make_changed_api_error(changed_api: str) -> InputError:
    return InputError(
        f"This nnU-Net ({NNUNET_VERSION}) has changed {changed_api}, which nnunet-ext relies on. "
        "Install a supported release: pip install --force-reinstall --no-deps 'nnunetv2==2.9.*'"
    )


def require_signatures(signatures: Mapping[str, str]) -> None:
    """Raise `InputError` for a changed signature. A git checkout can differ from the release whose version it has."""
    for name, expected in signatures.items():
        function = pydoc.locate(f"nnunetv2.{name}")
        actual = " ".join(inspect.signature(function).parameters) if callable(function) else ""
        if not f"{actual} ".startswith(f"{expected} "):
            raise make_changed_api_error(".".join(name.split(".")[-2:]))
