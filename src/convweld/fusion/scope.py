"""What one thread knows while it runs a fused model."""

import threading
from typing import Any


class _Scope(threading.local):
    def __init__(self) -> None:
        self.inside = False  # a fused forward is running, so maps may leave this one channels-last
        self.observer: Any = None  # an explain.Observer, while `explain` runs the model


scope = _Scope()
