"""The families of likelihoods, by the name that graphs, `fit` and the importers know them by."""

from vaeber.model.families.bernoulli import Bernoulli
from vaeber.model.families.family import Family, Outputs, ScaleFamily
from vaeber.model.families.gaussian import Gaussian

__all__ = ["FAMILIES", "Bernoulli", "Family", "Gaussian", "Outputs", "ScaleFamily"]

FAMILIES: dict[str, type[Family]] = {family.name: family for family in (Bernoulli, Gaussian)}
