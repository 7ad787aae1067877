"""Fast, trustworthy evaluation of a variational autoencoder's evidence lower bound on CPUs.

`vaeber.batch`, `vaeber.dask`, `vaeber.plots` and `vaeber.sklearn` are imported on their own.
"""

from vaeber._verify import BackendMismatchError
from vaeber.diagnostics import info
from vaeber.dropin import vae_elbo
from vaeber.inference import (
    annealed_log_likelihood,
    gradient_variance,
    inference_gap,
    marginal_log_likelihood,
    sample_posterior,
    score_function_gradient,
)
from vaeber.linear import Vaeber, VaeberResult
from vaeber.model.compare import compare
from vaeber.model.exact import exact, linear_vae
from vaeber.model.results import ElboResult, LogLikelihoodResult
from vaeber.model.vae import VAE, load
from vaeber.network import Bernoulli, Dense, Encoder, Gaussian, Prior, ScaleHead, Scaler
from vaeber.normal import ndtri, normal_stream
from vaeber.training import DivergenceError, Run, draw_model, fit

__version__ = "0.2.0.dev0"

__all__ = [
    "VAE",
    "BackendMismatchError",
    "Bernoulli",
    "Dense",
    "DivergenceError",
    "ElboResult",
    "Encoder",
    "Gaussian",
    "LogLikelihoodResult",
    "Prior",
    "Run",
    "ScaleHead",
    "Scaler",
    "Vaeber",
    "VaeberResult",
    "annealed_log_likelihood",
    "compare",
    "draw_model",
    "exact",
    "fit",
    "gradient_variance",
    "inference_gap",
    "info",
    "linear_vae",
    "load",
    "marginal_log_likelihood",
    "ndtri",
    "normal_stream",
    "sample_posterior",
    "score_function_gradient",
    "vae_elbo",
]
