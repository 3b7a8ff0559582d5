"""What we rely on in nnU-Net beyond its public commands. A release that changes it must fail here."""

from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from nnunet_ext.compat import trainer as nnunet
from nnunet_ext.compat.datasets import load_case, open_dataset, sample_patch_origin
from nnunet_ext.compat.preprocessed_files import iterate_case_records
from nnunet_ext.compat.preprocessing import normalize_image
from nnunet_ext.compat.release import PREDICTION_SIGNATURES, TRAINING_SIGNATURES, require_signatures
from nnunet_ext.core.errors import InputError
from nnunet_ext.inference import Predictor
from nnunet_ext.store.fold_folder import LATEST
from support.workspace import load_checkpoint

CASE = "phantom_000"


@pytest.fixture
def stock(workspace):
    return workspace.trainer("nnUNetTrainer")


@pytest.mark.parametrize(("name", "parameters"), (TRAINING_SIGNATURES | PREDICTION_SIGNATURES).items())
def test_each_call_has_the_parameters_that_we_give_it(name, parameters):
    require_signatures({name: parameters})
    with pytest.raises(InputError, match="has changed"):
        require_signatures({name: f"{parameters} another"})


def test_a_changed_checkout_gets_one_line(workspace, monkeypatch):
    monkeypatch.setattr(nnUNetDatasetBlosc2, "load_case", lambda self, identifier: (None, None))
    with pytest.raises(InputError, match=r"^This nnU-Net \(2\..*what load_case returns.*pip install[^\n]*$"):
        workspace.train_briefly("nnUNetTrainerExt")
    monkeypatch.setattr(nnUNetDataLoader, "get_bbox", lambda self, identifier, data_shape: None)
    with pytest.raises(InputError, match=r"has changed nnUNetDataLoader\.get_bbox"):
        workspace.trainer("nnUNetTrainerExt")
    monkeypatch.delattr(DefaultPreprocessor, "_normalize")
    with pytest.raises(InputError, match=r"has changed DefaultPreprocessor\._normalize"):
        Predictor(workspace.results)


def test_a_case_has_its_arrays_and_the_places_of_its_classes(stock):
    cases = open_dataset(stock.preprocessed_dataset_folder, [CASE])
    case = load_case(cases, CASE)
    assert (case.image.shape, case.previous_stage) == ((1, 16, 24, 16), None)
    ((_, locations),) = iterate_case_records(Path(cases.source_folder), [CASE])
    assert list(locations) == [1, 2]
    for label, voxels in locations.items():
        assert (case.labels[:][0][tuple(voxels.T)] == label).all()
    loader = nnUNetDataLoader(cases, 1, (2, 2, 2), (2, 2, 2), stock.label_manager, 1.0)
    origin = sample_patch_origin(loader, CASE, case, True, None, clamp=False)
    assert case.labels[:][0][tuple(slice(start, start + 2) for start in origin)].any()


def test_normalisation_follows_the_configuration(stock):
    image, intensities = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2), {"0": {}}
    found = normalize_image(DefaultPreprocessor(), image, [None], stock.configuration_manager, intensities)
    assert (found.mean(), found.std()) == pytest.approx((0, 1), abs=1e-6)


def test_the_trainers_private_parts(stock, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    stock.initialize()
    network = stock.network
    assert (nnunet.get_global_rank(stock), nnunet.take_compiled_network(stock)) == (0, None)
    assert nnunet.get_deep_supervision_scales(stock)[:2] == [[1, 1, 1], [0.5, 0.5, 0.5]]
    stock.network, stock._do_i_compile = torch.compile(network), lambda: True
    assert nnunet.take_compiled_network(stock) is stock.network is network

    for epoch, dice in enumerate([0.5, 0.9]):
        stock.logger.log("ema_fg_dice", dice, epoch)
    stock.current_epoch = 1
    nnunet.forget_unfinished_epoch(stock)
    nnunet.put_plans_in_checkpoints(stock, {"marked": True})
    nnunet.save_debug_information(stock)
    stock.save_checkpoint(path := f"{stock.output_folder}/{LATEST}")
    saved = load_checkpoint(path)
    assert (saved["_best_ema"], saved["init_args"]["plans"], saved["current_epoch"]) == (0.5, {"marked": True}, 2)
    assert '"num_epochs": "1000"' in Path(stock.output_folder, "debug.json").read_text()
