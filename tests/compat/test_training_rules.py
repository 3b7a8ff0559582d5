"""The training rules that nnU-Net 2.9 changed follow the plans, whichever release is installed."""

import os
import signal
from math import log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_ext.compat.datasets import load_case, open_dataset, sample_patch_origin
from nnunet_ext.compat.losses import sum_across_ranks
from nnunet_ext.compat.trainer import get_global_rank
from nnunet_ext.core.errors import InputError
from nnunet_ext.objectives import Supervised
from nnunet_ext.objectives.objective import Task
from nnunet_ext.store.preprocessed import PreprocessedData
from nnunet_ext.store.settings import read_settings
from support.archives import restore_archive
from support.marks import needs_nnunet_2_8, needs_nnunet_2_9
from support.workspace import SHORT, call, edit_foreground_samples, edit_json

TRAINER = "nnUNetTrainerExt"
CASE = "phantom_000"


@pytest.mark.parametrize(("clamp", "expected"), [(False, [-3, -2, 4]), (True, [0, 0, 4])])
def test_a_foreground_patch_at_the_lower_border_is_centred_unless_clamped(workspace, clamp, expected):
    edit_foreground_samples(workspace, lambda _: {1: np.array([[1, 2, 8]])})
    stock = workspace.trainer("nnUNetTrainer")
    dataset = open_dataset(stock.preprocessed_dataset_folder, [CASE])
    loader = nnUNetDataLoader(dataset, 1, (8, 8, 8), (8, 8, 8), stock.label_manager, 1.0)
    case = load_case(dataset, CASE)
    assert sample_patch_origin(loader, CASE, case, True, 1, clamp) == expected
    origins = np.array([sample_patch_origin(loader, CASE, case, False, None, clamp) for _ in range(300)])
    assert (origins.min(0).tolist(), origins.max(0).tolist()) == ([0, 0, 0], [8, 16, 8])


@pytest.mark.parametrize(("format_version", "expected_bce"), [(3, 3 * log(2)), (4, log(2))])
def test_bce_with_regions_and_an_ignore_label_is_averaged_since_format_4(format_version, expected_bce):
    configuration = {"nnunet_ext": {"format_version": format_version, "training": {"min_recall": 0}}}
    loss = Supervised(configuration).build_loss(Task(1, 3, regions=True, ignore_label=3))
    target = torch.ones(1, 4, 2, 2, 2, dtype=torch.bool)
    target[:, 3, 0] = False
    # Every probability is 1/2 and every counted voxel is foreground, so the soft Dice is 2/3.
    assert loss(torch.zeros(1, 3, 2, 2, 2), target).item() == pytest.approx(expected_bce - 2 / 3, abs=1e-5)
    assert read_settings(configuration).training.clamp_foreground_patches == (format_version == 3)


@pytest.mark.filterwarnings("error")
def test_the_sum_across_ranks_uses_nothing_deprecated(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        values = torch.tensor([1.0, 2.0], requires_grad=True)
        sum_across_ranks(values).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert values.grad.tolist() == [2, 4]


@needs_nnunet_2_9
def test_the_first_process_of_a_second_node_is_not_the_first_rank():
    assert get_global_rank(SimpleNamespace(local_rank=0, global_rank=4)) == 4


def test_sigusr1_at_the_start_of_an_epoch_does_not_end_the_training(workspace):
    workspace.plan("unet", *SHORT)
    handler = signal.getsignal(signal.SIGUSR1)
    trainer = workspace.trainer(TRAINER, "short")
    start_epoch = trainer.on_train_epoch_start
    trainer.on_train_epoch_start = lambda: (os.kill(os.getpid(), signal.SIGUSR1), start_epoch())
    trainer.run_training()
    assert trainer.current_epoch == 2
    assert signal.getsignal(signal.SIGUSR1) == handler


def test_a_model_gains_a_fold_after_its_data_is_preprocessed_again(workspace, tmp_path):
    restore_archive(3, workspace, tmp_path)
    digest = PreprocessedData(workspace.plans("nnUNetPlans"), "3d_fullres").digest
    call("nnUNetv2_preprocess", "-d", 1, "-c", "3d_fullres", "-np", 1)
    assert PreprocessedData(workspace.plans("nnUNetPlans"), "3d_fullres").digest == digest
    assert workspace.train_briefly(TRAINER, "finished_unet", fold=1).current_epoch == 1
    edit_foreground_samples(workspace, lambda locations: {**locations, 2: locations[2][1:]})
    with pytest.raises(InputError, match="folds of different data must not be mixed"):
        workspace.trainer(TRAINER, "finished_unet", fold=2)


@needs_nnunet_2_9
def test_data_whose_preprocessing_was_interrupted_is_rejected_and_made_again(workspace):
    (workspace.preprocessed / "nnUNetPlans_3d_fullres/fg_sampling/meta.json").unlink()
    with pytest.raises(InputError, match="has no foreground samples"):
        workspace.trainer(TRAINER)
    workspace.plan("unet", *SHORT)
    assert workspace.train_briefly(TRAINER, "short").data.folder.name != "nnUNetPlans_3d_fullres"


@needs_nnunet_2_8
def test_nnunet_2_8_names_the_data_of_2_9_as_the_cause(workspace):
    for path in list(workspace.preprocessed.glob("nnUNetPlans_3d_fullres/*.pkl")):
        path.rename(path.with_name(f"{path.stem}_properties.json"))
    with pytest.raises(InputError, match=r"was preprocessed by nnU-Net 2\.9"):
        workspace.trainer(TRAINER)


def test_plans_without_a_spacing_are_rejected_for_training(workspace):
    edit_json(
        workspace.preprocessed / "nnUNetPlans.json",
        lambda plans: plans["configurations"]["3d_fullres"].update(spacing=[None] * 3),
    )
    with pytest.raises(InputError, match=r"has spacing \[None, None, None\]"):
        workspace.trainer("nnUNetTrainerSCANeXt")
