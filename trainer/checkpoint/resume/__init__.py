"""Going back to where a fit stopped, from a checkpoint or for another call of `fit`."""
