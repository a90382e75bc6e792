"""Every use of torch's private API, each with a fallback on the public one.

A private name is looked up once, with `find`, which gives `None` if this torch lacks it. The function
that needs the name then takes the public way, so a new torch can make Treadle slower but not break it.
`compile="static"` has no such fallback, and keeps its private names in `compile/private.py`.
"""

import copy
import ctypes
import inspect
import logging
import pkgutil
import signal
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, Optimizer, lr_scheduler
from torch.utils.data import DataLoader, default_collate

from . import nested


def find(name: str) -> Any:
    """The object named by "module:attribute", or `None` if there is none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


@lru_cache(maxsize=256)
def _is_from_torch(function: Any) -> bool:
    """Whether torch defined this function and all that it wraps.

    A patch made with `functools.wraps` copies the original's `__module__`, but has globals of its own.
    """
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    return not hasattr(function, "__wrapped__") or _is_from_torch(function.__wrapped__)


# Tensors and modules.

_foreach_copy = find("torch:_foreach_copy_")
_has_version_counter = find("torch:Tensor._version") is not None


def copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """`target.copy_(source)` for each pair, in one call."""
    if _foreach_copy is not None:
        _foreach_copy(list(targets), list(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def version_of(tensors: Iterable[Tensor]) -> int:
    """A number that changes whenever one of the tensors is changed in place."""
    if _has_version_counter:
        return sum(tensor._version for tensor in tensors)
    contents = (_to_plain(tensor).cpu().contiguous().view(-1).view(torch.uint8) for tensor in tensors)
    return hash(tuple(hash(content.numpy().tobytes()) for content in contents))


def _to_plain(tensor: Any) -> Tensor:
    """The values of a tensor that may be sharded or sparse."""
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().to_dense()


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's elements fill their memory, in some order, with no gap or overlap."""
    if tensor.is_contiguous():
        return True
    dims_by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(dims_by_stride).is_contiguous()


