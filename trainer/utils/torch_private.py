"""Every use of torch's private API. Each has a test that fails if torch changes it."""

import copy
import gc
import inspect
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import signal_handling

_WORKER_GRACE_SECONDS = 0.2
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_adam_globals = vars(sys.modules["torch.optim.adam"])
_gradient_of = attrgetter("grad")
_autograd_log = logging.getLogger("torch.autograd.graph")


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A DataLoader like this one, with no workers yet and with attributes changed that torch locks."""
    changed = copy.copy(loader)
    vars(changed).update(changes, _iterator=None)
    return changed


def convert_tensors(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace the tensors that `module.to` would, such as a metric's states, with what `convert` returns."""
    module._apply(convert)


def pin(batch: Any) -> Any:
    """The batch in pinned memory, as `DataLoader(pin_memory=True)` would deliver it."""
    return _pin_memory.pin_memory(batch)


def find_worker_pools(iterator: object, depth: int = 5) -> list[Any]:
    """The DataLoader iterators with workers that `iterator` is, or holds within a few references."""
    level, seen, pools = [iterator], {id(iterator)}, []
    for _ in range(depth):
        pools += [found for found in level if _is_pool(found)]
        small = [found for found in level if not isinstance(found, list | tuple | dict) or len(found) < 64]
        holders = [found for found in small if not (callable(found) or _is_pool(found))]
        level = list(
            {id(found): found for found in gc.get_referents(*holders) if id(found) not in seen}.values()
        )
        seen.update(map(id, level))
    return pools


def _is_pool(value: object) -> bool:
    return hasattr(type(value), "_shutdown_workers")


def keep_sigterm_handler() -> None:
    """If this new process becomes a DataLoader worker, have torch leave its SIGTERM handler in place."""
    handling: Any = signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_others() -> None:
        set_handlers()
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))

    handling._set_worker_signal_handlers = set_others


def stop_workers(pool: Any) -> None:
    """End a DataLoader iterator's workers now. torch would wait five seconds for each busy one."""
    if pool._shutdown:
        return
    if hasattr(pool, "_pin_memory_thread"):  # It reads from the workers, so it ends first.
        pool._pin_memory_thread_done_event.set()
        pool._worker_result_queue.put((None, None))
        pool._pin_memory_thread.join()
    if pool._worker_pids_set:  # Or torch's SIGCHLD handler would raise.
        torch._C._remove_worker_pids(id(pool))
        pool._worker_pids_set = False
    pool._shutdown = True
    pool._workers_done_event.set()
    for queue in pool._index_queues:
        queue.put(None)
    deadline = time.monotonic() + _WORKER_GRACE_SECONDS
    for worker in pool._workers:
        worker.join(max(0.0, deadline - time.monotonic()))
        worker.kill()
    for worker in pool._workers:
        worker.join()
    for queue in (*pool._index_queues, pool._worker_result_queue):
        queue._ignore_epipe = True  # With its reader closed, a feeder thread stuck on a full pipe ends.
        queue.cancel_join_thread()
        if queue._thread is None or queue._buffer:  # Before `close`, after which the feeder closes it too.
            queue._reader.close()
        queue.close()
    pool._task_info.clear()


def run_backward(loss: Tensor, inputs: Sequence[Tensor] = ()) -> None:
    """`loss.backward(inputs=inputs)` for a loss of one element, less its checks of the arguments."""
    is_plain = type(loss) is Tensor and _is_torchs(Tensor.backward) and _is_torchs(torch.autograd.backward)
    if not is_plain or not loss.is_floating_point() or torch._C._is_torch_function_mode_enabled():
        loss.backward(inputs=inputs or None)
        return
    # The wrapper only hands Python's context to an accelerator's threads, and logs for those who debug torch.
    is_wrapped = not loss.is_cpu or _autograd_log.isEnabledFor(logging.DEBUG)
    run: Any = _engine_run_backward if is_wrapped else torch.autograd.Variable._execution_engine.run_backward
    run((loss,), (torch.ones_like(loss),), False, False, tuple(inputs), True, True)


@lru_cache(maxsize=256)
def _is_torchs(function: Any) -> bool:
    """Whether torch defined this function and all that it wraps. A patch may copy all but its globals."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    return not hasattr(function, "__wrapped__") or _is_torchs(function.__wrapped__)


def is_step_plain(optimizer: Optimizer) -> bool:
    """Whether nothing listens to the optimizer's `step`: no hook, and no patch but a scheduler's."""
    step, patched = type(optimizer).step, optimizer.__dict__.get("step")
    if patched is not None and not (
        getattr(patched, "__wrapped__", None) is step and _is_schedulers(patched)
    ):
        return False
    return _is_torchs(step) and not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def _is_schedulers(step: Any) -> bool:
    return getattr(step, "__globals__", None) is vars(lr_scheduler)


def is_zero_grad_plain(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `zero_grad` is torch's, which only drops the gradients."""
    method = getattr(type(optimizer), "zero_grad", None)
    return method is Optimizer.zero_grad and _is_torchs(method) and "zero_grad" not in optimizer.__dict__


def is_adam_plain(optimizer: Any) -> bool:
    """Whether the two functions that Adam's `step` calls are torch's own."""
    is_class_plain = _is_torchs(type(optimizer)._init_group) and "_init_group" not in optimizer.__dict__
    return is_class_plain and _is_torchs(_adam_globals["adam"])


def is_initialised(optimizer: object) -> bool:
    """Whether the optimizer has the tables of hooks that `Optimizer.__init__` makes."""
    return hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


def is_profiled() -> bool:
    """Whether torch's profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def bare_step(optimizer: Optimizer) -> Callable[[Optimizer], Any] | None:
    """The class's `step` without the wrappers that run hooks and the profiler, and turn gradients off."""
    step = type(optimizer).step
    is_usual = (
        getattr(step, "hooked", False) and _is_torchs(step) and not optimizer.defaults.get("differentiable")
    )
    return inspect.unwrap(step) if is_usual else None


set_grad_enabled = torch._C._set_grad_enabled  # `torch.no_grad()` takes ten times as long.


def note_stepped(optimizer: Optimizer) -> None:
    """Tell the optimizer's schedulers that it has stepped, as their wrapper around `step` would."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's elements fill their memory, in some order, with no gap or overlap."""
    return tensor.is_contiguous() or bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def fused_adam(
    parameters: list[Tensor], moments: Sequence[list[Tensor]], steps: list[Tensor], group: dict[str, Any]
) -> None:
    """One fused update of a group, from its parameters' gradients and its three kinds of moments."""
    if steps[0].is_cpu:
        torch._foreach_add_(steps, _ONE, alpha=1.0)  # A Python number would be wrapped once per tensor.
    else:
        torch._foreach_add_(steps, 1)
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    kernel(
        parameters, [*map(_gradient_of, parameters)], *moments, steps,
        lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=group["weight_decay"], eps=group["eps"],
        amsgrad=group["amsgrad"], maximize=group["maximize"],
    )  # fmt: skip
    torch._C._increment_version(parameters)  # The kernel does not, and autograd's in-place check needs it.


def copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """`target.copy_(source)` for each pair, in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def found_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Whether unscaling this optimizer's gradients met an infinity or NaN."""
    return any(found.item() for found in scaler._found_inf_per_device(optimizer).values())


def uncompiled(model: object) -> object:
    """The module that `torch.compile` wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def version_of(tensors: Iterable[Tensor]) -> int:
    """A number that grows whenever one of the tensors is changed in place."""
    return sum(tensor._version for tensor in tensors)
