"""A small network, and a loop that trains it."""

import torch
from torch import nn

from tests.support.checks import DEVICE
from tests.support.training import noise


def unit(channels=8):
    return nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body, self.dropout, self.head = unit(), nn.Dropout(dropout), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.dropout(self.body(x)).mean((2, 3)))


def batch(step, samples=2, side=6):
    return noise((samples, 8, side, side), seed=step)


def trained(model, body, steps):
    torch.manual_seed(3)
    optimizer, kept = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=0.1), []
    for step in range(steps):
        kept.append(body(model, step))
        optimizer.step()
        optimizer.zero_grad(set_to_none=not isinstance(model, Net) or step % 2 == 0)
    return kept, model.state_dict(), torch.rand(3, device=DEVICE)
