"""What a model's training scans were like, from its record or from whatever its folder still shows."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..core.files import read_json
from ..scans.cases import visible_files
from ..scans.geometry import Geometry, get_file_order, get_reader_turn
from ..scans.meanings import channel_names
from ..scans.orientation import RAS, ModelOrder, Stored, Turn
from ..scans.plausibility import Levels, UsualChannel, UsualSize, flat_or_repeated, unusual_intensities
from ..scans.reading import REORIENTING, Scan, read_geometry
from ..store import folders
from ..store.model_folder import FINGERPRINT, STORAGE_ORDER
from ..store.preprocessed import TRUTHS
from ..store.settings import SETTINGS_KEY, TrainingData, read_settings
from .model import Model

MAX_HEADERS = 60
# The normalisations that leave a scan's scale in the network's input.
CALIBRATED_SCHEMES = ("CTNormalization", "NoNormalization")
LEVEL_KEYS = ("min", "percentile_00_5", "percentile_99_5", "max")
LOGGER = logging.getLogger("nnunet_ext")


def geometry_if_readable(path: Path) -> Geometry | None:
    """A model's folder may have lost its validation files, or hold damaged ones."""
    try:
        return read_geometry(path)
    except (OSError, ValueError, EOFError):
        return None


def _order_of_files(paths: list[Path]) -> ModelOrder | None:
    geometries = map(geometry_if_readable, paths[:: max(1, len(paths) // MAX_HEADERS)])
    return ModelOrder.of(geometry.stored for geometry in geometries if geometry)


def find_order(model: Model) -> ModelOrder | None:
    """From a bundle's record, from the headers of the model's validation, or else of its dataset's labels."""
    if (bundled := model.folder.path / STORAGE_ORDER).exists():
        return TypeAdapter(ModelOrder).validate_python(read_json(bundled))
    validated = sorted(model.folder.path.glob(f"fold_*/validation/[!.]*{model.dataset_json['file_ending']}"))
    order, of_truths = _order_of_files(validated), None
    if os.environ.get(folders.PREPROCESSED):
        of_truths = _order_of_files(
            visible_files(folders.root(folders.PREPROCESSED) / model.plans.dataset_name / TRUTHS)
        )
    # nnU-Net's writers fill in an orientation where the labels had none.
    return of_truths if order is None or (of_truths and not of_truths.is_trusted) else order


def _find_usual_file_order(model: Model, recorded: TrainingData | None) -> str | None:
    if recorded and recorded.usual_file_order:
        return recorded.usual_file_order
    order = find_order(model)
    return order.usual if order else None


def _usual_channels(model: Model, intensities: Mapping[str, Any]) -> list[UsualChannel]:
    channels = zip(channel_names(model.dataset_json), model.configuration.normalization_schemes, strict=False)
    try:
        return [
            UsualChannel(name, Levels(*(intensities[str(c)][key] for key in LEVEL_KEYS)), scheme in CALIBRATED_SCHEMES)
            for c, (name, scheme) in enumerate(channels)
        ]
    except KeyError:
        return []


@dataclass(frozen=True)
class TrainingScans:
    order: ModelOrder | None
    size: UsualSize | None
    channels: list[UsualChannel]
    # For a model with a reorienting reader whose training files' orientation is unknown: only headers can give RAS.
    trusts_every_header: bool = False

    @staticmethod
    def of(model: Model, reorient: bool) -> "TrainingScans":
        """Says once what cannot be checked. Without `reorient`, scans count as stored like most training scans."""
        configuration, unchecked = model.configuration.configuration, []
        recorded = read_settings(configuration).data if SETTINGS_KEY in configuration else None
        trusts_every_header = False
        if model.plans.image_reader_writer_class in REORIENTING.values():
            usual_file_order = _find_usual_file_order(model, recorded)
            trusts_every_header = usual_file_order is None
            order: ModelOrder | None = ModelOrder(usual_file_order or RAS, (RAS,))
        else:
            order = recorded.order if recorded else find_order(model)
        has_orientation = model.dataset_json["file_ending"].lower() not in (".png", ".bmp", ".tif", ".tiff")
        if reorient and has_orientation and not (order or recorded):
            unchecked.append("their storage order, so scans are taken as they are stored")
        path = model.folder.path / FINGERPRINT
        fingerprint = read_json(path) if path.exists() else None
        if not fingerprint:
            unchecked.append("their spacings, so a wrong one passes")
        if unchecked:
            LOGGER.warning(f"Of its training scans, {model.folder.name} does not show {', or '.join(unchecked)}.")
        size = UsualSize.of(fingerprint["spacings"], fingerprint["shapes_after_crop"]) if fingerprint else None
        channels = _usual_channels(model, model.plans.foreground_intensity_properties_per_channel)
        return TrainingScans(order, size, channels, trusts_every_header)

    def turn(self, scan: Scan, reorient: bool) -> Turn:
        """From the scan's array to the model's order. The rules apply to the file, so a reader's turn is undone."""
        to_file_order = get_reader_turn(scan.properties).inverse
        if not self.order:
            return to_file_order
        in_file = Stored(
            order=get_file_order(scan.properties) if reorient or self.trusts_every_header else None,
            spacing=to_file_order.pick(scan.geometry.spacing.tolist()),
            is_trusted=scan.geometry.is_trusted or self.trusts_every_header,
        )
        return to_file_order.then(self.order.turn(in_file))

    def objections(self, scan: Scan, levels: list[Levels]) -> Iterator[str]:
        """Why the scan is plainly not one of this kind."""
        yield from flat_or_repeated(scan.voxels, levels)
        yield from unusual_intensities(levels, self.channels)
        if self.size:
            yield from self.size.unusual(scan.properties["spacing"], scan.geometry.shape)
