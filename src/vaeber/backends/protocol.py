"""What a backend provides. The native and the Python backend both implement all of it.

Arguments arrive checked. `x` is a matrix of any native real dtype and any strides, which has had
the model's input steps but not its scaler, and ends in any covariates. `threads` is a count, or 0
for the backend's choice. The likelihood skips a cell that is not finite, and the encoder sees its
scaled value as 0.
"""

from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from vaeber.data import Array, Floats, Noise, Stream
from vaeber.model.families import Outputs
from vaeber.model.graph import Graph

MAX_REPLICATES = 32
PROMISED_NATS = 0.002
MIXTURE_WORDS = 2
"""The numbers that a draw from a `Mixture` takes beside one for each latent."""

Estimator: TypeAlias = Literal["A", "B", "importance"]
Points: TypeAlias = Noise | Literal["cubature"]
Gradients: TypeAlias = Literal["latents", "parameters"] | None
Precision: TypeAlias = Literal["auto", "full"]
Slot: TypeAlias = Literal["parameters", "first_moment", "second_moment"]


class LinearModel(NamedTuple):
    """The model and the draws of a `Vaeber` call."""

    d: int
    m: int
    n_samples: int
    scale: float
    skip: int
    stream: Stream
    default_encoder: bool
    weights: Floats | None
    """W, C-contiguous; None, with `bias`, for the default decoder."""
    bias: Floats | None


class Scores(NamedTuple):
    """The result of some work on a block of rows."""

    columns: dict[str, Array]
    """Each has an entry for each row."""
    flags: Array
    """Each row's bits of `Flag`."""
    sums: dict[str, Any]
    """Over the rows that are neither missing nor outside the support."""


class LinearEngine(Protocol):
    def score(self, x: Array, *given: Array) -> Scores:
        """The columns "mu", "logvar", "elbo", "kl" and "recon". The first two may be `given`."""

    def totals(self) -> tuple[float, float, float]:
        """The sums of kl, recon and analytic recon so far, in one order however x is cut."""


class Rule(NamedTuple):
    """The points at which a row is evaluated, and the estimator that joins their values.

    Draws are standard normal and of equal weight: draw l is Sobol' point l // replicates under
    shift l % replicates, or random. Cubature has the centre and then whole frames, which are dealt
    to the replicates in turn; csrc/neural/frame.h defines them.
    """

    estimator: Estimator
    n_samples: int = 1
    seed: int = 0
    noise: Points = "sobol"
    replicates: int = 1
    curve_end: int = 0
    """The last of `curve_draws`, if that is not `n_samples`."""

    @property
    def metric(self) -> str:
        return "log_likelihood" if self.estimator == "importance" else "elbo"

    @property
    def curve_draws(self) -> list[int]:
        """The numbers of points after which the importance estimate is noted."""
        end = self.curve_end or self.n_samples
        powers = [1 << power for power in range((end - 1).bit_length())]
        return [*powers, end] if self.estimator == "importance" else []


class Proposal(NamedTuple):
    """Where each row's points go: z = mu + exp(logvar / 2) point."""

    mu: Array
    logvar: Array


class Mixture(NamedTuple):
    """Student t distributions for each row: z = centre + t @ factor, which is lower triangular.

    A row's weights sum to 1, with a last one for the prior. A component of weight 0 is never read.
    """

    weights: Floats
    centres: Array
    factors: Array

    @property
    def degrees(self) -> int:
        """They grow with the latents, or a t's radius would spread ever more widely."""
        return int(self.centres.shape[-1]) + 20


class NearlyNormal(Mixture):
    """For a bound, which heavy tails would loosen."""

    @property
    def degrees(self) -> int:
        return 1000


class Fits(NamedTuple):
    """For each row and start, a normal near a mode of the posterior, placed as in a `Mixture`."""

    centres: Array
    factors: Array
    bounds: Floats
    """Roughly its ELBO; -inf if it is not finite, is singular, or repeats an earlier start's."""
    passes: Array


PerRow = TypeVar("PerRow", Proposal, Mixture)


def take(arrays: PerRow, rows: Any) -> PerRow:
    return type(arrays)(*[array[rows] for array in arrays])


class Objective(NamedTuple):
    """What a gradient ascends, for each row.

    "bound": the rule's estimate, with log q - log p weighted by `kl_weight`.
    "decoder": log p(x | z), and "encoder": log q(z | x), each at the row's given z.
    """

    kind: Literal["bound", "decoder", "encoder"]
    rule: Rule = Rule("A")
    kl_weight: float = 1.0
    binarize: bool = False
    """Replace each scaled value p by a Bernoulli(p) draw keyed by the seed."""
    z: Array | None = None
    weights: Floats | None = None
    """Of the rows in the gradient; by default 1."""


