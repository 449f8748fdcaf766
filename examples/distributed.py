"""Train a fused ResNet-18 with SyncBatchNorm under DistributedDataParallel, on random data.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn

import convweld as cw


def main() -> None:
    rank, on_gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    model = torchvision.models.resnet18(num_classes=10).to(device)
    if on_gpus:  # DistributedDataParallel refuses SyncBatchNorm on the CPU
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model = nn.parallel.DistributedDataParallel(cw.fuse(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    torch.manual_seed(dist.get_rank())
    images, labels = torch.randn(8, 3, 32, 32, device=device), torch.randint(10, (8,), device=device)
    for step in range(5):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpus):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
