import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from nnunet_ext.objectives import Masked, Supervised
from nnunet_ext.objectives.latent_mask import Masking, draw_latent_mask
from nnunet_ext.objectives.masked_loss import softmax_bce
from nnunet_ext.objectives.objective import Task
from support import reference
from support.marks import compiling_devices

CLASSES = IGNORE = 3
CPU = torch.device("cpu")
label_forms = pytest.mark.parametrize(("regions", "ignore"), [(False, None), (False, 3), (True, None), (True, 3)])


def masked_loss(alpha, regions, ignore, batch_dice):
    objective = Masked(
        {"batch_dice": batch_dice, "nnunet_ext": {"masking": {"alpha": alpha}, "training": {"min_recall": 0}}}
    )
    return objective.build_loss(Task(1, 3, regions, ignore)).loss


def random_target(regions, ignore):
    """nnU-Net's target, the one-hot truth, and the ignored voxels."""
    labels = torch.randint(CLASSES, (2, 4, 6, 6))
    ignored = torch.rand(labels.shape) < (0.3 if ignore else 0)
    if not regions:
        return labels.masked_fill(ignored, IGNORE)[:, None], F.one_hot(labels, CLASSES).movedim(-1, 1), ignored
    truth = torch.rand(2, CLASSES, 4, 6, 6) < 0.4
    return torch.cat([truth, ignored[:, None]], 1) if ignore else truth, truth, ignored


def random_problem():
    logits = torch.randn(2, CLASSES, 4, 6, 6, dtype=torch.float64, requires_grad=True)
    scored = torch.rand(2, 2, 2, 3) < 0.5
    return logits, scored, torch.kron(scored.int(), torch.ones(1, 2, 3, 2, dtype=torch.int)).bool()


def with_gradient(value, logits):
    return value.double(), torch.autograd.grad(value, logits)[0]


@label_forms
@pytest.mark.parametrize("batch_dice", [False, True])
def test_masked_loss_is_equation_3(regions, ignore, batch_dice):
    (logits, scored, voxels), (target, truth, ignored) = random_problem(), random_target(regions, ignore)
    probabilities, classes = (logits.sigmoid(), range(3)) if regions else (logits.softmax(1), range(1, 3))
    expected = reference.masked_loss(probabilities, truth.double(), voxels & ~ignored, 0.2, classes, batch_dice)
    actual = masked_loss(0.2, regions, ignore, batch_dice)(logits, target, scored)
    # nnU-Net's Dice term sums in fp32.
    torch.testing.assert_close(with_gradient(actual, logits), with_gradient(expected, logits), atol=1e-7, rtol=1e-6)


@label_forms
def test_labels_outside_the_scored_region_change_nothing(regions, ignore):
    (logits, scored, voxels), loss = random_problem(), masked_loss(0.2, regions, ignore, False)
    target = random_target(regions, ignore)[0]
    other = torch.where(voxels[:, None], target, random_target(regions, ignore)[0])
    first, second = (with_gradient(loss(logits, t, scored), logits) for t in (target, other))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not first[1].movedim(1, -1)[~voxels].any()


@label_forms
def test_nothing_to_score_adds_zero(regions, ignore):
    logits, scored, _ = random_problem()
    value = masked_loss(0.2, regions, ignore, False)(logits, random_target(regions, ignore)[0], scored & False)
    assert value == 0
    assert not torch.autograd.grad(value, logits)[0].any()


