"""Forward passes of the encoder and the decoder that can be run backwards, and the densities."""

from collections.abc import Sequence

import numpy as np

from vaeber.backends.python.functions import (
    activate,
    exp_excess,
    log_sum_exp,
    sigmoid,
    softplus,
    to_logvar,
)
from vaeber.data.types import Array, Floats
from vaeber.model import Dense, Network, Prior, ScaleHead


class Pass:
    """Hidden layers, then a mean head and perhaps a scale head on the last of them."""

    def __init__(
        self, hidden: Sequence[Dense], mean: Dense, scale: ScaleHead | None, inputs: Array
    ) -> None:
        self.tape: list[tuple[Dense, Array, Array]] = []
        self.depth = len(hidden)
        for layer in hidden:
            inputs = self._forward(layer, inputs)
        self.mean = self._forward(mean, inputs)
        if scale is not None:
            raw = self._forward(scale.layer, inputs[:, : scale.layer.inputs])
            self.logvar, self.logvar_slope = to_logvar(scale, raw)

    def _forward(self, layer: Dense, inputs: Array) -> Array:
        outputs, slope = activate(layer, inputs @ layer.weight + layer.bias)
        self.tape.append((layer, inputs, slope))
        return outputs

    def backward(self, d_mean: Array, d_logvar: Array) -> tuple[Array, Array]:
        """The gradient in the inputs, and the flat gradient in the parameters."""
        parts: list[Array] = []

        def through(index: int, d_outputs: Array) -> Array:
            layer, inputs, slope = self.tape[index]
            delta = d_outputs * slope
            parts[:0] = [(inputs.T @ delta).ravel(), delta.sum(axis=0)]
            return np.asarray(delta @ layer.weight.T)

        has_scale = len(self.tape) > self.depth + 1
        from_scale = through(-1, d_logvar * self.logvar_slope) if has_scale else d_mean[:, :0]
        d_inputs = through(self.depth, d_mean)
        d_inputs[:, : from_scale.shape[1]] += from_scale
        for index in reversed(range(self.depth)):
            d_inputs = through(index, d_inputs)
        return d_inputs, np.concatenate(parts)


def scaled(network: Network, x: Array) -> Array:
    """What the networks see of raw rows."""
    wide = x.astype(np.float64)
    return (network.scaler.apply(wide) if network.scaler else wide).astype(network.dtype)


def encode(network: Network, inputs: Array) -> Pass:
    encoder = network.require_encoder()
    return Pass(encoder.hidden, encoder.mean, encoder.scale, inputs)


def decode(network: Network, z: Array) -> Pass:
    decoded = Pass(network.decoder[:-1], network.decoder[-1], network.decoder_scale_head, z)
    if network.fixed_logvar is not None:
        decoded.logvar = np.broadcast_to(network.fixed_logvar, decoded.mean.shape)
    return decoded


def log_likelihood(network: Network, x: Array, decoded: Pass) -> tuple[Floats, Array, Array]:
    """log p(x | z) for each row of scaled x, and its gradients in the mean and the logvar."""
    if network.is_bernoulli:
        logit = decoded.mean
        terms = -x * softplus(-logit) - (1 - x) * softplus(logit)
        d_mean, d_logvar = x - sigmoid(logit), np.zeros_like(x)
    else:
        inverse_sigma = np.exp(-decoded.logvar / 2)
        standard = (x - decoded.mean) * inverse_sigma
        terms = -(decoded.logvar + standard**2) / 2
        d_mean, d_logvar = standard * inverse_sigma, (standard**2 - 1) / 2
    return terms.sum(axis=1, dtype=np.float64) + network.log_constant, d_mean, d_logvar


def closed_kl(prior: Prior, mu: Array, logvar: Array) -> tuple[Array, Array, Array]:
    """KL(q || prior) for each latent, and its gradients in mu and logvar."""
    mean, prior_logvar, _ = prior.tables(mu.shape[1], mu.dtype)
    pull, excess = (mu - mean) * np.exp(-prior_logvar), logvar - prior_logvar
    return (pull * (mu - mean) + exp_excess(excess)) / 2, pull, np.expm1(excess) / 2


def log_ratio(prior: Prior, z: Array, eps: Array, logvar: Array) -> tuple[Floats, Array]:
    """log q(z | x) - log p(z), and the gradient of -log p in z, for z of rows x draws x m."""
    mean, prior_logvar, log_norm = prior.tables(z.shape[-1], z.dtype)
    offset = z[:, :, None] - mean
    pulls = offset * np.exp(-prior_logvar)
    components = log_norm - (pulls * offset).sum(axis=-1, dtype=np.float64) / 2
    log_p = log_sum_exp(components)
    shares = np.exp(components - log_p[..., None]).astype(z.dtype)
    log_q = -(eps**2 + logvar[:, None]).sum(axis=-1, dtype=np.float64) / 2
    return log_q - log_p, (shares[..., None] * pulls).sum(axis=2)
