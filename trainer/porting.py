"""Errors for the arguments, hooks and names that Lightning has and Treadle leaves out.

Each error says what to use instead, so that ported code is never silently ignored.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from .core.callback import Callback
from .core.datamodule import DataModule
from .core.hooks import base_class_of, overrides
from .core.module import Module
from .utils.messages import did_you_mean, warn

_ABSENT = object()

# For each of Lightning's Trainer arguments: its default, which is accepted, and what to use instead.
LEFT_OUT_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "plugins": (None, "Use precision=, strategy= or a callback"),
    "barebones": (False, "Pass logger=False, enable_checkpointing=False and enable_progress_bar=False"),
    "model_registry": (None, "Use a logger's log_model=, or a callback"),
    "gpus": (None, 'Use accelerator="gpu" and devices='),
    "num_processes": (None, 'Use accelerator="cpu" and devices='),
    "resume_from_checkpoint": (None, "Pass ckpt_path= to fit"),
    "auto_lr_find": (False, "Use Tuner(trainer).lr_find"),
    "truncated_bptt_steps": (None, "Set self.truncated_bptt_steps in the module"),
    "terminate_on_nan": (False, "Add the TerminateOnNaN callback"),
    "track_grad_norm": (-1, "Log the norm in on_before_optimizer_step"),
    "replace_sampler_ddp": (True, "Use use_distributed_sampler="),
    "multiple_trainloader_mode": ("max_size_cycle", "Pass CombinedLoader(loaders, mode)"),
    "progress_bar_refresh_rate": (None, "Use enable_progress_bar="),
    "checkpoint_callback": (True, "Use enable_checkpointing="),
}

_LEFT_OUT_HOOKS = {
    "on_epoch_start": "on_train_epoch_start, on_validation_epoch_start or on_test_epoch_start",
    "on_epoch_end": "on_train_epoch_end, on_validation_epoch_end or on_test_epoch_end",
    "on_batch_start": "on_train_batch_start",
    "on_batch_end": "on_train_batch_end",
    "training_step_end": "training_step itself, or on_train_batch_end",
    "validation_step_end": "validation_step itself, or on_validation_batch_end",
    "test_step_end": "test_step itself, or on_test_batch_end",
    "predict_epoch_end": "the result of Trainer.predict, or Callback.on_epoch_result",
    "on_pretrain_routine_start": "on_fit_start",
    "on_pretrain_routine_end": "on_fit_start",
    "on_init_start": "setup",
    "on_init_end": "setup",
    "on_before_accelerator_backend_setup": "setup",
    "on_post_move_to_device": "on_fit_start",
    "on_keyboard_interrupt": "on_terminate",
    "on_configure_sharded_model": "setup",
    "configure_sharded_model": "configure_model",
    "on_hpc_save": "on_save_checkpoint",
    "on_hpc_load": "on_load_checkpoint",
    "get_progress_bar_dict": "self.log(..., prog_bar=True)",
    **{f"on_{stage}_dataloader": f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")},
}

_LEFT_OUT_ATTRIBUTES = {
    **dict.fromkeys(
        ("fit_loop", "validate_loop", "test_loop", "predict_loop"),
        "Use trainer.max_epochs (which can be set), current_epoch, batches_done or last_batch_indices",
    ),
    "precision_plugin": "Use trainer.precision or trainer.scaler",
    "accelerator": "Use trainer.strategy.root_device",
    "device_ids": "Use trainer.strategy.root_device or trainer.num_devices",
    "init_module": "Build the layers in configure_model",
    "received_sigterm": "Use trainer.stop_reason, in on_terminate",
    "enable_validation": "Use any(trainer.num_val_batches)",
    "early_stopping_callbacks": "Use trainer.early_stopping_callback, or look through trainer.callbacks",
}

_LEFT_OUT_IMPORTS = {
    "LightningModule": "Use treadle.Module",
    "LightningDataModule": "Use treadle.DataModule",
    "LightningCLI": "Use treadle.CLI",
    "strategies": 'Pass strategy="ddp" or "fsdp" to the Trainer',
    "plugins": LEFT_OUT_ARGUMENTS["plugins"][1],
    "utilities": "Use treadle.CombinedLoader, or treadle.distributed.rank_zero_only",
}


def missing_import(name: str, valid: Iterable[str]) -> Exception:
    """The error for a name that the package lacks."""
    if name in _LEFT_OUT_IMPORTS:  # `from ... import` would replace an AttributeError's message with its own.
        return ImportError(f"Treadle has no {name}. {_LEFT_OUT_IMPORTS[name]}.")
    return AttributeError(f"treadle has no attribute {name!r}.{did_you_mean(name, valid)}")


def missing_attribute(name: str, valid: Iterable[str]) -> AttributeError:
    """The error for a name that the Trainer lacks."""
    hint = f" {_LEFT_OUT_ATTRIBUTES[name]}." if name in _LEFT_OUT_ATTRIBUTES else did_you_mean(name, valid)
    return AttributeError(f"Trainer has no attribute {name!r}.{hint}")


def check_arguments(given: Mapping[str, Any], valid: list[str]) -> None:
    """Raise for keyword arguments that the Trainer lacks, unless they are Lightning's at its defaults."""
    for name, value in given.items():
        if name not in LEFT_OUT_ARGUMENTS:
            raise TypeError(f"Trainer has no argument {name!r}.{did_you_mean(name, valid)}")
        default, remedy = LEFT_OUT_ARGUMENTS[name]
        if value is not None and value != default:
            raise TypeError(f"Treadle leaves out Lightning's {name}={value!r}. {remedy}.")


