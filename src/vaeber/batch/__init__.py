"""Jobs over files.

Rows flow one way: `inputs` matches the files' columns and cuts them into blocks, the row driver
works on those here or on a `cluster`, `parts` keeps the results, and `outputs` joins them.
"""

from vaeber.batch.scores import ScoreSummary
from vaeber.batch.scoring import score_files
from vaeber.data.formats.options import ReadOptions

__all__ = ["ReadOptions", "ScoreSummary", "score_files"]
