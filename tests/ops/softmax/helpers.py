"""Run a function of ours beside stock PyTorch and the float64 oracle."""

import torch

import convweld as cw
from convweld.ops.softmax import api
from tests.support.checks import DEVICE, assert_conforms, ran

OPS = ["softmax", "log_softmax", "logsumexp"]
BACKENDS = ["triton", "vendor", "reference"]


def sample(*shape, dtype=torch.float32):
    """Far from unit normal: exp overflows float32, or float16, unless the peak is taken out."""
    return (torch.randn(shape, device=DEVICE) * 2 + (95 if dtype.itemsize > 2 else 12)).to(dtype)


def both_ways(function, x, grad, *arguments):
    x = x.detach().requires_grad_()
    output = function(x, *arguments)
    return output.detach(), *torch.autograd.grad(output, x, grad.to(output.dtype))


def check(op, x, dim, option=None, *, backend="triton", grad=None):
    """`option` is `dtype` or `keepdim`. Returns the names of the kernels that ran forward and backward."""
    stock = getattr(torch, op)
    arguments = (dim,) if option is None else (dim, option)
    if grad is None:
        grad = torch.randn_like(stock(x, *arguments))
    kept = x.clone(), grad.clone()
    with cw.backend(backend), cw.record() as calls:
        ours = both_ways(getattr(api, op), x, grad, *arguments)
    theirs = both_ways(stock, x, grad, *arguments)
    if isinstance(option, torch.dtype):
        exact = both_ways(stock, x.to(option).double(), grad, dim)
    else:
        exact = both_ways(stock, x.double(), grad, *arguments)
    coarsest = min(x.dtype, ours[0].dtype, key=lambda dtype: -torch.finfo(dtype).eps)
    assert_conforms(ours[0], theirs[0], exact[0], "output")
    if coarsest == torch.float64:  # stock is the oracle itself, so its error gives no scale
        torch.testing.assert_close(ours[1], exact[1], rtol=1e-12, atol=1e-13)
    else:
        assert_conforms(ours[1], theirs[1], exact[1], "gradient", coarsest)
    assert ours[0].is_contiguous()
    assert torch.equal(x, kept[0]) and torch.equal(grad, kept[1])
    ((forward_backend, forward),), ((backward_backend, backward),) = (
        ran(calls, op, "forward"),
        ran(calls, op, "backward"),
    )
    assert forward_backend == backward_backend == backend
    return forward, backward
