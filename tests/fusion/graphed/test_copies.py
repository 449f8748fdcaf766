"""Gradients leave a graph as fresh tensors, whether they are packed or not."""

import torch

from convweld.fusion.graphed.copies import GradientCopies
from tests.support.checks import DEVICE
from tests.support.training import noise


def test_gradients_keep_their_order_strides_and_alignment():
    window = noise((5, 3, 3, 3)).contiguous(memory_format=torch.channels_last)
    large, broadcast = noise((513, 512)).t(), noise((1, 3)).expand(2, 3)
    given = [noise((3,)), None, large, noise((7,)).half(), window, broadcast, noise((0, 4)), noise(()), None]
    copies = GradientCopies(given, torch.device(DEVICE))
    first, second = copies(), copies()
    for each in second:
        if each is not None:
            each.add_(1)
    torch.testing.assert_close(first, given, rtol=0, atol=0)
    assert (first[2].stride(), first[4].stride(), first[5].stride()) == (large.stride(), window.stride(), (3, 1))
    assert all(each is None or each.data_ptr() % 64 == 0 for each in first)
    storages = [first[place].untyped_storage().data_ptr() for place in (0, 4, 7, 2, 3)]
    assert storages[0] == storages[1] == storages[2] and len(set(storages)) == 3