def check_base_class(value: object, base: type, argument: str) -> None:
    """Raise unless `value` is an instance of `base`: Module, DataModule, Callback or Logger."""
    if not isinstance(value, base):
        if isinstance(value, type):
            found, remedy = f"the class {value.__name__}", "Pass an instance"
        else:
            found = f"a {type(value).__module__}.{type(value).__name__}"
            remedy = f"Derive it from Treadle's {base.__name__}"
        raise TypeError(f"{argument} expected a treadle {base.__name__}, received {found}. {remedy}.")


def check_hooks(owner: Module | DataModule | Callback) -> None:
    """Raise for Lightning hooks that Treadle never calls, and warn about methods that misspell a hook."""
    check_overrides(owner)
    base = base_class_of(owner)
    assert base is not None
    classes = [cls for cls in type(owner).__mro__ if cls not in base.__mro__]
    names = {name for cls in classes for name, value in vars(cls).items() if inspect.isfunction(value)}
    for name in sorted(name for name in names if not name.startswith("_") and not hasattr(base, name)):
        method = f"{type(owner).__name__}.{name}"
        if name in _LEFT_OUT_HOOKS:
            raise TypeError(
                f"{method} is a Lightning hook that Treadle never calls. Use {_LEFT_OUT_HOOKS[name]}."
            )
        intended = _intended_hook(name, base)
        if intended is not None and not overrides(owner, intended):
            warn(f"{method} is not a hook, so Treadle never calls it. Did you mean {intended}?")


def check_overrides(owner: object) -> None:
    """Refuse a built-in callback or logger that defines a name which only Lightning's class would use.

    A built-in class lists such names in `_unsupported_overrides`, each with its remedy. They are refused
    in a subclass, a mixin or the instance, and in the class itself unless they are its own properties.
    """
    for cls in type(owner).__mro__:
        for name, remedy in vars(cls).get("_unsupported_overrides", {}).items():
            own = vars(cls).get(name)
            found = inspect.getattr_static(owner, name, _ABSENT)
            if found is not _ABSENT and not (found is own and isinstance(own, property)):
                raise TypeError(
                    f"{type(owner).__name__}.{name} would have no effect: Lightning uses that name, and "
                    f"Treadle's {cls.__name__} does not. {remedy}. If only your own code uses it, rename it."
                )


@lru_cache(maxsize=1024)
def _intended_hook(name: str, base: type) -> str | None:
    """The hook of `base` that `name` is a misspelling of, if there is one."""
    pattern = re.compile(r"^(on|configure)_|_(step|dataloader|epoch_end)$|^(setup|teardown|prepare_data)$")
    return next((hook for hook in dir(base) if pattern.search(hook) and _is_typo_of(name, hook)), None)


def _is_typo_of(name: str, hook: str) -> bool:
    """Whether one letter is wrong, missing, extra or swapped, or `val` stands for `validation` and so on."""
    first, second = (re.sub(r"(?<=train)ing|(?<=val)id(ation|ate)?", "", text) for text in (name, hook))
    if first == second:
        return True
    if abs(len(name) - len(hook)) > 1:
        return False
    matched = sum(block.size for block in SequenceMatcher(None, name, hook).get_matching_blocks())
    return matched >= max(len(name), len(hook)) - 1
