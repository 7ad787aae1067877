"""Quantiles of the scores of held-out rows, which say how rare another score is."""

from typing import NamedTuple

import numpy as np

from vaeber.data import Array, Floats

LEVELS = (0.05, 0.5)
_RANKS = 500  # of each kind: evenly spaced, and ever closer toward the lowest


class Quantiles(NamedTuple):
    scores: Floats
    ranks: Floats
    """Of those scores, from 1 for the lowest to n."""
    by_gaps: Floats
    """Each row is a share of missing cells, and the quantiles at `LEVELS` of the scores that rows
    with that share get once they are completed. The first is of the held-out rows as they are."""

    @classmethod
    def of(cls, scores: Floats, gaps: Floats, by_gaps: Floats) -> "Quantiles":
        """From the completed scores of rows with these shares of missing cells."""
        n, scores = len(scores), _aligned(by_gaps, scores, gaps)
        ranks = np.unique(np.rint([np.linspace(1, n, _RANKS), np.geomspace(1, n, _RANKS)]))
        ordered = np.sort(np.fmax(scores, np.finfo(np.float64).min))
        return cls(ordered[ranks.astype(np.intp) - 1], ranks, by_gaps)

    @property
    def n(self) -> int:
        return int(self.ranks[-1])

    def aligned(self, scores: Floats, gaps: Floats) -> Floats:
        """The completed scores of rows with these shares of missing cells, made to compare."""
        return _aligned(self.by_gaps, scores, gaps)

    def p_values(self, scores: Array) -> Floats:
        """The share of rows that score no higher, counting the row itself (Vovk et al. 2005)."""
        below = np.append(0, self.ranks)[np.searchsorted(self.scores, scores, side="right")]
        return np.where(np.isnan(scores), np.nan, (below + 1) / (self.n + 1))

    def threshold(self, share: float) -> float:
        """What the scores lie below whose p-value is at most this; -inf if none can be."""
        count = np.count_nonzero((np.append(0, self.ranks[:-1]) + 1) / (self.n + 1) <= share)
        return float(self.scores[count - 1]) if count else -np.inf

    def checked(self) -> "Quantiles":
        scores, ranks, by_gaps = self
        shaped = scores.ndim == 1 and scores.shape == ranks.shape and by_gaps.shape[1:] == (3,)
        if not (shaped and all(part.size and np.isfinite(part).all() for part in self)):
            raise ValueError("the held-out scores are not finite, or have the wrong shape")
        if (np.diff(ranks, prepend=0) < 1).any() or any(
            (a[1:] < a[:-1]).any() for a in (scores, by_gaps[:, 0])
        ):
            raise ValueError("the held-out scores, their ranks and the shares of gaps must rise")
        return self


@np.errstate(all="ignore")
def _aligned(by_gaps: Floats, scores: Floats, gaps: Floats) -> Floats:
    """A model's draws are not quite like real cells, so each gap shifts the scores a little. This
    undoes the shift at both levels. A row that has no cell is as typical as can be."""
    shares, lows, middles = by_gaps.T
    low, middle = np.interp(gaps, shares, lows), np.interp(gaps, shares, middles)
    place = np.nan_to_num((scores - low) / (middle - low)).clip(0, 1)
    shifted = scores + (1 - place) * (lows[0] - low) + place * (middles[0] - middle)
    return np.asarray(np.where(gaps < 1, shifted, middles[0]))
