"""How a fused module is told from a stock one: its class is a subclass of its own, with the same name."""

from torch import nn

STOCK = "_convweld_stock_class"
CHANNELS_LAST = "_convweld_channels_last"
PROGRAMS = "_convweld_programs"  # the one entry added to a module's __dict__


def is_fused(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK)


def stock_type(module: nn.Module) -> type:
    """The module's type if `fuse` had not changed it. A subclass that a tool has made since, as FSDP2 does, is kept."""
    return vars(type(module)).get(STOCK, type(module))


def stock_method(module: nn.Module, name: str) -> tuple[type, object] | None:
    """The class that defines an attribute, passing over what `fuse` added, and the attribute as defined."""
    owners = (owner for owner in type(module).__mro__ if STOCK not in vars(owner) and name in vars(owner))
    return next(((owner, vars(owner)[name]) for owner in owners), None)
