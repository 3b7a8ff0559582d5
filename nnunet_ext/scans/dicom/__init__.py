"""DICOM series, structure sets and segmentations, which need the extra `dicom`."""

import warnings
from importlib.util import find_spec

from ...core.errors import InputError

if not (find_spec("pydicom") and find_spec("highdicom")):
    raise InputError('DICOM needs more packages: run `pip install ".[dicom]"` in the clone of nnunet-ext.')

# Their warnings quote the values that they object to, such as a patient's name.
warnings.filterwarnings("ignore", module=r"(py|high)dicom")
