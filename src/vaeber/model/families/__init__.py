"""The families of likelihoods, by the name that graphs, `fit` and the importers know them by."""

from vaeber.model.families.bernoulli import Bernoulli, ContinuousBernoulli
from vaeber.model.families.categorical import Categorical
from vaeber.model.families.counts import Multinomial, Poisson
from vaeber.model.families.family import Family, Outputs, ScaleFamily
from vaeber.model.families.gaussian import Gaussian
from vaeber.model.families.heavy_tails import Laplace, StudentT
from vaeber.model.families.negative_binomial import NegativeBinomial, ZeroInflatedNegativeBinomial

__all__ = [
    "FAMILIES",
    "Bernoulli",
    "Categorical",
    "ContinuousBernoulli",
    "Family",
    "Gaussian",
    "Laplace",
    "Multinomial",
    "NegativeBinomial",
    "Outputs",
    "Poisson",
    "ScaleFamily",
    "StudentT",
    "ZeroInflatedNegativeBinomial",
]

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        Bernoulli,
        ContinuousBernoulli,
        Gaussian,
        Laplace,
        StudentT,
        Categorical,
        Multinomial,
        Poisson,
        NegativeBinomial,
        ZeroInflatedNegativeBinomial,
    )
}
