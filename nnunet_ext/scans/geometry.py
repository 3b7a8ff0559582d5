"""Where the voxels of an array lie in the body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.orientations import aff2axcodes

from .orientation import RAS, Stored, Turn

ORIGIN_TOLERANCE_IN_VOXELS = 0.05
DIRECTION_TOLERANCE = 1e-3
# NIfTI counts towards the right and the front, and ITK towards the left and the back.
SWAP_RAS_AND_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Geometry:
    # (D, H, W).
    shape: tuple[int, ...]
    # From an index of that array to millimetres towards the patient's left, back and head.
    affine: np.ndarray
    # Pictures and TIFF stacks have no orientation, and a stack without its JSON file has no spacing.
    has_orientation: bool = True
    has_spacing: bool = True
    # False for a header whose orientation is a mere default.
    is_trusted: bool = True

    @staticmethod
    def of_properties(properties: Mapping[str, Any], shape: Sequence[int], mm_per_unit: float = 1) -> "Geometry":
        """From what nnU-Net's readers return beside the voxels."""
        affine, has_orientation = np.eye(4), False
        if itk := properties.get("sitk_stuff"):
            rank = round(len(itk["direction"]) ** 0.5)
            affine[:rank, :rank] = np.reshape(itk["direction"], (rank, rank))
            affine[:rank, 3], has_orientation = itk.get("origin", 0), rank == 3
        elif nifti := properties.get("nibabel_stuff"):
            affine, has_orientation = SWAP_RAS_AND_LPS @ nifti.get("reoriented_affine", nifti["original_affine"]), True
        # The readers reverse the file's axes. Their spacing counts, since an affine can have another scale.
        columns = affine[:3, 2::-1].copy()
        affine[:3, :3] = columns / np.linalg.norm(columns, axis=0) * np.asarray(properties["spacing"], float)
        affine[:3] *= mm_per_unit
        return Geometry(tuple(shape), affine, has_orientation)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float | None:
        """A picture has no volume."""
        has_volume = self.has_spacing and (self.has_orientation or self.shape[0] > 1)
        return float(self.spacing.prod()) / 1000 if has_volume else None

    @property
    def directions(self) -> np.ndarray:
        """Column i is the unit vector of the array's axis i."""
        return self.affine[:3, :3] / self.spacing

    @property
    def stored(self) -> Stored:
        """An oblique scan has the order that lies closest."""
        codes: Any = aff2axcodes(SWAP_RAS_AND_LPS @ self.affine) if self.has_orientation else (None,)
        return Stored("".join(codes)[::-1] if all(codes) else None, self.spacing.tolist(), self.is_trusted)

    def difference(self, other: "Geometry") -> str | None:
        """In words, with the axes in the file's order."""
        voxel = self.spacing.min()
        traits: dict[str, Any] = {"shape": (self.shape[::-1], other.shape[::-1], 0.0)}
        if self.has_spacing and other.has_spacing:
            traits["spacing"] = self.spacing[::-1], other.spacing[::-1], 1e-5 * voxel
        traits["orientation"] = self.directions[:, ::-1], other.directions[:, ::-1], DIRECTION_TOLERANCE
        traits["origin"] = self.affine[:3, 3], other.affine[:3, 3], ORIGIN_TOLERANCE_IN_VOXELS * voxel
        for name, (mine, theirs, tolerance) in traits.items():
            if not np.allclose(mine, theirs, atol=tolerance):
                return f"{name} {np.ravel(mine).round(6).tolist()} against {np.ravel(theirs).round(6).tolist()}"
        return None


def get_file_order(properties: Mapping[str, Any]) -> str | None:
    """Return the orientation of the file that a reader returned `properties` for, even if it reoriented the voxels."""
    if order := properties.get("sitk_stuff", {}).get("original_orientation"):
        return order
    if nifti := properties.get("nibabel_stuff"):
        properties = {**properties, "nibabel_stuff": {"original_affine": nifti["original_affine"]}}
    return Geometry.of_properties(properties, ()).stored.order


def get_reader_turn(properties: Mapping[str, Any]) -> Turn:
    """Return how the reader changed the file's orientation: to RAS, or not at all."""
    is_reoriented = "original_orientation" in properties.get("sitk_stuff", ())
    is_reoriented |= "reoriented_affine" in properties.get("nibabel_stuff", ())
    file_order = get_file_order(properties) if is_reoriented else None
    return Turn.between(file_order, RAS) if file_order else Turn()
