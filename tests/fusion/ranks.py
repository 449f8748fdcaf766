"""What each of two processes checks under torchrun, over gloo: on the CPU, or sharing one GPU."""

import copy
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchvision.models.resnet import BasicBlock

import convweld as cw
from tests.support import interpreter  # noqa: F401
from tests.support.checks import DEVICE, backends
from tests.support.training import col, feature_map, randomized

to_sync = nn.SyncBatchNorm.convert_sync_batchnorm


def model_and_batch():
    torch.manual_seed(0)
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16))
    layers = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), BasicBlock(8, 16, 1, shortcut)
    return randomized(nn.Sequential(*layers)), feature_map(6, 1, 6, 6)


def loss_of(model, x):
    return model(x).sin().sum()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def assert_fused(calls, norms=4):
    assert sum((call.op, call.direction) == ("batch_norm", "forward") for call in calls) == norms
    assert backends(calls, "batch_norm") == {"triton"}


def shared_statistics_have_known_values(rank):
    for backend in ("triton", "reference"):
        norm = cw.fuse(to_sync(nn.Sequential(nn.BatchNorm2d(1)).to(DEVICE)))
        with cw.backend(backend):
            norm(col(4, 4, 4) if rank else col(0))
        assert_close([norm[0].running_mean.item(), norm[0].running_var.item()], [0.3, 1.3])


def shared_statistics_equal_the_joined_batchs(rank):
    for split, convert_first in (2, True), (0, False):  # uneven, and with one rank's batch empty
        stock, x = model_and_batch()
        fused = cw.fuse(to_sync(copy.deepcopy(stock))) if convert_first else to_sync(cw.fuse(copy.deepcopy(stock)))
        with (
            cw.backend("triton"),
            cw.record() as calls,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy,
        ):
            loss_of(fused, x[split:] if rank else x[:split]).backward()
        assert spy.call_count == 2 * 4
        if rank or split:
            assert_fused(calls)
        loss_of(stock, x).backward()
        for gradient in gradients(fused):
            dist.all_reduce(gradient)
        assert_close([gradients(fused), list(fused.buffers())], [gradients(stock), list(stock.buffers())])


def averaged_stock_gradients():
    stock, x = model_and_batch()
    ((loss_of(stock, x[:3]) + loss_of(stock, x[3:])) / 2).backward()
    return gradients(stock)


def data_parallel(rank):
    for layout in (torch.contiguous_format, torch.channels_last):
        model, x = model_and_batch()
        wrapped = nn.parallel.DistributedDataParallel(cw.fuse(model.to(memory_format=layout)))
        with warnings.catch_warnings(), cw.backend("triton"), cw.record() as calls:
            warnings.simplefilter("error", UserWarning)
            loss_of(wrapped, x[3 * rank :][:3]).backward()
        assert_fused(calls)
        assert_close(gradients(model), averaged_stock_gradients())
        assert all(weight.grad.stride() == weight.stride() for weight in model.parameters())


def fully_sharded(rank):
    mesh = init_device_mesh(DEVICE, (2,))
    for fuse_first in (True, False):
        model, x = model_and_batch()
        for module in (cw.fuse(model) if fuse_first else model)[3], model:
            fully_shard(module, mesh=mesh)
        with cw.backend("triton"), cw.record() as calls:
            loss_of(model if fuse_first else cw.fuse(model), x[3 * rank :][:3]).backward()
        assert_fused(calls)
        expected = [gradient.chunk(2)[rank] for gradient in averaged_stock_gradients()]
        assert_close([gradient.to_local() for gradient in gradients(model)], expected)
        with cw.record() as calls:
            cw.unfuse(model)(x)
        assert not calls


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo")
    checks = [shared_statistics_have_known_values, shared_statistics_equal_the_joined_batchs, data_parallel]
    # On a GPU, sharding needs NCCL, and NCCL needs a GPU for each rank.
    for check in checks + [fully_sharded] * (DEVICE == "cpu"):
        check(dist.get_rank())
        print(f"{check.__name__} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # A thread of gloo's that frees a tensor while Python shuts down aborts the process (pytorch/pytorch#190489).
    os._exit(0)
