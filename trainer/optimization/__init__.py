"""From a step's loss to new weights: backward, accumulate, clip, step and schedule."""
