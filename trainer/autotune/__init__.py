"""`Trainer(autotune=True)`: measures several ways to run the training step, and keeps the fastest.

1. `autotuner.Autotuner` watches the fit's first batches, which run as usual (`observation.py`).
2. `search.Search` proposes candidates within a budget of time. Each is a `Tuning` (`tuning.py`).
3. `trial.py` trains a copy of the module for a few steps under a candidate, and `agreement.py` compares its
   loss and gradients with the plain step's.
4. The fit goes on with the winner. `tuning.TunedStep` applies it to the step, and checkpoints store it.
"""

from .autotuner import Autotuner
from .tuning import Tuning

__all__ = ["Autotuner", "Tuning"]
