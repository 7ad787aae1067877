"""What the tests of batch jobs share."""

import numpy as np
from builders import random_model

from vaeber.batch import ReadOptions
from vaeber.batch.inputs import Inputs

NAMES = ("height", "weight", "age")


def small_model(names=NAMES, likelihood="fixed", **options):
    return random_model(3, likelihood=likelihood, dtype=np.float32, feature_names=names, **options)


def read(path, model=None, **options):
    """All rows of some files."""
    return np.concatenate(
        [block.x for block in Inputs(path, ReadOptions(**options), model).blocks()]
    )


def write_csv(path, x, header=NAMES):
    np.savetxt(path, x, "%.17g", ",", header=",".join(header), comments="")
    return path
