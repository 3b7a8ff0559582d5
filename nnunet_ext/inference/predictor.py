"""The Python interface to prediction."""

import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..core.device import choose_device
from ..core.errors import InputError
from ..scans.geometry import Geometry
from ..scans.reading import Scan
from ..store.fold_folder import FINAL
from .bundle import POSTPROCESSING, unpack_bundle
from .engine import Reserve
from .ensemble import Ensemble, Options, Segmented
from .folder_run import FolderRun, Report
from .model import Fold
from .postprocessing import read_postprocessing
from .trust.assessment import Trust

Location = str | os.PathLike[str]


class Predictor:
    """One trained model, or an ensemble of several, with all its folds on the device.

    Args:
        models: One or more `TRAINER__PLANS__CONFIGURATION` folders or bundles. Several are averaged as by
            `nnUNetv2_ensemble`.
        folds: The folds to use. By default, those that each model has.
        checkpoint: The name of the file in each fold's folder.
        device: By default, CUDA if it is there.
        step_size: The distance between tiles, as a share of the patch.
        mirroring: Whether to average over the mirror images that the model was trained with.
        postprocessing: The JSON file from `crossval` or `nnUNetv2_find_best_configuration`.
        volumes_on_device: False keeps whole volumes in the host's memory, and only tiles on the GPU.
        reorient: False ignores the orientation in headers, and takes scans as stored like the training scans.
        allow_unusual: Whether to predict scans that are plainly unlike the training scans.
        fast: Whether to run folds and mirrorings only where they disagree, and to skip tiles that are clearly empty.
        fp32: Whether to do without half precision.

    Raises:
        InputError: A `ValueError`, if a model is missing, damaged or untrusted, or if the models do not go together.

    Example:
        >>> image = sitk.ReadImage("scan.nii.gz")
        >>> voxels, spacing = sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]
        >>> labels = Predictor(model_folder).predict(voxels, spacing, direction=image.GetDirection())
    """

    def __init__(
        self,
        models: Location | Sequence[Location],
        folds: Sequence[Fold] | None = None,
        *,
        checkpoint: str = FINAL,
        device: str | torch.device | None = None,
        step_size: float = 0.5,
        mirroring: bool = True,
        postprocessing: Location | None = None,
        volumes_on_device: bool = True,
        reorient: bool = True,
        allow_unusual: bool = False,
        fast: bool = False,
        fp32: bool = False,
    ) -> None:
        if not 0 < step_size <= 1:
            raise InputError(f"A step size of {step_size} is not allowed; use a number above 0, up to 1.")
        folders = list(map(Path, [models] if isinstance(models, str | os.PathLike) else models))
        if any(path.is_file() for path in folders):
            # A cascade's first stage is read later, so the files must last as long as this object.
            unpacked = Path(mkdtemp())
            weakref.finalize(self, shutil.rmtree, unpacked, ignore_errors=True)
            folders = [
                unpack_bundle(path, unpacked / str(n)) if path.is_file() else path for n, path in enumerate(folders)
            ]
            if len(folders) == 1 and (folders[0] / POSTPROCESSING).exists():
                postprocessing = postprocessing or folders[0]
        self.device = torch.device(device) if device else choose_device(None)
        self._postprocess = read_postprocessing(Path(postprocessing)) if postprocessing else None
        options = Options(
            checkpoint, self.device, step_size, mirroring, volumes_on_device, reorient, allow_unusual, fast, fp32
        )
        self.ensemble = Ensemble(folders, folds, options)
        self.models = self.ensemble.models

    @property
    def share_of_passes(self) -> float:
        """The passes run so far, over those of the whole ensemble. It is 1 without `fast`."""
        return self.ensemble.share_of_passes

    def _as_case(
        self, image: ArrayLike, spacing: Sequence[float], previous_stage: ArrayLike | None, direction: ArrayLike | None
    ) -> tuple[Scan, np.ndarray | None]:
        """The scan, and any first stage's labels, in 3D."""
        voxels, rank = np.asarray(image), len(spacing)
        if rank not in (2, 3) or voxels.ndim - rank not in (0, 1) or not voxels.size or not min(spacing) > 0:
            raise InputError(
                f"An image of shape {voxels.shape} with spacing {tuple(spacing)} is not allowed; give ([C,] [D,] H, W) "
                "and a spacing above 0 for each of D, H and W."
            )
        shape = voxels.shape[-rank:]
        in_3d, previous = (1, *shape)[-3:], None if previous_stage is None else np.asarray(previous_stage)
        if previous is None:
            self.ensemble.load_first_stages()
        elif previous.shape != shape:
            raise InputError(f"The first stage's labels have shape {previous.shape}, and the image {shape}.")
        # nnU-Net's readers give a 2D image this slice thickness.
        properties: dict[str, Any] = {"spacing": [999 * max(spacing), *map(float, spacing)][-3:]}
        if direction is not None:
            if np.size(direction) != rank**2:
                raise InputError(f"A direction has {rank**2} numbers, as SimpleITK's GetDirection() gives them.")
            properties["sitk_stuff"] = {"direction": np.ravel(direction).tolist()}
        elif rank == 3 and self.ensemble.options.reorient and self.ensemble.needs_direction:
            raise InputError(
                "The model needs its input in RAS, and does not record how its training files were stored, so the "
                "orientation of this array is unknown. Pass direction=image.GetDirection()."
            )
        scan = Scan(voxels.reshape(-1, *in_3d), Geometry.of_properties(properties, in_3d), properties)
        return scan, None if previous is None else previous.reshape(in_3d)

    def _segment(
        self, scan: Scan, previous: np.ndarray | None, reserve: Reserve | None = None, with_evidence: bool = False
    ) -> Segmented:
        try:
            return self.ensemble.segment(self.ensemble.prepare(scan, previous), reserve, with_evidence)
        except InputError as error:
            raise InputError(f"The image cannot be predicted: {error}.") from error

    def _finished(self, labels: np.ndarray) -> np.ndarray:
        return self._postprocess(labels) if self._postprocess else labels

    def predict(
        self,
        image: ArrayLike,
        spacing: Sequence[float],
        previous_stage: ArrayLike | None = None,
        *,
        direction: ArrayLike | None = None,
    ) -> np.ndarray:
        """Segments one image.

        Args:
            image: ([C,] [D,] H, W), with the axes in the order of the model's reader: z, y, x, as SimpleITK has them.
            spacing: In millimetres, for each of D, H and W.
            previous_stage: For a cascade, its first stage's labels. Without them, that stage is run too.
            direction: As SimpleITK's `GetDirection()` gives it. Without it, the image counts as stored like most
                training scans.

        Returns:
            The labels, ([D,] H, W).

        Raises:
            InputError: If the image has the wrong shape or NaN, or is plainly unlike the training scans.
        """
        labels = self._finished(self._segment(*self._as_case(image, spacing, previous_stage, direction)).labels)
        return labels.reshape(labels.shape[-len(spacing) :])

    def predict_with_trust(
        self,
        image: ArrayLike,
        spacing: Sequence[float],
        previous_stage: ArrayLike | None = None,
        *,
        direction: ArrayLike | None = None,
    ) -> tuple[np.ndarray, Trust]:
        """As `predict`, and with the labels what `cases.csv` would say of them."""
        scan, previous = self._as_case(image, spacing, previous_stage, direction)
        labels, _, evidence = self._segment(scan, previous, with_evidence=True)
        assert evidence is not None
        labels = self._finished(labels)
        return labels.reshape(labels.shape[-len(spacing) :]), self.ensemble.assess(labels, scan.geometry, evidence)

    def predict_probabilities(
        self,
        image: ArrayLike,
        spacing: Sequence[float],
        previous_stage: ArrayLike | None = None,
        *,
        direction: ArrayLike | None = None,
    ) -> np.ndarray:
        """As `predict`, but (K, [D,] H, W) probabilities of the classes or regions."""
        scan, previous = self._as_case(image, spacing, previous_stage, direction)
        probabilities = np.zeros((self.models[0].labels.num_segmentation_heads, *scan.geometry.shape), np.float32)
        self._segment(scan, previous, lambda _: probabilities)
        return probabilities.reshape(-1, *scan.geometry.shape[-len(spacing) :])

    def predict_folder(
        self,
        source: Location,
        target: Location,
        *,
        formats: Sequence[str] = (),
        save_probabilities: bool = False,
        resume: bool = False,
        previous_stage: Location | None = None,
        part: tuple[int, int] = (0, 1),
        readers: int = 1,
        writers: int = 1,
        report: Report = lambda name, problem, total: None,
    ) -> dict[str, str]:
        """Segments every case of a folder, and writes what `nnUNetv2_predict` writes, and `cases.csv`.

        Args:
            source: A folder of files named `CASE_0000.nii.gz`, with a number for each channel. Or a table of cases, a
                folder of DICOM files, or volumes with other names and formats.
            target: Gets the labels. No file there is replaced unless an earlier call wrote it.
            formats: Any of `nifti`, `rtstruct` and `seg`. With any, the labels are `CASE.nii.gz`.
            save_probabilities: Whether to write `CASE.npz` too, with the properties file that nnU-Net expects.
            resume: Whether to skip the cases that are done.
            previous_stage: For a cascade, the folder of its first stage's labels.
            part: Which share of the cases to do, counting from 0, and of how many shares.
            readers: How many cases to read ahead.
            writers: How many cases to write behind.
            report: Called as each case ends, with its name, what went wrong or None, and the number of cases.

        Returns:
            The cases that failed, each with its cause. They stop no other.

        Raises:
            InputError: If `source` has no cases, or `target` has files that must not be replaced.
        """
        previous = Path(previous_stage) if previous_stage and self.ensemble.cascades else None
        run = FolderRun(
            self.ensemble, Path(source), Path(target), previous, save_probabilities, self._postprocess, formats
        )
        return run.make(run.outputs_to_make(*part, resume), readers, writers, report)