def test_bce_is_exact_for_huge_logits():
    logits = torch.tensor([[1000.0, 0, 0], [1000, 0, 0], [5, 5, -3000]], requires_grad=True)
    _, bce = softmax_bce(logits, torch.tensor([[0], [1], [0]]))
    assert bce.flatten().tolist() == pytest.approx([0, 2000 - math.log(2), 2 * math.log(2)], abs=1e-3)
    expected = torch.tensor([[0, 0, 0], [2, -1.5, -0.5], [-1, 1, 0]])
    torch.testing.assert_close(torch.autograd.grad(bce.sum(), logits)[0], expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_each_coarser_output_weighs_half(outputs):
    loss = Supervised({}).build_loss(Task(1, 3))
    logits = [torch.randn(2, 3, n, n, n) for n in (8, 4, 2)]
    targets = [torch.randint(3, (2, 1, n, n, n)) for n in (8, 4, 2)]
    weights = {1: [1], 3: [4 / 7, 2 / 7, 1 / 7]}[outputs]
    expected = sum(w * loss(x, y) for w, x, y in zip(weights, logits, targets, strict=False))
    torch.testing.assert_close(loss(logits[:outputs], targets), expected)


@given(
    grid=st.tuples(*[st.integers(1, 9)] * 3),
    size=st.tuples(*[st.integers(1, 12)] * 3),
    fraction=st.floats(0.01, 1),
    unit=st.sampled_from(["block", "token"]),
)
def test_every_sample_scores_something_and_hides_only_what_it_scores(grid, size, fraction, unit):
    mask = draw_latent_mask(Masking(mask_size=size, mask_fraction=fraction, visible_unit=unit), 3, grid, CPU)
    assert mask.scored.shape == mask.hidden.shape == (3, *grid)
    assert mask.scored.flatten(1).any(1).all()
    assert not (mask.hidden & ~mask.scored).any()


def test_a_mask_of_blocks_scores_and_hides_the_shares_that_it_is_given():
    mask = draw_latent_mask(Masking(mask_size=(2, 2, 2), mask_fraction=0.5, visible_share=0.2), 50, (8, 8, 8), CPU)
    assert mask.scored.float().mean() == 0.5
    assert mask.hidden.sum() / mask.scored.sum() == pytest.approx(0.8, abs=0.03)
    assert set(F.avg_pool3d(mask.hidden.float(), 2).unique().tolist()) == {0, 1}
    assert torch.equal(*draw_latent_mask(Masking(visible_share=0), 2, (8, 8, 8), CPU))


def test_the_default_mask_scores_three_quarters_and_hides_three_tenths():
    mask = draw_latent_mask(Masking(), 50, (8, 8, 8), CPU)
    assert [part.float().mean().item() for part in mask] == pytest.approx([0.75, 0.3], abs=0.01)


def test_the_papers_mask_scores_two_of_sixteen_slabs():
    masking = Masking(mask_size=(1, 1024, 1024), mask_fraction=0.125, visible_share=0.2, visible_unit="token")
    mask = draw_latent_mask(masking, 1, (16, 16, 16), CPU)
    assert sorted(mask.scored[0].sum((1, 2)).tolist()) == [0] * 14 + [256] * 2
    assert 0 < mask.hidden[0].sum((1, 2)).max() < 256


@compiling_devices
def test_the_masked_loss_compiles_whole(device):
    loss, (logits, scored, _) = masked_loss(0.2, False, IGNORE, True), random_problem()
    inputs = logits, random_target(False, IGNORE)[0], scored
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    actual = compiled(*(tensor.to(device) for tensor in inputs)).cpu()
    torch.testing.assert_close(
        with_gradient(actual, logits), with_gradient(loss(*inputs), logits), atol=1e-6, rtol=1e-5
    )


def gain_of_min_recall(objective, logits, target, regions=False, ignore=None):
    losses = (
        objective({"nnunet_ext": {"training": {"min_recall": value}}}).build_loss(Task(1, 3, regions, ignore))
        for value in (0.25, 0)
    )
    with_term, without = (loss(logits, target) for loss in losses)
    return with_gradient(with_term - without, logits)


@pytest.mark.parametrize(("objective", "weight"), [(Supervised, 1), (Masked, 0.2)])
def test_a_class_that_is_given_up_on_keeps_its_gradient(objective, weight):
    """Class 1 has taken class 2's only voxel. The last voxel is ignored."""
    logits = torch.tensor([[9.0, 0, 0], [0, 9, 0], [0, 30, 0], [0, 0, 9]]).T.reshape(1, 3, 1, 1, 4).requires_grad_()
    value, gradient = gain_of_min_recall(objective, logits, torch.tensor([0, 1, 2, 3]).view(1, 1, 1, 1, 4), ignore=3)
    assert value.item() == pytest.approx(weight * (30 - math.log(4)) / 2, rel=1e-4)
    expected = torch.zeros(3, 4)
    expected[1:, 2] = torch.tensor([0.5, -0.5]) * weight
    torch.testing.assert_close(gradient.view(3, 4), expected, atol=1e-4, rtol=0)


def test_regions_that_are_found_or_absent_add_nothing():
    logits = torch.tensor([[5.0, 5], [-30, -30], [-10, -10]]).view(1, 3, 1, 1, 2).requires_grad_()
    target = torch.tensor([[1, 1], [0, 0], [1, 0]]).view(1, 3, 1, 1, 2).bool()
    value, gradient = gain_of_min_recall(Supervised, logits, target, regions=True)
    assert value.item() == pytest.approx((10 - math.log(4)) / 3, rel=1e-4)
    assert gradient.flatten().tolist() == pytest.approx([0, 0, 0, 0, -1 / 3, 0], abs=1e-4)


@pytest.mark.parametrize("ignore", [None, IGNORE])
def test_cross_entropy_is_the_same_past_the_size_limit_of_nll_loss(monkeypatch, ignore):
    logits = random_problem()[0]
    target = random_target(False, ignore)[0]
    loss = Supervised({}).build_loss(Task(1, CLASSES, False, ignore))
    expected = with_gradient(loss(logits, target), logits)
    monkeypatch.setattr("nnunet_ext.objectives.supervised.MAX_NLL_LOSS_ELEMENTS", logits.numel())
    monkeypatch.delattr(F, "nll_loss")
    torch.testing.assert_close(with_gradient(loss(logits, target), logits), expected)
