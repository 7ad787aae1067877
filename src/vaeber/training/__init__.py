"""Training. `fit` turns its arguments into `Rows`, a first model and a `Recipe`; a `Method` takes
steps over a backend's `Learner`; and `Loop` records, validates and saves between slices of steps.
"""

from vaeber.training.api import fit
from vaeber.training.full_vb import draw_model
from vaeber.training.run import DivergenceError, Record, Run

__all__ = ["DivergenceError", "Record", "Run", "draw_model", "fit"]
