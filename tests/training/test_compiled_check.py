"""On the CPU, with stand-ins for a compiler that is right, wrong or short of memory."""

import pytest
import torch

from nnunet_ext.trainers import nnUNetTrainerExt
from support.workspace import log_of

COMPILE = torch.compile


def compiled_trainer(workspace, monkeypatch, factor):
    """Compiled code multiplies each cell's output by `factor`. Also returns the options of each compilation."""
    requests = []

    def backend(graph, inputs):
        is_cell = any("feed_forward" in node.name for node in graph.graph.nodes)
        return lambda *tensors: [output * factor if is_cell else output for output in graph(*tensors)]

    def compile_with_stand_in(work, dynamic=False, options=None):
        requests.append(options)
        return COMPILE(work, backend=backend, dynamic=dynamic)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_with_stand_in)
    monkeypatch.setattr(nnUNetTrainerExt, "_do_i_compile", lambda self: True)
    workspace.plan("3dtu", "cells=1", "patch_size=8,16,16", "batch_size=2", "dropout=0.5")
    trainer = workspace.trainer("nnUNetTrainer3DTUMasked", "short")
    trainer.on_train_start()
    return trainer, requests


def take_steps(trainer):
    return torch.stack([trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(3)])


def test_a_compiled_step_that_agrees_is_kept_and_the_check_changes_no_step(workspace, monkeypatch):
    checked, _ = compiled_trainer(workspace, monkeypatch, 1)
    losses = take_steps(checked)
    assert checked.compilation.joins_kernels
    assert not checked.compilation.has_failed
    unchecked, _ = compiled_trainer(workspace, monkeypatch, 1)
    unchecked.compilation.stop_joining_kernels()
    assert torch.equal(take_steps(unchecked), losses)


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_a_compiled_step_with_other_gradients_is_given_up(workspace, monkeypatch, factor):
    trainer, _ = compiled_trainer(workspace, monkeypatch, factor)
    assert take_steps(trainer)[1:].isfinite().all()
    assert log_of(trainer).count("uncompiled. ArithmeticError: the compiled step gave another gradient") == 1


def test_with_no_room_for_the_check_the_experimental_option_is_dropped(workspace, monkeypatch):
    def run_out_uncompiled(*_):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError

    trainer, requests = compiled_trainer(workspace, monkeypatch, 1)
    trainer.network.decoder.from_tokens.register_forward_pre_hook(run_out_uncompiled)
    assert take_steps(trainer).isfinite().all()
    assert requests[-1]["combo_kernels"] is False
