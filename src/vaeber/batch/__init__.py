"""Scoring jobs over files.

Rows flow one way: `inputs` matches the files' columns and cuts them into blocks, the row driver
scores those here or on a `cluster`, `parts` keeps the results, and `outputs` joins them.
"""

from vaeber.batch.job import score_files
from vaeber.batch.scores import ScoreSummary
from vaeber.data.formats.options import ReadOptions

__all__ = ["ReadOptions", "ScoreSummary", "score_files"]
