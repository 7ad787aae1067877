"""Inference over z by Markov chains, and the score-function gradient."""

from vaeber.inference.annealing import AnnealedResult, annealed_log_likelihood
from vaeber.inference.gap import GapResult, inference_gap
from vaeber.inference.marginal import marginal_log_likelihood
from vaeber.inference.posterior import PosteriorResult, sample_posterior
from vaeber.inference.results import MarginalResult
from vaeber.inference.score_function import (
    VarianceResult,
    gradient_variance,
    score_function_gradient,
)

__all__ = [
    "AnnealedResult",
    "GapResult",
    "MarginalResult",
    "PosteriorResult",
    "VarianceResult",
    "annealed_log_likelihood",
    "gradient_variance",
    "inference_gap",
    "marginal_log_likelihood",
    "sample_posterior",
    "score_function_gradient",
]
