import signal

import pytest
import torch

from support.ranks import CONTENDERS, gradients, on_two_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("contender", CONTENDERS, ids=str)
def test_two_ranks_give_the_gradients_of_one_process_with_the_whole_batch(ranks, contender):
    expected = gradients(*contender)
    for found, _ in ranks:
        assert torch.dist(found[CONTENDERS.index(contender)], expected) < 1e-3 * expected.norm()


def test_a_signal_to_one_rank_stops_both_at_the_same_step(ranks):
    assert [served for _, served in ranks] == [[0, signal.SIGTERM]] * 2
