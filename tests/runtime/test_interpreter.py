"""The control for the suite's own check of addresses."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def copy(source, target, count):
    index = tl.arange(0, 8)
    tl.store(target + index, tl.load(source + index, index < count), index < count)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, compute-sanitizer does this")
@pytest.mark.parametrize(("read", "written", "access"), [(4, 5, "load"), (5, 4, "store")])
def test_one_element_too_many_is_caught(read, written, access):
    source, target = torch.ones(8)[:read], torch.zeros(8)[:written]
    copy[(1,)](source, target, 4)
    assert target.sum() == 4
    with pytest.raises(Exception, match=f"{access} reaches outside"):
        copy[(1,)](source, target, 5)
