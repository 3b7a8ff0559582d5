"""A third network and a third objective, each written in one place and registered in one line."""

import json
import sys
from typing import ClassVar

import pytest
import torch
from torch import nn

from nnunet_ext.inference import Predictor
from nnunet_ext.objectives import OBJECTIVES, Supervised
from nnunet_ext.planning.networks import FAMILIES
from nnunet_ext.planning.networks.family import Family, NetworkOptions
from nnunet_ext.store.settings import Section
from nnunet_ext.trainers import nnUNetTrainerExt
from support.workspace import CPU, SHORT


class Shallow(nn.Module):
    def __init__(self, input_channels, num_classes, strides, width, deep_supervision):
        super().__init__()
        self.encoder, self.decoder = nn.Conv3d(input_channels, width, 3, padding=1), nn.Module()
        self.decoder.seg_layers = nn.ModuleList([nn.Conv3d(width, num_classes, 1)])
        self.decoder.deep_supervision = deep_supervision

    def forward(self, image):
        logits = self.decoder.seg_layers[0](self.encoder(image).relu())
        return [logits] if self.decoder.deep_supervision else logits


class ShallowOptions(NetworkOptions):
    width: int = 4

    def arguments(self, patch_size, spacing):
        return {"strides": [[1, 1, 1]] * 2, "width": self.width}


SHALLOW = Family("shallow", "Shallow", "my_lab.Shallow", "ShallowTrainer", ShallowOptions, {"tiny": {}, "base": {}})


class ShallowTrainer(nnUNetTrainerExt):
    family = SHALLOW


class NoiseSettings(Section):
    noise: float = 0.1


class Denoising(Supervised):
    key, settings_type = "denoising", NoiseSettings
    trainers: ClassVar = {"shallow": "DenoisingTrainer"}

    def training_loss(self, network, loss, data, target):
        return loss(network(data + self.settings.noise * torch.randn_like(data)), target)


class DenoisingTrainer(ShallowTrainer):
    objective_type = Denoising


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "my_lab", sys.modules[__name__])
    monkeypatch.setattr(Shallow, "__module__", "my_lab")
    monkeypatch.setenv("nnUNet_ext_trusted_packages", "my_lab")
    monkeypatch.setitem(FAMILIES, "shallow", SHALLOW)
    monkeypatch.setattr("nnunet_ext.inference.model.PLAIN_TRAINERS", {"ShallowTrainer", "DenoisingTrainer"})
    OBJECTIVES.append(Denoising)
    yield
    OBJECTIVES.remove(Denoising)


def test_both_are_planned_trained_and_predicted_with(workspace, registered):
    workspace.plan("shallow", *SHORT, "width=6", "noise=3")
    description, losses = json.loads((workspace.preprocessed / "dataset.json").read_text()), []
    for trainer_class in (ShallowTrainer, DenoisingTrainer):
        trainer = trainer_class(workspace.plans(), "3d_fullres", 0, description, CPU)
        trainer.run_training()
        losses.append(trainer.logger.get_value("train_losses", 0))
        predictor = Predictor(trainer.output_folder_base, device="cpu")
        assert predictor.models[0].networks[0].encoder.out_channels == 6
        assert predictor.predict(torch.randn(9, 9, 9).numpy(), (1, 1, 1)).shape == (9, 9, 9)
    assert trainer.objective.settings.noise == 3
    assert losses[0] != losses[1]
