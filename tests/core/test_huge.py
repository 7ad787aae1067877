"""Offsets past 2^31 and 2^32. Untouched pages cost no memory, but reading them takes time."""

import os

import numpy as np
import pytest
from builders import random_model

from vaeber import Vaeber

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif("VAEBER_HUGE" not in os.environ, reason="set VAEBER_HUGE=1 to run"),
]


def test_the_last_rows_of_a_huge_input():
    x = np.zeros((2**20 + 100, 2**12), np.uint8)
    x[-50:] = np.random.default_rng(0).integers(0, 2, (50, x.shape[1]))
    assert x.size > 2**32
    model = random_model(x.shape[1], (), 1, dtype=np.float32)
    for score in (lambda rows: Vaeber(rows, latent_dim=1), lambda rows: model.elbo(rows, 1)):
        values = score(x).elbo_per_point
        np.testing.assert_array_equal(values[-51:], score(x[-51:].copy()).elbo_per_point)
        assert (values[:-50] == values[0]).all()
