"""The logger for Weights & Biases."""

from __future__ import annotations

import inspect
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from torch import Tensor, nn

from treadle.utils.messages import describe, did_you_mean, notice, printable

from .logger import NoOpExperiment
from .remote import UPLOAD_PATIENCE, Point, RemoteLogger, local_copy
from .sender import Sender, cause_of, send_accepted

if TYPE_CHECKING:
    from wandb import Artifact, Run

STEP = "trainer/global_step"
START_PATIENCE, OFFLINE_AFTER, EXIT_PATIENCE = 5.0, 30.0, 60.0

_left_open: list[Run] = []
"""The run that a logger began and `finalize` left open. The next logger's start finishes it."""


class WandbLogger(RemoteLogger):
    """Logs to Weights & Biases, in the background. Needs `pip install ".[wandb]"`.

    If W&B cannot be reached at the start, the run is kept on disk for `wandb sync`.

    Args:
        name: The run's display name.
        save_dir: Where W&B keeps its files. `dir` is another name for it.
        version: The id of a run to continue. `id` is another name for it.
        offline: Only write files, for `wandb sync`.
        anonymous: Must not be true: W&B no longer has anonymous runs.
        project: By default `$WANDB_PROJECT`, or else `treadle_logs`.
        log_model: Upload the kept checkpoints when a run succeeds.
        experiment: A run of your own to log to.
        prefix: Goes before each metric's name, with a hyphen.
        checkpoint_name: The checkpoints' artifact; by default `model-` and the run's id.
        add_file_policy: `"immutable"` uploads a checkpoint without copying it first.
        **kwargs: Further arguments of `wandb.init`, such as `entity`, `group` and `tags`.
    """

    _unsupported_overrides: ClassVar[Mapping[str, str]] = {
        "experiment": "Pass your own run as experiment=, or wandb.init's arguments to the constructor",
    }

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike[str] = ".",
        version: str | None = None,
        offline: bool = False,
        dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        given = experiment.id if experiment else version or id or os.environ.get("WANDB_RUN_ID")
        super().__init__("wandb", given, prefix, log_model)
        import wandb

        if anonymous:
            raise ValueError("W&B no longer has anonymous runs. Run `wandb login`, or pass offline=True.")
        kwargs = {key: value for key, value in kwargs.items() if value is not None}  # `None` is unset.
        known = inspect.signature(wandb.init).parameters.keys() | inspect.signature(WandbLogger).parameters
        for key in kwargs.keys() - known:
            raise TypeError(f"Neither WandbLogger nor wandb.init takes {key!r}.{did_you_mean(key, known)}")
        self._options: dict[str, Any] = {
            "name": name,
            "dir": os.fspath(dir or save_dir),
            "project": project or os.environ.get("WANDB_PROJECT", "treadle_logs"),
            **({"mode": "offline"} if offline else {}),
            **kwargs,
        }
        self._check_options()
        self._checkpoint_name, self._add_file_policy = checkpoint_name, add_file_policy
        self._run: Any = experiment
        self._owns_run = self._run_is_global = self._connected = False
        self._refused: set[str] = set()
        self._reached: dict[str, Any] = {}

    def _check_options(self) -> None:
        """Have W&B check its arguments now: a start that fails in the background would lose the whole log."""
        import wandb

        options = self._options
        if "tags" in options:
            tags = [options["tags"]] if isinstance(options["tags"], str) else options["tags"]
            options["tags"] = [str(tag) for tag in tags]
        texts = ("name", "project", "group", "job_type", "notes")
        options |= {key: str(options[key]) for key in texts if options.get(key) is not None}
        self._version = str(self._version)
        self._given_version = self._given_version and self._version
        wandb.Settings(run_id=self._version, project=options["project"], run_tags=options.get("tags"))

    @property
    def name(self) -> str:
        """The project's name."""
        return str(self._options["project"])

    @property
    def save_dir(self) -> str:
        """Where W&B keeps its files."""
        return str(self._options["dir"])

    @property
    def root_dir(self) -> str:
        """The folder that holds this project's checkpoints."""
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        """The folder for this run's checkpoints."""
        return os.path.join(self.root_dir, self.version)

    @property
    def experiment(self) -> Run:
        """The W&B run. This waits until it has started."""
        if not self._should_write:
            return cast("Run", NoOpExperiment())
        sender = self._open_sender()
        if not self._connected:
            sender.wait(None)
        if self._run is None:
            raise RuntimeError("The W&B run did not start. The notice above gives the cause.")
        return cast("Run", self._run)

    def open(self) -> dict[str, Any]:
        """Start the run, and wait a moment for it, so that hooks can call `wandb.log`."""
        starting, identity = self._sender is None, super().open()
        if starting:
            self._open_sender().wait(START_PATIENCE)
        return identity

    def watch(
        self, model: nn.Module, log: Any = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Have W&B record histograms of the model's gradients or parameters."""
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Artifact:
        """Declare an artifact as an input of the run. Its `download` fetches it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        """Log a `wandb.Table`."""
        import wandb

        self.log_metrics({key: wandb.Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log images. Each further argument of `wandb.Image` is a list, with an item for each image."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        """As `log_image`, for `wandb.Audio`."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        """As `log_image`, for `wandb.Video`."""
        self._log_media("Video", key, videos, step, kwargs)

    def _log_media(
        self, kind: str, key: str, items: Sequence[Any], step: int | None, options: dict[str, Any]
    ) -> None:
        import wandb

        for name, given in {key: items, **options}.items():
            if not isinstance(given, list | tuple) or len(given) != len(items):
                raise ValueError(
                    f"{name!r} must be a list with an item for each {kind}, not {describe(given)}."
                )
        if self._should_write:
            make = getattr(wandb, kind)
            media = [make(item, **{k: v[i] for k, v in options.items()}) for i, item in enumerate(items)]
            self.log_metrics({key: media}, step)

    @property
    def _online(self) -> bool:
        return (self._options.get("mode") or os.environ.get("WANDB_MODE", "online")) == "online"

    def _values(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {str(name): _queued(value) for name, value in metrics.items()}

    def _make_sender(self) -> Sender:
        import wandb

        if self._run is not None and self._run_is_global and self._run is not wandb.run:
            self._run = None  # Finished since.
        if self._run is None and wandb.run and wandb.run not in _left_open:
            notice("WandbLogger logs to the W&B run in progress. For a new run, call wandb.finish() first.")
            self._run, self._owns_run, self._run_is_global = wandb.run, False, True
            self._version = wandb.run.id
        if self._online and not wandb.run and sys.stdin and sys.stdin.isatty():
            wandb.login(verify=False)  # It may ask for a key.
        self._connected = False
        # W&B's client does its own retrying. One item at a time, so that an error costs only that one.
        return Sender("W&B", self._deliver, is_transient=lambda error: False, batch=1)

    # The rest run in the sender's thread.

    def _deliver(self, kind: str, items: list[Any]) -> None:
        import wandb

        (item,) = items
        if self._owns_run and self._run_is_global and wandb.run is None:  # The user has finished it.
            self._run, self._connected = None, False
            if kind == "end notice":
                return
        if not self._connected:
            self._connect()
            self._connected = True
        if kind == "point":
            self._send_point(item)
        elif kind == "hyperparameter set":
            self._send_accepted(lambda some: self._run.config.update(some, allow_val_change=True), item)
        elif kind == "checkpoint":
            self._send_checkpoint(*item)
        elif kind == "end notice":
            self._send_status(item)

    def _connect(self) -> None:
        while _left_open:
            if (earlier := _left_open.pop()) is not self._run:
                earlier.finish()
        if self._run is not None and self._owns_run and not self._run.id.startswith(self._version):
            self._run = self._run.finish()  # It was started before a resume named another.
        if self._run is None:
            self._start_run()
        self._reached = {} if self._resume_position is None else dict(self._run.summary)

    def _start_run(self) -> None:
        import wandb

        # By default W&B waits without end at the process's exit. What is unsent stays on disk.
        patience = UPLOAD_PATIENCE if self._log_model else EXIT_PATIENCE
        settings = {"init_timeout": OFFLINE_AFTER, "finish_timeout": patience}
        options = {"id": self._version, "resume": "allow" if self._online else None, **self._options}
        own = options.get("settings", {})
        options["settings"] = settings | own if isinstance(own, dict) else own
        try:
            run = wandb.init(**options)
        except wandb.Error as error:
            notice(f"W&B did not start ({printable(str(error))}). The run is kept on disk, for `wandb sync`.")
            # The client holds on to the id of the start that failed.
            options.update(mode="offline", resume=None, id=f"{self._version}-{secrets.token_hex(2)}")
            run = wandb.init(**options)
        run.define_metric(STEP)
        run.define_metric("*", step_metric=STEP, step_sync=True)
        self._run, self._owns_run, self._run_is_global = run, True, run is wandb.run

    def _send_point(self, point: Point) -> None:
        # W&B deletes no point, so a resumed run leaves out those that it would repeat.
        last = self._reached.get(STEP, -1)
        if point.step > last or (point.step == last and not self._has(point.values)):
            self._send_accepted(lambda some: self._run.log(some | {STEP: point.step}), point.values)

    def _send_accepted(self, send: Callable[[dict[str, Any]], object], values: dict[str, Any]) -> None:
        """Send the values, without those that W&B refuses."""

        def try_to_send(names: Sequence[str]) -> Exception | None:
            try:
                send({name: values[name] for name in names})
            except Exception as error:
                return error
            return None

        for name, refusal in send_accepted(try_to_send, list(values)):
            if name not in self._refused:
                self._refused.add(name)
                notice(f"W&B refused {name!r}, and the rest is sent ({cause_of(refusal)}).")

    def _has(self, values: dict[str, Any]) -> bool:
        return all(type(value) is float and self._reached.get(k) == value for k, value in values.items())

    def _send_checkpoint(self, path: str, aliases: list[str]) -> None:
        import wandb

        metadata = {"original_filename": os.path.basename(path)}
        artifact = wandb.Artifact(
            self._checkpoint_name or f"model-{self._run.id}", "model", metadata=metadata
        )
        with local_copy(path) as local:
            artifact.add_file(local, name="model.ckpt", policy=self._add_file_policy)
            self._run.log_artifact(artifact, aliases=["latest", *aliases])

    def _send_status(self, status: str) -> None:
        if self._owns_run and status == "success":
            _left_open.append(self._run)  # For a `test`, or the user's own `wandb.log`.
        elif self._owns_run:
            run, self._run = self._run, None
            run.finish(exit_code=1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": None}


def _queued(value: Any) -> Any:
    """A logged value in a form that later steps cannot change."""
    if isinstance(value, Tensor):
        return value.item() * 1.0 if value.numel() == 1 else value.detach().to("cpu", copy=True)
    return float(value) if isinstance(value, Real) else value
