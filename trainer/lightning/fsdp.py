"""Lightning's `FSDPStrategy`, on Treadle's, which shards with FSDP2. The checkpoints stay Lightning's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import enable_wrap

from ..distributed.fsdp import FSDPStrategy
from ..distributed.strategy import Strategy
from .strategies import SeveralRanks

_TRANSLATED_OPTIONS = {"auto_wrap_policy", "use_orig_params", "device_mesh"}
_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SHARDED_METADATA = "meta.pt"


class Sharded(SeveralRanks):
    """Shards the module in place, before the optimizers are made."""

    lightning_restore_optimizer = True
    _sharding: Strategy  # Treadle's strategy, from `_setup_model` on.
    _wrapped: tuple[nn.Module, ...] = ()  # What `configure_model` has passed to FSDP's `wrap`.

    def unsupported_options(self) -> list[str]:
        """See `OneDevice`."""
        unknown = sorted(self.kwargs.keys() - _TRANSLATED_OPTIONS)
        return unknown + ["cpu_offload"] * bool(self.cpu_offload.offload_params)

    def translate(self) -> Strategy:
        """See `OneDevice`."""
        return self._sharding

    def setup_environment(self) -> None:
        """Join the ranks. FSDP's own precision plugin gives way to the one that other strategies use."""
        mesh = self.kwargs.pop("device_mesh", None)  # Lightning would build it for CUDA.
        super().setup_environment()
        self.kwargs["device_mesh"] = mesh
        plugins, plugin = self.lightning_module.trainer._lightning.plugins, self.precision_plugin
        if type(plugin) is plugins.FSDPPrecision:
            if plugin.precision in _HALF_TYPES:
                plugin = plugins.MixedPrecision(plugin.precision, self.root_device.type)
            else:
                plugin = (
                    plugins.Precision()
                    if plugin.precision == "32-true"
                    else plugins.HalfPrecision(plugin.precision)
                )
        plugin.clip_gradients = self._clip_gradients
        self._precision_plugin = plugin

    @property
    def precision_plugin(self) -> Any:
        """Any precision plugin, where Lightning insists on FSDP's."""
        return self._precision_plugin or super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = plugin

    def _clip_gradients(self, optimizer: Any, value: float, algorithm: Any) -> None:
        self._context.optimization.clip(optimizer, value, algorithm.value)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Note the blocks that `configure_model` wraps. They are sharded with the rest."""

        def note(block: nn.Module, **options: Any) -> nn.Module:
            self._wrapped += (block,)
            return block

        with enable_wrap(wrapper_cls=note):
            yield

    def _setup_model(self, model: nn.Module) -> nn.Module:
        kind, checkpointing = self.sharding_strategy.name, self._activation_checkpointing_kwargs
        policy, mixed = self.kwargs.get("auto_wrap_policy"), self.mixed_precision
        strategy = FSDPStrategy(
            auto_wrap_policy=_picked(model, self._wrapped.__contains__ if self._wrapped else _asking(policy)),
            activation_checkpointing_policy=_picked(
                model, checkpointing.get("check_fn") or _asking(checkpointing.get("auto_wrap_policy"))
            ),
            reshard_after_forward=kind in ("FULL_SHARD", "HYBRID_SHARD", "NO_SHARD"),
            mixed_precision=mixed and MixedPrecisionPolicy(mixed.param_dtype, mixed.reduce_dtype),
            state_dict_type=self._state_dict_type,
        )
        strategy.autocast_type = _HALF_TYPES.get(self.precision_plugin.precision)
        self._sharding = self._attach(strategy, self._mesh_sizes())
        with strategy.connect():
            strategy.set_up_model(model)
        return model

    def _mesh_sizes(self) -> dict[str, int]:
        kind, mesh = self.sharding_strategy.name, self.kwargs["device_mesh"]
        shape = tuple(getattr(mesh, "shape", mesh or ()))
        replicas = shape[0] if len(shape) == 2 else self.num_nodes if "HYBRID" in kind else 1
        if kind == "NO_SHARD":
            replicas = self.world_size
        return ({"replicate": replicas} if replicas > 1 else {}) | {"shard": self.world_size // replicas}

    # Checkpoints: one file, or for "sharded" a folder of torch's distributed format.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights: whole on rank 0, or in shards."""
        return self._sharding.model_state(self.lightning_module)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """An optimizer's state. That of a sharded checkpoint goes by the parameters' names."""
        if self._state_dict_type == "sharded":
            return get_optimizer_state_dict(self.lightning_module, optimizer)
        return self._sharding.optimizer_state(self.lightning_module, optimizer)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """Read a file whole, or this rank's shards from a folder."""
        folder, module = Path(checkpoint_path), self.lightning_module
        if not (folder / _SHARDED_METADATA).is_file():
            return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)
        optimizers = self.optimizers if module.trainer.training else []
        states = {f"optimizer_{n}": get_optimizer_state_dict(module, one) for n, one in enumerate(optimizers)}
        state = {"model": module.state_dict(), **states}
        dcp.load(state, checkpoint_id=folder)
        checkpoint = torch.load(folder / _SHARDED_METADATA, weights_only=weights_only)
        return checkpoint | {"state_dict": state.pop("model"), "optimizer_states": list(state.values())}

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        """Load this rank's shards of the weights."""
        self._sharding.load_model_state(self.lightning_module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Load this rank's shards of the optimizers' state."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            if isinstance(state["param_groups"][0]["params"][0], str):
                set_optimizer_state_dict(self.lightning_module, optimizer, state)
            else:
                self._sharding.load_optimizer_state(self.lightning_module, optimizer, state)


def _asking(policy: Any) -> Callable[[nn.Module], bool] | None:
    """One of the first FSDP's policies, as a function of a module."""
    if policy is None:
        return None

    def picks(module: nn.Module) -> bool:
        if hasattr(policy, "_lambda_fn"):  # A `CustomPolicy`.
            return bool(policy._lambda_fn(module))
        size = sum(parameter.numel() for parameter in module.parameters())
        return bool(policy(module=module, recurse=False, nonwrapped_numel=size))

    return picks


def _picked(
    model: nn.Module, picks: Callable[[nn.Module], bool] | None
) -> Callable[[nn.Module], bool] | None:
    """The policy, or `None` for Treadle's default if it picks no submodule, which Lightning allows."""
    return picks if picks is not None and any(map(picks, list(model.modules())[1:])) else None
