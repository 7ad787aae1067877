import copy
import gc
import json
import pickle

import numpy as np
import pytest

from vaeber import Vaeber, vae_elbo

X = [[0.5, 0.3], [-0.2, 1.1]]


def test_vaeber_is_a_read_only_mapping():
    result = Vaeber(X)
    assert float(result) == result.elbo == result["estimate"] == result.recon - result.kl
    assert result.mu.shape == (2, 2)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    assert result != Vaeber(X, n_samples=8)
    assert json.loads(json.dumps(result.to_dict())) == result
    assert all(f"{key}=" in repr(result) for key in ("elbo", "elbo_analytic", "mc_error"))
    with pytest.raises(AttributeError):
        result.kl = 0
    with pytest.raises(TypeError):
        result["kl"] = 0


def test_vae_elbo_is_a_dict_of_plain_values():
    result = vae_elbo(np.array(X), latent_dim=np.int64(3))
    assert isinstance(result, dict)
    assert {type(value) for value in result.values()} == {float, int, list, str}
    assert json.loads(json.dumps(result)) == result.to_dict() == Vaeber(X, latent_dim=3).to_dict()
    assert pickle.loads(pickle.dumps(result)).kl == result["kl"]
    assert f"elbo_analytic   {result.elbo_analytic}" in result.summary().splitlines()
    assert str(result) == repr(result) == f"{result}" == result.summary()
    assert not hasattr(result, "missing")
    assert gc.isenabled()


def test_vae_elbo_acts_as_its_elbo():
    r, other = vae_elbo(X), vae_elbo(X, decoder_scale=5)
    e = r.elbo
    assert (float(r), round(r, 2), round(r), abs(r), -r) == (e, round(e, 2), round(e), -e, -e)
    assert (r + 1, r - 1, r * 2, r / 2) == (e + 1, e - 1, e * 2, e / 2)
    assert (1 + r, 1 - r, 2 * r, 2 / r) == (1 + e, 1 - e, 2 * e, 2 / e)
    assert r - other == e - other.elbo
    assert other < r <= e < 0
    assert r == e
    assert r != other
    assert max(other, r) is r
    assert f"{r:.2f}" == f"{e:.2f}"
