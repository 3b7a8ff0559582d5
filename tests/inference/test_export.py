import json

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk

from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from support.models import write_model
from support.workspace import call


@pytest.mark.parametrize("network", ["scanext", "3dtu"])
def test_the_exported_files_suffice_to_predict(preprocessed, tmp_path, network):
    model = write_model(preprocessed, tmp_path, network, folds=(0, 2))
    call("nnunet-ext", "export", "-m", model, "-f", 2, "-o", tmp_path / "onnx")
    description = json.loads((tmp_path / "onnx/preprocessing.json").read_text())
    assert description["normalization"][0]["scheme"] == "ZScoreNormalization"
    image = np.random.default_rng(0).normal(200, 50, description["input"]["shape"]).astype(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / description["networks"][0])
    (logits,) = session.run(["logits"], {"image": (image - image.mean()) / image.std()})
    orientation = (description["storage_order"] or {"targets": ["LPS"]})["targets"][0]
    direction = sitk.DICOMOrientImageFilter_GetDirectionCosinesFromOrientation(orientation)
    predictor = Predictor(model, [2], device="cpu", mirroring=False)
    expected = predictor.predict(image[0], description["spacing"], direction=direction)
    assert (logits[0].argmax(0) == expected).mean() > 0.999


def test_an_export_that_fails_its_check_leaves_no_file(preprocessed, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.zeros(1)])
    with pytest.raises(InputError, match="was not written"):
        call("nnunet-ext", "export", "-m", write_model(preprocessed, tmp_path), "-o", tmp_path / "onnx")
    assert not list((tmp_path / "onnx").iterdir())