class Optimizer(NamedTuple):
    """Ascent on the minibatch mean of the objective less decay / 2 |theta|^2."""

    kind: Literal["adagrad", "adam"]
    rate: float
    decay: float = 0.0
    idle_steps: int = 0
    """The first steps only gather the moments."""
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def ascend(self, step: int, gradient: Array, theta: Array, first: Array, second: Array) -> None:
        """One step, in place on theta and its moments, from the minibatch's mean gradient."""
        ascent = gradient - self.decay * theta
        rate = self.rate if step >= self.idle_steps else 0.0
        if self.kind == "adagrad":
            second += ascent**2
            theta += rate * ascent / (np.sqrt(second) + self.epsilon)
        else:
            first += (1 - self.beta1) * (ascent - first)
            second += (1 - self.beta2) * (ascent**2 - second)
            spread = np.sqrt(second / (1 - self.beta2 ** (step + 1))) + self.epsilon
            theta += rate / (1 - self.beta1 ** (step + 1)) * first / spread


class Schedule(NamedTuple):
    """Steps first_step .. first_step + steps - 1, at ceil(n / batch_size) steps an epoch."""

    batch_size: int
    first_step: int
    steps: int
    kl_warmup_steps: int = 0
    """Step t scales the KL weight by min(1, (t + 1) / kl_warmup_steps)."""
    gaps: Array | tuple[()] = ()
    """Sorted: for each row of x that is held out, the number of training rows before it."""
    shuffle: bool = True


class Engine(Protocol):
    """A model ready to run. mu, logvar and z are C-contiguous, in its dtype."""

    def encode(self, x: Array, threads: int, marginal: bool = False) -> Proposal:
        """q(z | x). A row with a non-finite input is NaN, unless it is `marginal`."""

    def decode(self, z: Array, threads: int) -> Outputs:
        """What the decoder gives the likelihood's terms, in scaled units.

        Each z is followed by its `Graph.context`.
        """

    def score(
        self,
        x: Array,
        proposal: Proposal,
        rule: Rule,
        threads: int,
        mixture: Mixture | None = None,
        seeds: Array | None = None,
    ) -> Scores:
        """Draws come from the `mixture` in place of the proposal, if there is one. A row with a
        non-finite cell counts as missing only if its mu is NaN. `seeds` has a uint64 for each row,
        in place of the rule's seed.

        The columns are the rule's metric, "recon", "kl" and "key" (of the row's noise). The ELBO
        adds "spread" (the variance of log p(x | z) over the points), and importance sampling "ess"
        and "pareto_k". Several replicates add "without": the estimates that leave out one each.

        The sums are "latent" (3 x m: of mu, its square, and the closed-form KL, which is 0 under a
        mixture prior) and under importance sampling "curve" (of the estimate at `curve_draws`).
        """

    def fit(self, x: Array, centres: Array, factors: Array, seed: int, threads: int) -> Fits:
        """Moves each of these normals toward the posterior until it settles."""


class Learner(Engine, Protocol):
    """An engine that differentiates, and owns a copy of the parameters that it may change.

    Flat vectors follow `Graph.flatten`. A learner serves one thread at a time.
    """

    def read(self, slot: Slot) -> Array:
        """A flat copy of the parameters or of an optimiser moment."""

    def write(self, slot: Slot, values: Array) -> None:
        """Replaces what `read` gives."""

    def latent_gradient(self, x: Array, z: Array, threads: int) -> tuple[Floats, Array]:
        """log p(x | z), n x chains, and its gradient in z, for z of shape n x chains x m."""

    def gradient(self, x: Array, objective: Objective, threads: int) -> tuple[Floats, Array]:
        """The objective of each row, and the flat gradient of their weighted sum."""

    def train(
        self, x: Array, objective: Objective, optimizer: Optimizer, schedule: Schedule, threads: int
    ) -> float:
        """Steps on the parameters that the objective reaches, with noise keyed by each step.

        Returns the sum over rows of the true ELBO, or of log p or log q at the given z. It stops
        before a step that makes this sum non-finite. After a KeyboardInterrupt the learner is
        part-way through a step: write its state again.
        """


class Backend(Protocol):
    name: Literal["native", "python"]

    def describe(self) -> dict[str, Any]:
        """What `vaeber.info` gives, but for the backend's name."""

    def ndtri(self, p: Floats, threads: int) -> Floats:
        """AS 241 of a flat contiguous array."""

    def normal_stream(self, start: int, count: int, threads: int) -> Floats:
        """N(start), ..., N(start + count - 1)."""

    def linear(self, model: LinearModel, threads: int) -> LinearEngine: ...

    def engine(self, model: Graph) -> Engine: ...

    def integer_engine(self, model: Graph) -> Engine | None:
        """One whose `score` is faster for moving a row's value by up to `PROMISED_NATS`, or 1e-6
        of its size. None if there is no such gain for this model and CPU."""

    def learner(self, model: Graph, gradients: Gradients = "parameters") -> Learner:
        """For "latents", it is an engine with `latent_gradient` alone."""
