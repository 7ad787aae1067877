"""Fast, trustworthy evaluation of a variational autoencoder's evidence lower bound on CPUs."""

from vaeber._verify import BackendMismatchError
from vaeber.dropin import ElboDict, vae_elbo
from vaeber.linear import Vaeber, VaeberResult
from vaeber.model.results import ElboResult, LogLikelihoodResult
from vaeber.model.vae import VAE
from vaeber.network import Bernoulli, Dense, Encoder, Gaussian, Prior, ScaleHead, Scaler
from vaeber.normal import ndtri, normal_stream

__version__ = "0.1.0"

__all__ = [
    "VAE",
    "BackendMismatchError",
    "Bernoulli",
    "Dense",
    "ElboDict",
    "ElboResult",
    "Encoder",
    "Gaussian",
    "LogLikelihoodResult",
    "Prior",
    "ScaleHead",
    "Scaler",
    "Vaeber",
    "VaeberResult",
    "ndtri",
    "normal_stream",
    "vae_elbo",
]

_LATER = {
    "info": "diagnostics",
    "load": "model.vae",
    "compare": "model.compare",
    "exact": "model.exact",
    "linear_vae": "model.exact",
    "fit": "training",
    "draw_model": "training",
    "Run": "training",
    "ExactResult": "model.exact",
    "Comparison": "model.compare",
    "DivergenceError": "training",
    "sample_posterior": "inference",
    "marginal_log_likelihood": "inference",
    "annealed_log_likelihood": "inference",
    "inference_gap": "inference",
    "score_function_gradient": "inference",
    "gradient_variance": "inference",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _LATER:
        raise AttributeError(name)
    return getattr(import_module(f"vaeber.{_LATER[name]}"), name)
