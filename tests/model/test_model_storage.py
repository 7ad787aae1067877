import json
import os
import pickle
import random
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from builders import LIKELIHOODS, random_model, random_rows
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import vaeber
from vaeber import Prior, Scaler
from vaeber.model import storage

DATA = Path(__file__).parents[1] / "data"


def full_model(likelihood="head", dtype=np.float32):
    model = random_model(
        d=3,
        hidden=(4, 2),
        m=2,
        likelihood=likelihood,
        activation="leaky_relu",
        kind="softplus",
        clip=(-np.inf, 0.1),
        dtype=dtype,
        prior=Prior([[0, 1], [-1, 0.5]], 0.7, [1, 3]),
        scaler=Scaler([1, 2, 3], 2),
        input_steps=vaeber.InputSteps(scale=2),
        feature_names=["größe", 'a "b"', ""],
    )
    size = model.n_parameters - model.n_encoder_parameters
    return replace(model, weight_logvar=np.linspace(-9, -1, size))


def node(header, name):
    return next(node for node in header["graph"] if node["name"] == name)


@pytest.fixture
def path(tmp_path):
    full_model().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change, sign=True):
    """Edits a file as another program might, with a valid checksum unless told otherwise."""
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["vaeber"])
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    checksum = header.pop("sha256")
    change(header, tensors)
    header["sha256"] = storage.digest(header, tensors) if sign else checksum
    save_file(tensors, path, {"vaeber": json.dumps(header)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_a_loaded_model_has_the_same_fields_and_bits(tmp_path, backend, likelihood, dtype):
    model = full_model(likelihood, dtype)
    model.save(tmp_path / "m")
    loaded = vaeber.load(str(tmp_path / "m"))
    x = 2 * random_rows(model, 5)
    assert type(loaded) is vaeber.VAE
    assert (loaded.dtype, loaded.feature_names) == (dtype, model.feature_names)
    for field in ("encoder", "decoder", "likelihood", "prior", "scaler", "input_steps"):
        assert getattr(loaded, field) == getattr(model, field)
    assert loaded.encoder.scale.clip == (-np.inf, 0.1)
    np.testing.assert_array_equal(loaded.weight_logvar, model.weight_logvar)
    assert loaded.elbo(x, backend=backend) == model.elbo(x, backend=backend)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "m").read_bytes()


def test_a_decoder_alone(tmp_path):
    model = replace(random_model(), encoder=None)
    model.save(tmp_path / "m")
    loaded = vaeber.load(tmp_path / "m")
    assert (loaded.encoder, loaded.scaler, loaded.feature_names) == (None, None, None)
    np.testing.assert_array_equal(loaded.flatten(), model.flatten())


def test_a_checkpoint_keeps_its_extras_and_loads_as_a_model(tmp_path):
    extras = {"moment": np.arange(6.0).reshape(2, 3).T, "step": np.array(7), "none": np.zeros(0)}
    storage.write(tmp_path / "c", full_model(), extras, {"seed": 2**64 - 1, "best": -np.inf})
    _, tensors, metadata = storage.read(tmp_path / "c", vaeber.VAE)
    np.testing.assert_equal(tensors, extras)
    assert metadata == {"seed": 2**64 - 1, "best": -np.inf}
    np.testing.assert_array_equal(vaeber.load(tmp_path / "c").flatten(), full_model().flatten())


def test_the_version_1_file_still_loads():
    model = vaeber.load(DATA / "model_v1.safetensors")
    expected = json.loads((DATA / "model_v1.json").read_text())
    mu, logvar = model.encode(expected["x"])
    np.testing.assert_allclose([mu, logvar], [expected["mu"], expected["logvar"]], atol=1e-5)
    np.testing.assert_allclose(
        model.elbo(expected["x"], 2**14).elbo_per_point, expected["elbo"], atol=0.01
    )
    assert list(model.feature_names) == expected["feature_names"]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_permissions_are_those_of_any_new_file(path):
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(target, data):
        with target.open("wb") as file:
            file.write(data[:20])
        raise OSError("no space")

    before = path.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space"):
        random_model().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_flipped_bits_and_cuts_are_refused(path):
    good, rng = path.read_bytes(), np.random.default_rng(0)
    for index in [*range(9), *rng.integers(len(good), size=300), len(good) - 1]:
        flipped = bytearray(good)
        flipped[index] ^= 1 << rng.integers(8)
        for damaged in (flipped, good[:index]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=path.name):
                vaeber.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda h, t: h.update(version=0),
        lambda h, t: h.update(version="1"),
        lambda h, t: h.update(likelihood="poisson"),
        lambda h, t: h.update(layers=[]),
        lambda h, t: h.update(extra=[]),
        lambda h, t: h.update(feature_names={"a": 1, "b": 2, "c": 3}),
        lambda h, t: h["layers"].pop("decoder.1"),
        lambda h, t: h["layers"].pop("encoder.mean"),
        lambda h, t: h["layers"]["decoder.0"].update(alpha=10**400),
        lambda h, t: h["layers"]["decoder.0"].update(activation="mish"),
        lambda h, t: h["layers"]["encoder.scale"].update(clip=[2, 1]),
        lambda h, t: t.pop("scaler.shift"),
        lambda h, t: t.pop("prior.sigma"),
        lambda h, t: t.update(stray=np.ones(1)),
        lambda h, t: t["decoder.0.weight"].fill(np.nan),
        lambda h, t: t.update({"decoder.0.weight": np.zeros((0, 2**40), np.float32)}),
        lambda h, t: t.update({"decoder.0.weight": np.ones((2, 2), np.int32)}),
    ],
)
def test_a_valid_checksum_does_not_excuse_a_broken_version_1_model(path, change):
    shutil.copy(DATA / "model_v1.safetensors", path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        vaeber.load(path)


def attributes(name, **values):
    return lambda h, t: node(h, name)["attributes"].update(values)


def wide_prior(header, tensors):
    """A small file that asks for 2^32 numbers."""
    tensors.update({"z.weights": np.ones(2**16), "z.mean": np.zeros(()), "z.sigma": np.ones(())})
    graph = header["graph"]
    del graph[graph.index(node(header, "encoder.0")) : graph.index(node(header, "z"))]
    node(header, "z").update(inputs=[], attributes={"width": 2**16})
    for name in [name for name in tensors if name.startswith(("encoder", "weight_logvar"))]:
        del tensors[name]
    tensors["decoder.0.weight"] = np.zeros((2**16, 2), np.float32)


BROKEN = {
    "a cycle": (lambda h, t: node(h, "decoder.0").update(inputs=["decoder.1"]), "no earlier node"),
    "a loop": (lambda h, t: node(h, "decoder.0").update(inputs=["decoder.0"]), "no earlier node"),
    "x in the decoder": (lambda h, t: node(h, "decoder.2").update(inputs=["x"]), "no earlier"),
    "a skipped step": (lambda h, t: node(h, "encoder.0").update(inputs=["raw"]), "no earlier node"),
    "an unknown op": (lambda h, t: node(h, "decoder.0.activation").update(op="mish"), "'mish'"),
    "the planner's op": (lambda h, t: node(h, "decoder.0.activation").update(op="copy"), "'copy'"),
    "an unknown family": (lambda h, t: node(h, "likelihood").update(op="zipf"), "'zipf'"),
    "another family": (lambda h, t: node(h, "likelihood").update(op="bernoulli"), "2 inputs"),
    "a wrong shape": (
        lambda h, t: t.update({"decoder.1.weight": np.ones((5, 4), "f")}),
        "5 inputs",
    ),
    "a wrong bias": (lambda h, t: t.update({"decoder.1.bias": np.ones(5, "f")}), "bias of"),
    "mixed dtypes": (lambda h, t: t.update({"decoder.1.bias": np.ones(4)}), "bias is float64"),
    "integers": (lambda h, t: t.update({"decoder.1.bias": np.ones(4, int)}), "neither float32"),
    "a NaN": (lambda h, t: t["decoder.0.weight"].fill(np.nan), "holds nan"),
    "a zero scale": (lambda h, t: t["x.scale"].fill(0), "must be positive"),
    "no tensor": (lambda h, t: t.pop("z.sigma"), "must have"),
    "a stray tensor": (lambda h, t: t.update(stray=np.ones(1)), "no node has"),
    "an absurd x": (attributes("raw", width=2**60), "must fit shape"),
    "an absurd z": (attributes("z", width=2**60), "latents"),
    "an absurd prior": (wide_prior, "values a row"),
    "too many nodes": (lambda h, t: h["graph"].extend(h["graph"] * 1000), "up to 10,000 nodes"),
    "a clip upside down": (attributes("encoder.scale.clip", low=5), "low < high"),
    "a NaN slope": (attributes("decoder.0.activation", alpha=np.nan), "NaN"),
    "a negative divisor": (attributes("scale", scale=-1), "must be positive"),
    "a stray attribute": (attributes("decoder.0", groups=2), "groups"),
    "a name twice": (lambda h, t: h["graph"].insert(5, h["graph"][4]), "two nodes"),
    "no likelihood": (lambda h, t: h["graph"].pop(), "nothing reads"),
    "no nodes": (lambda h, t: (h["graph"].clear(), t.clear()), "starts with"),
    "inputs as text": (lambda h, t: node(h, "x").update(inputs="x"), "must be text"),
    "names as a mapping": (lambda h, t: h.update(feature_names=dict.fromkeys("abc")), "sequence"),
}


@pytest.mark.parametrize(("change", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_graph_is_refused_by_its_cause(path, change, cause):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*{cause}"):
        vaeber.load(path)


def mutate(rng, header, tensors):
    graph = header["graph"]
    target, other = rng.choice(graph), rng.choice(graph)
    odd = rng.choice([0, -1, 1, 2, 0.5, 2**31, 2**70, 1e308, "inf", "", None, [], {}, [[]], True])
    name = rng.choice(sorted(tensors))
    edits = [
        lambda: target.update(inputs=[other["name"]] * rng.choice([0, 1, 1, 1, 2])),
        lambda: target.update(op=other["op"], attributes=other["attributes"]),
        lambda: target.update(op=rng.choice(["tanh", "silu", "select", "latent"]), attributes={}),
        lambda: target.update({rng.choice([*target, "shape"]): odd}),
        lambda: target["attributes"].update(dict.fromkeys(target["attributes"], odd)),
        lambda: graph.insert(rng.randrange(len(graph)), graph.pop(rng.randrange(len(graph)))),
        lambda: graph.remove(target),
        lambda: header.update({rng.choice(sorted(header)): odd}),
        lambda: tensors.update(
            {
                name: np.array(
                    rng.choice([np.ravel, np.transpose, np.negative])(tensors[name]), order="C"
                )
            }
        ),
        lambda: tensors.update({name: tensors[rng.choice(sorted(tensors))].copy()}),
    ]
    rng.choice(edits)()


@pytest.mark.native
@pytest.mark.filterwarnings("ignore:the bound overflowed")
def test_an_edited_file_is_refused_or_runs_alike_on_both_backends(path):
    good, rng, loaded = path.read_bytes(), random.Random(0), 0
    x = 2 * random_rows(full_model(), 3)
    for _ in range(int(os.environ.get("VAEBER_FUZZ_FILES", 600))):
        path.write_bytes(good)
        rewrite(path, partial(mutate, rng))
        try:
            model = vaeber.load(path).with_input_steps(None)
        except ValueError:
            continue
        loaded += 1
        model.elbo(x, 2, check=True)
        assert repr(model).startswith("VAE")
    assert loaded > 20


def test_an_edited_description_fails_the_checksum(path):
    rewrite(path, lambda h, t: node(h, "encoder.scale.logvar").update(op="tanh"), sign=False)
    with pytest.raises(ValueError, match="checksum"):
        vaeber.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda h, t: h.update(version=3), sign=False)
    with pytest.raises(ValueError, match=f"{path.name} has format version 3.*upgrade"):
        vaeber.load(path)


def test_foreign_files_are_named_and_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    save_file({"fc1.weight": np.ones((2, 2))}, tmp_path / "bare")
    (tmp_path / "old.pt").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    for name in ("bare", "old.pt", "new.pt"):
        with pytest.raises(ValueError, match=f"{name} is .*from_state_dict"):
            vaeber.load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()
    with pytest.raises(FileNotFoundError, match="absent"):
        vaeber.load(tmp_path / "absent")
