"""Turns the user's loaders into batches, in such a way that an epoch can be stopped anywhere and resumed.

Read the three layers from the top:

1. `stage_loaders.StageLoaders` asks the user for a stage's loaders and chooses how to run each.
2. `limited.LimitedLoader` is what the loops use. It applies `limit_*_batches` and counts the batches.
3. `resumable.ResumableLoader` fetches batches and saves its position. It has a subclass for each kind of
   loader: `SequenceLoader` beside it, and the others in `map_style`, `iterables`, `stateful` and `combined`.

With several ranks, `comparing` decides whether to divide a loader, and `sharding` and `index_shard` do it.
The other modules are helpers.
"""

from .combined import CombinedLoader

__all__ = ["CombinedLoader"]
