"""Fast, trustworthy evaluation of a variational autoencoder's evidence lower bound on CPUs.

`vaeber.batch`, `vaeber.dask`, `vaeber.plots` and `vaeber.sklearn` are imported on their own.
"""

from vaeber.backends import info
from vaeber.data.input_steps import InputSteps
from vaeber.estimate.chains.annealing import annealed_log_likelihood
from vaeber.estimate.chains.gap import inference_gap
from vaeber.estimate.chains.marginal import marginal_log_likelihood
from vaeber.estimate.chains.posterior import sample_posterior
from vaeber.estimate.compare import compare
from vaeber.estimate.driver import BackendMismatchError
from vaeber.estimate.exact import exact
from vaeber.estimate.results import ElboResult, LogLikelihoodResult
from vaeber.estimate.score_function import gradient_variance, score_function_gradient
from vaeber.linear.bound import Vaeber, VaeberResult
from vaeber.linear.dropin import vae_elbo
from vaeber.linear.normal import ndtri, normal_stream
from vaeber.model.families import (
    Bernoulli,
    Categorical,
    ContinuousBernoulli,
    Gaussian,
    Laplace,
    Multinomial,
    NegativeBinomial,
    Poisson,
    StudentT,
    ZeroInflatedNegativeBinomial,
)
from vaeber.model.layers import Dense, Encoder, ScaleHead, Scaler
from vaeber.model.prior import Prior
from vaeber.training import DivergenceError, Run, draw_model, fit
from vaeber.vae import VAE, linear_vae, load

__version__ = "0.2.0"

__all__ = [
    "VAE",
    "BackendMismatchError",
    "Bernoulli",
    "Categorical",
    "ContinuousBernoulli",
    "Dense",
    "DivergenceError",
    "ElboResult",
    "Encoder",
    "Gaussian",
    "InputSteps",
    "Laplace",
    "LogLikelihoodResult",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Prior",
    "Run",
    "ScaleHead",
    "Scaler",
    "StudentT",
    "Vaeber",
    "VaeberResult",
    "ZeroInflatedNegativeBinomial",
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
