"""Checkpoint files: how a dict becomes a file and comes back. Nothing here knows of the loop or the module.

Saving starts in `writer`, which has `serialize` turn each value into types that load safely, copies the
tensors to the host, and writes the file on a background thread. Loading starts in `reading`, which checks
the file, has `serialize` rebuild the values, and has `migration` update a file of an older format.

The other modules each serve one case:

- `pickling` stores arbitrary objects, and `placeholders` stands in for those that a load does not unpickle.
- `attachments` (large step outputs) and `shards` (sharded tensors) keep data in files beside the checkpoint.
- `folder` tracks the files of one run, and which of them are the best, for `ModelCheckpoint`.
- `frozen` leaves out the weights that never trained, for `save_frozen=False`.
- `training_weights` loads the second set of weights that weight averaging saves.
"""

from ...utils.messages import printable

FORMAT = 2
FORMAT_KEY = "treadle_format"
RUN_KEY = "treadle_run"
SHARDS_KEY = "treadle_shards"
SHARDS_FOLDER = "shards"
SHARDED_KEYS = ("state_dict", "optimizer_states")


class CheckpointError(RuntimeError):
    """A file cannot be used as a checkpoint. The message names the file and the cause.

    Without a `cause`, as when the error is unpickled, the first argument is the whole message.
    """

    def __init__(self, file: object, cause: str | None = None) -> None:
        super().__init__(printable(f"Cannot load {file}: {cause}") if cause else file)
