"""The best few files of a run."""

import math
import os
from dataclasses import dataclass, field
from enum import Enum, auto

from ...utils import files
from ...utils.atomic import half_published
from .folder import CheckpointFolder
from .peeking import author_of


class Start(Enum):
    """How a fit relates to the runs before it."""

    FRESH = auto()
    CONTINUED = auto()
    """It is the same run, and owns that run's files."""
    FORKED = auto()
    """It is a new run from another's checkpoint, with the same settings. The parent's scores still count."""
    FORKED_WITH_CHANGES = auto()
    """The same with other settings, so that none of the parent's files is this run's best."""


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
    inherited: list[str] = field(default_factory=list)  # The parent's files: ranked, and never deleted.
    ancestors: list[str] = field(default_factory=list)  # The ids of the runs that this one descends from.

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

    def holds_better(self, path: str, score: float) -> bool:
        """Whether a ranked file has this path and a better score, and so must not be overwritten."""
        return path in self.scores and self._badness(self.scores[path]) < self._badness(score)

    def add(self, path: str, score: float) -> None:
        """Take a file in, in place of `outgoing`."""
        for old in (*self.outgoing, path):
            self.scores.pop(old, None)
        self.scores[path] = score

    def rename(self, old: str, new: str) -> None:
        """Rank the file at `new` in place of the one at `old`."""
        self.scores = {new if path == old else path: score for path, score in self.scores.items()}

    def carry_over(self, start: Start, before: str, folder: CheckpointFolder, resumed: str) -> None:
        """Make a ranking that was loaded from a checkpoint fit for the run that now begins.

        Args:
            start: How this run relates to the one that made the ranking.
            before: That run's folder, which may since have been moved or copied.
            folder: This run's folder.
            resumed: The checkpoint that held the ranking.
        """
        is_continued, saved = start is Start.CONTINUED, author_of(resumed)
        homes = [before, os.path.dirname(resumed)]
        if is_continued or files.is_inside(resumed, folder.path):
            homes.insert(0, folder.path)

        def is_as_ranked(path: str) -> bool:
            """Whether no later save, of this run or another, has taken the file's name."""
            author = author_of(path)
            if author is None:
                return True
            if is_continued and author.run_id == folder.run_id:
                return True
            is_of_the_run = saved is not None and author.run_id in (saved.run_id, *self.ancestors)
            return saved is not None and is_of_the_run and author.global_step <= saved.global_step

        def locate(path: str) -> str | None:
            moved = [home + path.removeprefix(before) for home in homes if files.is_inside(path, before)]
            return next((one for one in moved or [path] if files.exists(one) and is_as_ranked(one)), None)

        scores = {} if start is Start.FORKED_WITH_CHANGES else self.scores
        now = {path: found for path in scores if (found := locate(path))}
        if is_continued and len(now) == len(scores):  # Finish what a killed save had begun.
            for path in [*filter(None, map(locate, self.retired)), *half_published(folder.path)]:
                author = author_of(path)
                is_own = author is not None and author.run_id == folder.run_id
                if is_own and files.is_inside(path, folder.path) and path not in (*now.values(), resumed):
                    folder.remove(path)
        self.inherited = [now[path] for path in now if not is_continued or path in self.inherited]
        self.scores, self.retired = {now[path]: scores[path] for path in now}, []
        if saved is not None and not is_continued:
            self.ancestors = [*self.ancestors, saved.run_id]

    def _badness(self, score: float) -> float:
        return math.inf if math.isnan(score) else self.sign * score
