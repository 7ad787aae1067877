"""From a caller's arguments to the rule that every row gets, and what a row may get beyond it."""

from typing import Any, Literal, NamedTuple, TypeAlias

from vaeber.backends import sobol
from vaeber.backends.protocol import MAX_REPLICATES, Estimator, Points, Precision, Rule
from vaeber.data import Noise, checks
from vaeber.model.graph import Graph

ProposalName: TypeAlias = Literal["fitted", "encoder"]

ENOUGH_REPLICATES = 8
"""With fewer, the bound's error bar comes from spare runs."""
SPARE_RUNS = 4
_BUDGET, _FITTED_DRAWS, _ENCODER_DRAWS = 64, 512, 5000
_DEFAULT_FRAME_LATENTS, _MOST_FRAME_LATENTS = 256, 512
_MOST_FITTED_LATENTS, _MOST_FITTED_CELLS = 256, 2**21  # cells: latents times the widest layer
_SPLIT_PASSES = 512  # from here on, cubature loses little by being split into replicates


class Request(NamedTuple):
    """One estimate, as it was asked for."""

    rule: Rule
    latents: int
    replicates: int | None
    """As the caller gave it."""
    tolerance: float | None
    precision: Precision
    proposal: ProposalName = "encoder"
    grows: bool = False
    """Whether a row with poor weights gets more draws."""

    @property
    def adapts(self) -> bool:
        """Whether rows can differ in their passes."""
        return self.proposal == "fitted" or self.tolerance is not None

    def for_gaps(self, model: Graph) -> "Request":
        """For rows whose posterior must be fitted, if the model allows. Their bound samples its KL,
        since a fit has a full covariance."""
        rule = self.rule
        if not can_fit(model):
            return self
        if rule.estimator == "importance":
            return self._replace(proposal="fitted")
        runs = max(ENOUGH_REPLICATES, self.replicates or 0)
        runs = 1 if 1 in (self.replicates, rule.n_samples) else runs
        rule = Rule("A", max(_BUDGET, rule.n_samples), rule.seed, _draws(rule.noise), runs)
        return self._replace(rule=rule, replicates=runs, proposal="fitted")

    def times(self, factor: int) -> Rule:
        """The rule with so many times the frames or draws."""
        rule = self.rule
        if rule.estimator == "importance":
            return rule._replace(n_samples=rule.n_samples * factor, curve_end=rule.n_samples)
        centre = rule.noise == "cubature"
        count = centre + (rule.n_samples - centre) * factor
        return _split(rule._replace(n_samples=count), self.latents, self.replicates)

    def spare_runs(self, rule: Rule) -> int:
        """The most runs of this rule that one row may get for the error bar."""
        if rule.estimator == "importance" or rule.replicates >= ENOUGH_REPLICATES:
            return 0
        wanted = self.replicates or min(2, rule.n_samples)
        return max(SPARE_RUNS, wanted - 1) if wanted > 1 else 0

    @property
    def fields(self) -> dict[str, Any]:
        """What a result says of its method."""
        rule, spares = self.rule, self.spare_runs(self.rule)
        runs = rule.replicates if rule.noise != "cubature" or not spares else 1 + spares
        fields = {key: getattr(rule, key) for key in ("estimator", "n_samples", "seed", "noise")}
        return fields | {"replicates": self.replicates or runs, "tolerance": self.tolerance}


def elbo_request(
    model: Graph,
    n_samples: Any = None,
    seed: Any = 0,
    estimator: Estimator | None = None,
    noise: Points | None = None,
    replicates: Any = None,
    tolerance: Any = None,
    precision: Precision = "auto",
) -> Request:
    """Whole frames where the budget has room for one, and else Sobol' points."""
    m = model.latent_dim
    if estimator is not None:
        checks.choice(estimator, "estimator", ("A", "B"))
    if n_samples is None:
        framed = noise == "cubature" or (noise is None and m <= _DEFAULT_FRAME_LATENTS)
        n_samples = max(_BUDGET, (2 * m + 1) * framed)
    rule = choose_rule(model, estimator, n_samples, seed, _draws(noise), replicates)
    frames = (rule.n_samples - 1) // (2 * m) * (m <= _MOST_FRAME_LATENTS)
    replicates = replicates and rule.replicates
    if noise == "cubature" and not frames:
        raise ValueError(
            f"noise='cubature' needs n_samples of {2 * m + 1} or more for {m} latents, and at most "
            f"{_MOST_FRAME_LATENTS} latents"
        )
    if frames and noise in (None, "cubature"):
        rule = _split(
            Rule(rule.estimator, 1 + 2 * m * frames, rule.seed, "cubature"), m, replicates
        )
    return Request(rule, m, replicates, *_accuracy(tolerance, precision))


