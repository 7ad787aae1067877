"""The rows and models of a run: real ones from the user's folders, or synthetic stand-ins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from benchmarks import datasets
from vaeber import VAE

Array: TypeAlias = NDArray[Any]

MNIST, EXAMPLES, FREY = "mnist_bernoulli_z20", "pytorch_examples_mnist", "frey_gaussian_z10"
CONVOLUTIONAL = "conv_mnist_z10"
_SHAPES = {MNIST: (784, 500, 20), EXAMPLES: (784, 400, 20), FREY: (560, 200, 10)}


@dataclass(frozen=True)
class Inputs:
    scratch: str
    data: str | None
    models: str | None
    quick: bool

    def size(self, full: int) -> int:
        """An amount of work, cut down in a quick run."""
        return max(1, full // 10) if self.quick else full

    def mnist(self, split: Literal["train", "test"] = "test") -> Array:
        if self.data:
            return datasets.mnist(self.data, split)
        return binary_rows(60_000 if split == "train" else 10_000, 784, "uint8") * np.uint8(255)

    def frey(self) -> Array:
        if self.data:
            return datasets.frey(self.data)
        return np.random.default_rng(0).integers(64, 192, (1965, 560), np.uint8)

    def rows(self, name: str) -> Array:
        """The test rows of a trained model, prepared as in its training."""
        if name == FREY:
            return np.asarray(self.frey()[::10] / 256, np.float32)
        return np.asarray(self.mnist() > 127 if name == MNIST else self.mnist() / 255, np.float32)

    def model(self, name: str) -> VAE:
        if self.models:
            state = load_file(Path(self.models, f"{name}.safetensors"))
        else:
            state = _random_state(*_SHAPES[name], gaussian=name == FREY)
        return _from_state(state, "relu" if name == EXAMPLES else "tanh")

    def convolutional(self) -> VAE:
        from benchmarks.suite import networks  # it needs PyTorch

        state = self.models and load_file(Path(self.models, f"{CONVOLUTIONAL}.safetensors"))
        probe = np.random.default_rng(0).random((2, 1, 32, 32))
        return VAE.from_torch(networks.disentangling(state), probe, likelihood="bernoulli")


def binary_rows(n: int, d: int, dtype: str = "float32") -> Array:
    """Sixteen patterns with a tenth of their cells flipped, so that there is something to learn."""
    random = np.random.default_rng(0)
    rows = (random.random((16, d)) < 0.3)[random.integers(16, size=n)]
    return np.asarray(rows ^ (random.integers(10, size=(n, d), dtype=np.uint8) == 0), dtype)


def normal_rows(n: int, d: int) -> Array:
    return np.random.default_rng(0).standard_normal((n, d))


def random_model(d: int, hidden: int, m: int, dtype: str = "float32") -> VAE:
    """The paper's Bernoulli network, untrained."""
    return _from_state(_random_state(d, hidden, m, gaussian=False), "tanh").astype(dtype)


def _random_state(d: int, hidden: int, m: int, gaussian: bool) -> dict[str, Array]:
    random = np.random.default_rng(0)
    shapes = {"1": (hidden, d), "21": (m, hidden), "22": (m, hidden), "3": (hidden, m)}
    shapes |= dict.fromkeys(["4", "5"] if gaussian else ["4"], (d, hidden))
    state = {}
    for layer, (outputs, inputs) in shapes.items():
        values = random.standard_normal((outputs, inputs + 1), np.float32) / (2 * inputs**0.5)
        state |= {f"fc{layer}.weight": values[:, 1:], f"fc{layer}.bias": values[:, 0]}
    return state


def _from_state(state: dict[str, Array], activation: str) -> VAE:
    gaussian = "fc5.weight" in state
    return VAE.from_state_dict(
        state,
        encoder=["fc1", activation],
        mean="fc21",
        logvar="fc22",
        decoder=["fc3", activation, "fc4", *(["sigmoid"] if gaussian else [])],
        likelihood="gaussian" if gaussian else "bernoulli",
        decoder_logvar="fc5" if gaussian else None,
    )
