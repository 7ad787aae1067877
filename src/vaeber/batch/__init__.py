"""Scoring jobs over files.

Rows flow one way: `formats` read files, `inputs` matches their columns and cuts them into blocks,
`runners` or `cluster` score the blocks, `parts` keeps them, and `outputs` joins them.
"""

from vaeber.batch.job import ScoreSummary, score_files
from vaeber.data.formats.options import ReadOptions

__all__ = ["ReadOptions", "ScoreSummary", "score_files"]
