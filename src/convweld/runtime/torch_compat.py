"""Private parts of PyTorch that the runtime uses, for their speed or because nothing public does the job."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format as suggest_memory_format

# (shape, strides, dtype) -> tensor on the current GPU, as in the code that torch.compile generates.
empty_strided_cuda: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
# Dynamo's check of many tensors' types, devices, dtypes, shapes and strides, in one call.
TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
# (targets, sources): in one launch, where each pair has the same strides.
copy_many: Any = torch._foreach_copy_
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# Whether a gradient is one of the many that `is_grads_batched=True` sends at once. It has no memory of its own.
is_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
