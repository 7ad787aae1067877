"""The immutable description of a neural model. It holds and checks numbers; backends run them."""

from vaeber.model.distributions import Bernoulli, Gaussian, Prior, Scaler
from vaeber.model.layers import ACTIVATIONS, SCALE_KINDS, Dense, Encoder, ScaleHead
from vaeber.model.network import Network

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
