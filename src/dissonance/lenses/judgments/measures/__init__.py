"""The registry of measures that are computed from counts pooled over pairs and conditions.

An entry in `MEASURES` gets a value and an interval among people (judgment_people.csv) and for each model with
people (judgment_models.csv), and a column on the page.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from dissonance.lenses.judgments.measures.answers import Answers, Mistakes, Pairs
from dissonance.stats.inference import compute_ratio


@dataclass(frozen=True, eq=False)
class PairedAnswers:
    """The answers of pairs of observers. Each method returns a matrix of pairs × stimuli."""

    answers: Answers
    mistakes: Mistakes
    pairs: Pairs | None = None
    """None for every pair of the observers, summed into one row."""

    def count_both_seen(self) -> csr_array:
        return self._multiply_pairs(self.answers.seen, self.answers.seen)

    def count_both_right(self) -> csr_array:
        return self._multiply_pairs(self.answers.right, self.answers.right)

    def count_both_wrong(self) -> csr_array:
        """A missing answer counts as wrong."""
        return self._multiply_pairs(self.answers.wrong, self.answers.wrong)

    def count_both_wrong_answers(self) -> csr_array:
        return self._multiply_pairs(self.mistakes.any, self.mistakes.any)

    def count_same_wrong_answer(self) -> csr_array:
        return self._multiply_pairs(self.mistakes.by_answer, self.mistakes.by_answer) @ self.mistakes.stimulus

    def _multiply_pairs(self, of_first: csr_array, of_second: csr_array) -> csr_array:
        if self.pairs is not None:
            return of_first[self.pairs[0]] * of_second[self.pairs[1]]
        all_pairs = of_first.sum(axis=0).astype(float) * of_second.sum(axis=0)
        self_pairs = (of_first * of_second).sum(axis=0)
        return csr_array((all_pairs - self_pairs)[None] / 2)


@dataclass(frozen=True)
class Measure:
    name: str
    """Its columns in the CSV files are `name`, `name_low` and `name_high`."""
    heading: str
    definition: str
    """One sentence, for the caption on the page."""
    counts: Callable[[PairedAnswers], Sequence[csr_array]]
    """Selects the matrices to total: those of `PairedAnswers`, or their sums and differences."""
    score: Callable[..., np.ndarray]
    """The measure, from the total of each count. It is called with arrays of resampled totals too."""
    chance: Callable[[int], float]
    """The expected value for two observers who guess, given the class count."""
    bounds: tuple[float, float] = (0, 1)


MEASURES = (
    Measure(
        name="same_wrong",
        heading="same wrong answer",
        definition="Of the items to which both gave a wrong answer, the share where it is the same one.",
        counts=lambda paired: [paired.count_same_wrong_answer(), paired.count_both_wrong_answers()],
        score=compute_ratio,
        chance=lambda classes: 1 / (classes - 1),
    ),
)
