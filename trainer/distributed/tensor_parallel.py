"""What Treadle adds to the tensor parallelism that a module applies in `configure_model`.

Ranks along the mesh's `tensor` dimension get the same batches and RNG state. They never exchange the gradient
of a parameter that each of them holds, since each is meant to compute the same one.
"""

import math
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import rng
from ..accelerator import local_shard
from ..utils.messages import warn
from .communicator import Communicator
from .dtensors import is_split_along

_TOLERANCE = 0.01  # Relative. Kernels need not be deterministic, and may compute in 16 bits.


def set_up(parameters: list[Tensor], mesh: DeviceMesh, cleanup: ExitStack) -> None:
    """Prepare for a run on `mesh`, the ranks along `tensor`. `cleanup` takes the hooks off again."""
    if not any(is_split_along(parameter, mesh) for parameter in parameters):
        warn(
            'No parameter is split along "tensor", so its ranks only repeat the same work. In '
            'configure_model, call parallelize_module with self.device_mesh["tensor"] and a plan.'
        )
    for parameter in parameters:
        if isinstance(parameter, DTensor) and parameter.is_floating_point():
            # Under sequence parallelism a gradient arrives as partial sums. A frozen parameter takes no hook.
            was_trainable, parameter.requires_grad = parameter.requires_grad, True
            hook = parameter.register_hook(partial(DTensor.redistribute, placements=parameter.placements))
            cleanup.enter_context(hook)
            parameter.requires_grad = was_trainable
    if mesh.device_type != "cpu":
        # torch's first random operation on a DTensor gives every rank the GPU RNG state of rank 0. In a step,
        # that would undo a resume and make all ranks' dropout alike, so have it happen now.
        with rng.preserved():
            DTensor.from_local(torch.empty(1, device="meta"), mesh).uniform_()


def to_plain(tensor: Tensor) -> Tensor:
    """The whole tensor, still in the autograd graph. One that a collective is still filling is waited for."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole if type(whole) is Tensor else whole.clone()


def verify_replicas(
    names: dict[Tensor, str], parameters: list[Tensor], mesh: DeviceMesh, communicator: Communicator
) -> None:
    """Raise if the ranks along `tensor` disagree on a gradient that each computes. A collective."""
    own = {
        names[parameter]: local_shard(parameter.grad).norm().item()
        for parameter in parameters
        if parameter in names and parameter.grad is not None and not is_split_along(parameter, mesh)
    }
    by_rank = communicator.gather_objects(own, "the comparison of tensor-parallel ranks")
    for rank, norms in enumerate(by_rank):
        first = by_rank[rank - rank % mesh.size()]
        noise = 1e-4 * math.hypot(*first.values())
        for name in sorted(norms.keys() & first.keys()):
            if abs(norms[name] - first[name]) > _TOLERANCE * first[name] + noise:
                raise RuntimeError(
                    f'The ranks along "tensor" computed different gradients for {name}, so their copies of '
                    "it would drift apart. They must read the same batches and draw the same random numbers: "
                    "divide data and seed by the data-parallel rank, and not by the global one. If the layer "
                    "works on split activations, add it to the plan, as with SequenceParallel."
                )
