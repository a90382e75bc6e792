"""The best few files of a run."""

import math
import os
from dataclasses import dataclass, field

from . import files
from .atomic import half_published


@dataclass
class Ranking:
    """Files with their scores. It deletes none itself, except to finish or undo what a killed run began.

    Args:
        size: How many files it holds; -1 for any number.
        sign: 1 if low scores are best, and -1 if high ones are.
    """

    size: int
    sign: int
    scores: dict[str, float] = field(default_factory=dict)  # Oldest first, which is how ties are settled.
    retired: list[str] = field(default_factory=list)  # What the latest save deletes.

    @property
    def best(self) -> str:
        """The best file, or the empty string."""
        return min(self.scores, key=lambda path: self._badness(self.scores[path]), default="")

    @property
    def worst(self) -> str:
        """The worst file, or the empty string."""
        return max(self.scores, key=lambda path: self._badness(self.scores[path]), default="")

    @property
    def outgoing(self) -> list[str]:
        """The files that a new one would push out: the worst, or several if `size` has been lowered."""
        worst_first = sorted(self.scores, key=lambda path: self._badness(self.scores[path]), reverse=True)
        return worst_first[: max(0, len(worst_first) + 1 - self.size)] if self.size > 0 else []

    def admits(self, score: float) -> bool:
        """Whether a file of this score would be kept."""
        return all(self._badness(score) < self._badness(self.scores[path]) for path in self.outgoing)

    def add(self, path: str, score: float) -> None:
        """Take a file in, in place of `outgoing`."""
        for old in (*self.outgoing, path):
            self.scores.pop(old, None)
        self.scores[path] = score

    def follow(self, before: str, folder: str, resumed: str, is_newest: bool) -> None:
        """Find the files again, which were in the folder `before`. That may have been moved or copied.

        Args:
            before: The folder of the run that made this ranking.
            folder: This run's folder.
            resumed: The checkpoint that held the ranking.
            is_newest: Whether that run saved nothing later, so that no name has been used again.
        """
        homes = [before, os.path.dirname(resumed)]
        if files.is_inside(resumed, folder):
            homes.insert(0, folder)

        def locate(path: str) -> str | None:
            moved = [home + path.removeprefix(before) for home in homes if files.is_inside(path, before)]
            return next(filter(files.exists, moved or [path]), None)

        found = {now: score for path, score in self.scores.items() if (now := locate(path))}
        if is_newest and len(found) == len(self.scores):
            for path in [*filter(None, map(locate, self.retired)), *half_published(folder)]:
                if files.is_inside(path, folder) and path not in (*found, resumed):
                    files.remove(path)
        self.scores, self.retired = found, []

    def _badness(self, score: float) -> float:
        return math.inf if math.isnan(score) else self.sign * score
