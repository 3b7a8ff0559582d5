import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.scans.orientation import ModelOrder, Stored, Turn
from nnunet_ext.scans.reading import read_geometry
from nnunet_ext.store.preprocessed import TurnedArray
from support.anatomy import ORDERS

VOXELS = np.arange(3 * 4 * 5, dtype=np.float32).reshape(3, 4, 5)
orders = st.sampled_from(ORDERS)
THICK = (5, 1, 1)


def stored_as(order):
    return sitk.DICOMOrient(sitk.GetImageFromArray(VOXELS), order)


def test_every_order_is_read_from_the_header_and_turned_as_simpleitk_turns_it(tmp_path):
    for order in ORDERS:
        sitk.WriteImage(stored_as(order), tmp_path / "scan.nii")
        assert read_geometry(tmp_path / "scan.nii").stored.order == order
        np.testing.assert_array_equal(
            Turn.between("LPS", order).apply(VOXELS), sitk.GetArrayFromImage(stored_as(order))
        )


@given(orders, orders, orders)
def test_turns_compose_and_invert(first, second, third):
    turn = Turn.between(first, second)
    assert turn.then(Turn.between(second, third)) == Turn.between(first, third)
    assert turn.inverse == Turn.between(second, first)


@given(orders, st.lists(st.tuples(st.integers(0, 2), st.integers(3, 6)), min_size=3, max_size=3))
def test_a_box_of_a_turned_array_is_that_box_of_the_whole(order, sides):
    turn, box = Turn.between("LPS", order), (slice(None), *(slice(*side) for side in sides))
    np.testing.assert_array_equal(TurnedArray(VOXELS[None], turn)[box], turn.apply(VOXELS[None])[box])


def test_thick_slices_in_several_planes_stay_on_their_axis():
    order = ModelOrder.of([Stored("LPS", THICK)] * 3 + [Stored("PIL", THICK)] * 2)
    assert not order.is_single
    for usual in ("LPS", "PIL"):
        for other in ORDERS:
            turn = Turn.between(usual, other)
            assert order.turn(Stored(other, turn.pick(THICK))) == turn.inverse


@pytest.mark.parametrize("claimed", ["LPS", "RAS", "PSL"])
def test_headers_that_mean_nothing_turn_no_scan(claimed):
    assert ModelOrder.of([Stored("LPS", THICK, is_trusted=False)]).turn(Stored(claimed, THICK)) == Turn()
    assert ModelOrder.of([Stored("RAI", THICK)]).turn(Stored(claimed, THICK, is_trusted=False)) == Turn()