def log_likelihood_request(
    model: Graph,
    n_samples: Any = None,
    seed: Any = 0,
    proposal: ProposalName = "fitted",
    noise: Points | None = None,
    replicates: Any = None,
    tolerance: Any = None,
    precision: Precision = "auto",
) -> Request:
    """With the encoder's proposal where a fit would be too large."""
    fitted = checked_proposal(proposal) == "fitted"
    fitted &= can_fit(model)
    count = n_samples if n_samples is not None else _FITTED_DRAWS if fitted else _ENCODER_DRAWS
    rule = choose_rule(model, "importance", count, seed, _draws(noise), replicates)
    if fitted and replicates is None:
        rule = rule._replace(replicates=min(rule.n_samples, ENOUGH_REPLICATES))
    proposal, grows = "fitted" if fitted else "encoder", fitted and n_samples is None
    return Request(
        rule, model.latent_dim, rule.replicates, *_accuracy(tolerance, precision), proposal, grows
    )


def checked_proposal(proposal: ProposalName) -> ProposalName:
    return checks.choice(proposal, "proposal", ("fitted", "encoder"))


def can_fit(model: Graph) -> bool:
    """A fit holds these values for a whole frame. It runs the decoder's others in parts."""
    dense = [node.name for node in model.decoder_nodes if node.op == "dense"]
    m, widest = model.latent_dim, max(model.widths[name] for name in dense + model.terms.outputs)
    return m <= _MOST_FITTED_LATENTS and m * widest <= _MOST_FITTED_CELLS


def choose_rule(
    model: Graph,
    estimator: Estimator | None,
    n_samples: Any,
    seed: Any = 0,
    noise: Noise = "sobol",
    replicates: Any = None,
) -> Rule:
    """Exactly so many draws. The default estimator is B where the KL has a closed form, else A."""
    mixture = model.prior.components > 1
    if estimator is None:
        estimator = "A" if mixture else "B"
    if checks.choice(estimator, "estimator", ("A", "B", "importance")) == "B" and mixture:
        raise ValueError(
            "estimator 'B' needs the KL in closed form, and a mixture prior has none; "
            "use estimator='A'"
        )
    checks.choice(noise, "noise", ("sobol", "random"))
    if noise == "sobol" and model.latent_dim > sobol.MAX_DIMENSIONS:
        raise ValueError(f"past {sobol.MAX_DIMENSIONS:,} latents, pass noise='random'")
    count = checks.count(n_samples, "n_samples", 1, checks.MAX_DRAWS)
    if replicates is not None:
        replicates = checks.count(replicates, "replicates", 1, min(count, MAX_REPLICATES))
    return _split(Rule(estimator, count, checks.seed(seed), noise), model.latent_dim, replicates)


def _split(rule: Rule, m: int, wanted: int | None) -> Rule:
    """More replicates steady the error bar, but shorten each even run and so cost accuracy."""
    count = rule.n_samples
    if rule.noise == "cubature":
        wanted = wanted or (ENOUGH_REPLICATES if count >= _SPLIT_PASSES else 1)
        wanted = wanted if ENOUGH_REPLICATES <= wanted <= count // (2 * m) else 1
    elif wanted is None and rule.estimator == "importance":
        wanted = 4
    elif wanted is None:
        wanted = 8 if rule.noise == "random" or count >= 2048 else 4 if count >= 256 else 2
    return rule._replace(replicates=min(count, wanted))


def _draws(noise: Points | None) -> Noise:
    """What is drawn where cubature cannot serve."""
    if noise is not None:
        checks.choice(noise, "noise", ("cubature", "sobol", "random"))
    return "random" if noise == "random" else "sobol"


def _accuracy(tolerance: Any, precision: Precision) -> tuple[float | None, Precision]:
    nats = None if tolerance is None else checks.positive(tolerance, "tolerance")
    return nats, checks.choice(precision, "precision", ("auto", "full"))