def convert_tensors(metric: Any, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace the states of a torchmetrics object with what `convert` returns, a tensor of another dtype."""
    if hasattr(metric, "_apply"):
        metric._apply(convert)
    else:
        metric.set_dtype(convert(torch.empty(0, dtype=metric.dtype)).dtype)


def non_persistent_buffers(layer: torch.nn.Module) -> dict[str, Tensor]:
    """The layer's own buffers that its `state_dict` leaves out."""
    buffers = dict(layer.named_buffers(recurse=False))
    names = getattr(layer, "_non_persistent_buffers_set", None)
    if names is None:
        names = buffers.keys() - layer.state_dict().keys()
    return {name: buffer for name, buffer in buffers.items() if name in names}


def uncompiled(model: object) -> object:
    """The module that `torch.compile` wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


# The backward pass.

_run_engine = find("torch.autograd:Variable._execution_engine.run_backward")
# This wrapper only hands Python's context to a GPU's threads, and logs for those who debug torch.
_run_wrapped_engine = find("torch.autograd.graph:_engine_run_backward")
_is_function_mode_enabled = find("torch:_C._is_torch_function_mode_enabled")
_can_run_engine = None not in (_run_engine, _run_wrapped_engine, _is_function_mode_enabled)
_autograd_log = logging.getLogger("torch.autograd.graph")


def run_backward(loss: Tensor, inputs: Sequence[Tensor] = ()) -> None:
    """`loss.backward(inputs=inputs)` for a loss of one element, without torch's checks of the arguments."""
    is_plain = (
        _can_run_engine
        and type(loss) is Tensor
        and loss.is_floating_point()
        and _is_from_torch(Tensor.backward)
        and _is_from_torch(torch.autograd.backward)
        and not _is_function_mode_enabled()
    )
    if not is_plain:
        loss.backward(inputs=inputs or None)
        return
    needs_wrapper = not loss.is_cpu or _autograd_log.isEnabledFor(logging.DEBUG)
    run = _run_wrapped_engine if needs_wrapper else _run_engine
    # The flags are retain_graph and create_graph, then allow_unreachable and accumulate_grad.
    run((loss,), (torch.ones_like(loss),), False, False, tuple(inputs), True, True)


_queue_callback = find("torch.autograd:Variable._execution_engine.queue_callback")


def call_after_backward(function: Callable[[], None]) -> None:
    """From a hook of a running backward pass, have `function` called when that pass ends."""
    if _queue_callback is None:  # There is no public way, so name the one that does not need this.
        raise RuntimeError("With this torch and several ranks, call self.manual_backward(loss).")
    _queue_callback(function)


# Optimizers.

# The public function builds a context manager, which takes ten times as long.
set_grad_enabled: Callable[[bool], object] = find("torch:_C._set_grad_enabled") or torch.set_grad_enabled
_increment_version = find("torch:_C._increment_version") or increment_version
_global_pre_hooks = find("torch.optim.optimizer:_global_optimizer_pre_hooks")
_global_post_hooks = find("torch.optim.optimizer:_global_optimizer_post_hooks")
_can_see_global_hooks = None not in (_global_pre_hooks, _global_post_hooks)
_foreach_add = find("torch:_foreach_add_")
_fused_adam = find("torch:_fused_adam_")
_fused_adamw = find("torch:_fused_adamw_")
_can_fuse_adam = None not in (_foreach_add, _fused_adam, _fused_adamw, find("torch.optim:Adam._init_group"))
_found_inf_per_device = find("torch.amp:GradScaler._found_inf_per_device")
_adam_globals = vars(sys.modules[Adam.__module__])
_sgd_globals = vars(sys.modules[SGD.__module__])
_can_see_sgd = find("torch.optim:SGD._init_group") is not None
_profiler_globals = vars(torch.autograd.profiler)
_scheduler_globals = vars(lr_scheduler)
_gradient_of = attrgetter("grad")


def is_step_plain(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` is known to have no hook, and no patch except a scheduler's."""
    step = type(optimizer).step
    patch: Any = optimizer.__dict__.get("step")
    if patch is not None:
        is_from_scheduler = getattr(patch, "__globals__", None) is _scheduler_globals
        if not is_from_scheduler or getattr(patch, "__wrapped__", None) is not step:
            return False
    if not _can_see_global_hooks or _global_pre_hooks or _global_post_hooks:
        return False
    try:
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    except AttributeError:
        return False
    return not has_hooks and _is_from_torch(step)


def is_zero_grad_plain(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `zero_grad` is torch's, which only drops the gradients."""
    method = getattr(type(optimizer), "zero_grad", None)
    return method is Optimizer.zero_grad and _is_from_torch(method) and "zero_grad" not in optimizer.__dict__


def is_adam_plain(optimizer: Any) -> bool:
    """Whether `fused_adam` can replace Adam's `step`: the two functions that it calls are not patched."""
    if not _can_fuse_adam or "_init_group" in optimizer.__dict__:
        return False
    return _is_from_torch(type(optimizer)._init_group) and _is_from_torch(_adam_globals.get("adam"))


def is_sgd_plain(optimizer: Any) -> bool:
    """Whether the two functions that SGD's `step` calls are not patched."""
    if not _can_see_sgd or "_init_group" in optimizer.__dict__:
        return False
    return _is_from_torch(type(optimizer)._init_group) and _is_from_torch(_sgd_globals.get("sgd"))


def is_initialised(optimizer: object) -> bool:
    """Whether `Optimizer.__init__` has run, judged by the tables of hooks that it makes."""
    if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
        return True
    return all(hasattr(optimizer, name) for name in _hook_table_names())


@cache
def _hook_table_names() -> list[str]:
    example = torch.optim.SGD([torch.empty(0, device="cpu")])
    return [name for name, value in vars(example).items() if isinstance(value, OrderedDict)]


def is_profiled() -> bool:
    """Whether torch's profiler may be recording."""
    is_enabled: bool = _profiler_globals.get("_is_profiler_enabled", True)
    return is_enabled


def bare_step(optimizer: Optimizer) -> Callable[[Optimizer], Any] | None:
    """The class's `step` without the wrappers that run hooks and the profiler and turn gradients off.

    It is `None` if the wrappers are not the usual ones.
    """
    step = type(optimizer).step
    has_usual_wrappers = getattr(step, "hooked", False) and _is_from_torch(step)
    if not has_usual_wrappers or optimizer.defaults.get("differentiable"):
        return None
    bare: Callable[[Optimizer], Any] = inspect.unwrap(step)
    return bare


def note_stepped(optimizer: Optimizer) -> None:
    """Tell the optimizer's schedulers that it has stepped, or they would warn that they step first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def fused_adam(
    parameters: list[Tensor],
    moments: Sequence[list[Tensor]],
    steps: list[Tensor],
    group: dict[str, Any],
    step_views: Sequence[Any] = (),
) -> None:
    """One fused update of a parameter group. Call it only if `is_adam_plain`.

    On the CPU, `step_views` are memoryviews of the `steps`, which count many times quicker than tensors do.
    """
    for view in step_views:
        view[()] += 1
    if not step_views:
        _foreach_add(steps, 1)
    kernel = _fused_adamw if group["decoupled_weight_decay"] else _fused_adam
    beta1, beta2 = group["betas"]
    kernel(
        parameters, [*map(_gradient_of, parameters)], *moments, steps,
        lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=group["weight_decay"], eps=group["eps"],
        amsgrad=group["amsgrad"], maximize=group["maximize"],
    )  # fmt: skip
    _increment_version(parameters)  # The kernel omits this, and autograd's in-place check needs it.


def on_one_thread(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function without torch's OpenMP threads. `torch.set_num_threads` would also empty its caches."""
    set_threads, threads = _openmp_thread_setter(), torch.get_num_threads()
    try:
        set_threads(1)
        function(*arguments)
    finally:
        set_threads(threads)


@cache
def _openmp_thread_setter() -> Callable[[int], object]:
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads
    except (OSError, AttributeError):
        return lambda _: None


def found_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Whether unscaling this optimizer's gradients met an infinity or NaN."""
    if _found_inf_per_device is not None:
        return any(found.item() for found in _found_inf_per_device(scaler, optimizer).values())
    gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
    return not all(_to_plain(gradient).isfinite().all() for gradient in gradients if gradient is not None)


# DataLoaders and their workers.

# The attribute in which a DataLoader keeps the iterator that owns its persistent workers.
LOADER_ITERATOR = "_iterator"
# What a subclass of DataLoader may override to change how batches are made.
LOADER_ITERATION_METHODS = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")

_pin_memory = find("torch.utils.data._utils.pin_memory:pin_memory")
_signal_handling = find("torch.utils.data._utils:signal_handling")
_remove_worker_pids = find("torch:_C._remove_worker_pids")
_BaseIterator = find("torch.utils.data.dataloader:_BaseDataLoaderIter")
_ITERATOR_ATTRIBUTES = (
    "_index_queues", "_pin_memory", "_shutdown", "_task_info", "_worker_pids_set", "_worker_result_queue",
    "_workers", "_workers_done_event",
)  # fmt: skip
_PINNING_ATTRIBUTES = ("_pin_memory_thread", "_pin_memory_thread_done_event")
_WORKER_GRACE_SECONDS = 0.2


def copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy of a DataLoader that has no workers yet, with changes to attributes that torch locks."""
    changed = copy.copy(loader)
    for name, value in vars(loader).items():
        is_torch_iterator = isinstance(value, Iterator) and type(value).__module__ == DataLoader.__module__
        if name == LOADER_ITERATOR or is_torch_iterator:
            vars(changed)[name] = None
    vars(changed).update(changes)
    return changed


def is_collate_plain() -> bool:
    """Whether `default_collate` treats tuples of tensors in torch's way, since nobody registered another."""
    collate_globals = default_collate.__globals__
    collate_by_type = collate_globals.get("default_collate_fn_map", {})
    stacks_tensors = getattr(collate_by_type.get(Tensor), "__globals__", None) is collate_globals
    return stacks_tensors and not any(issubclass(tuple, cls) for cls in collate_by_type)


def pin(batch: Any) -> Any:
    """The batch in pinned memory, as `DataLoader(pin_memory=True)` would deliver it."""
    if _pin_memory is not None:
        return _pin_memory(batch)
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    return nested.map_leaves(batch, lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf)


def keep_sigterm_handler() -> None:
    """If this forked process becomes a DataLoader worker, keep torch from replacing its SIGTERM handler."""
    set_handlers = getattr(_signal_handling, "_set_worker_signal_handlers", None)
    if set_handlers is None:
        return

    def set_other_handlers() -> None:
        set_handlers()
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))

    _signal_handling._set_worker_signal_handlers = set_other_handlers


def stop_workers(iterator: Any) -> None:
    """End a DataLoader iterator's workers now, where torch would wait five seconds for each busy one.

    It does nothing to any other object. The caller drops the iterator afterwards, and then torch ends
    whatever workers are left.
    """
    if not _can_stop_workers(iterator) or iterator._shutdown:
        return
    if iterator._pin_memory:  # That thread reads from the workers, so it ends first.
        iterator._pin_memory_thread_done_event.set()
        iterator._worker_result_queue.put((None, None))
        iterator._pin_memory_thread.join()
    if iterator._worker_pids_set:  # torch's SIGCHLD handler raises if a worker that it watches is killed.
        _remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    iterator._shutdown = True
    iterator._workers_done_event.set()
    for queue in iterator._index_queues:
        queue.put(None)
    deadline = time.monotonic() + _WORKER_GRACE_SECONDS
    for worker in iterator._workers:
        worker.join(max(0.0, deadline - time.monotonic()))
        worker.kill()
    for worker in iterator._workers:
        worker.join()
    for queue in (*iterator._index_queues, iterator._worker_result_queue):
        _close_queue(queue)
    iterator._task_info.clear()


def _can_stop_workers(iterator: Any) -> bool:
    """Whether this is a DataLoader iterator with workers, and has every name that `stop_workers` uses."""
    if _remove_worker_pids is None or not hasattr(type(iterator), "_shutdown_workers"):
        return False
    if not all(hasattr(iterator, name) for name in _ITERATOR_ATTRIBUTES):
        return False
    return not iterator._pin_memory or all(hasattr(iterator, name) for name in _PINNING_ATTRIBUTES)


def _close_queue(queue: Any) -> None:
    """Close a multiprocessing queue. Closing its reader ends a feeder thread that is stuck on a full pipe."""
    queue._ignore_epipe = True
    queue.cancel_join_thread()
    if queue._thread is None or queue._buffer:  # Otherwise the feeder thread closes it, after `close`.
        queue._reader.close()
    queue.close()


@contextmanager
def quick_worker_shutdown() -> Iterator[None]:
    """A DataLoader iterator that is dropped inside this block ends its workers with `stop_workers`.

    This reaches iterators that a wrapper hides. One that the wrapper keeps is not dropped, so its
    workers live on.
    """
    classes = [] if _BaseIterator is None else [_BaseIterator]
    for cls in classes:  # The list grows to hold every subclass, torchdata's among them.
        classes += cls.__subclasses__()
    originals = {cls: vars(cls)["_shutdown_workers"] for cls in classes if "_shutdown_workers" in vars(cls)}
    for cls, original in originals.items():
        cls._shutdown_workers = _after_stopping_workers(original)
    try:
        yield
    finally:
        for cls, original in originals.items():
            cls._shutdown_workers = original


def _after_stopping_workers(shutdown: Callable[[Any], None]) -> Callable[[Any], None]:
    def stop_then_shut_down(iterator: Any) -> None:
        stop_workers(iterator)
        shutdown(iterator)  # It returns at once, unless `stop_workers` could do nothing.

    return stop_then_shut_down


def on_each_collective(listener: Callable[[], None]) -> AbstractContextManager[Any]:
    """Inside the block, call `listener` before each operation of `torch.distributed`, if torch lets us."""
    base = find("torch.utils._python_dispatch:TorchDispatchMode")
    if base is None:
        return nullcontext()

    def dispatch(_mode: object, operator: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            listener()
        return operator(*args, **kwargs or {})

    mode: AbstractContextManager[Any] = type("Listening", (base,), {"__torch_dispatch__": dispatch})()
    return mode
