"""The immutable description of a neural model. It holds and checks numbers; backends run them."""

from vaeber.network.distributions import Bernoulli, Gaussian, Prior, Scaler
from vaeber.network.layers import ACTIVATIONS, SCALE_KINDS, Dense, Encoder, ScaleHead
from vaeber.network.network import Network

__all__ = [
    "ACTIVATIONS",
    "SCALE_KINDS",
    "Bernoulli",
    "Dense",
    "Encoder",
    "Gaussian",
    "Network",
    "Prior",
    "ScaleHead",
    "Scaler",
]
