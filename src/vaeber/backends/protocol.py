"""What a backend provides. The native and the Python backend both implement all of it.

Arguments arrive checked. `x` is a matrix of any native real dtype and any strides, in raw units;
`threads` is a thread count, or 0 for the backend's choice.
"""

from enum import IntFlag
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from vaeber.data.types import Array, Floats, Noise, Stream
from vaeber.model import Network

BUCKETS = 64
"""Rows fall into this many groups by their noise key, so groups have independent noise."""
MAX_REPLICATES = 32

Estimator: TypeAlias = Literal["A", "B", "importance"]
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


class LinearRows(NamedTuple):
    """Per-row outputs. Without the default encoder, `mu` and `logvar` arrive filled."""

    mu: Floats
    logvar: Floats
    elbo: Floats
    kl: Floats
    recon: Floats


class LinearScorer(Protocol):
    def score(self, x: Array, out: LinearRows) -> None:
        """Fills `out`: NaN for a row with a non-finite input, infinities for one that overflows."""

    def totals(self) -> tuple[float, float, float, int, int]:
        """Sums of kl, recon and analytic recon so far; the missing and overflowed row counts."""


class Draws(NamedTuple):
    """Draw l of a row is Sobol' point l // replicates under shift l % replicates, or random."""

    estimator: Estimator
    n_samples: int = 1
    seed: int = 0
    noise: Noise = "sobol"
    replicates: int = 1


class Flag(IntFlag):
    """What the backend found in a row."""

    MISSING = 1
    """A non-finite input. The row's values are NaN and it is in no total."""
    OUT_OF_RANGE = 2
    """A Bernoulli input outside [0, 1]. The row is treated like a missing one."""
    NOT_BINARY = 4
    OVERFLOW = 8


class Scores(NamedTuple):
    """Values per row, then sums over the rows that are neither missing nor out of range."""

    value: Floats
    """The ELBO, or the importance-weighted estimate."""
    recon: Floats
    kl: Floats
    ess: Floats
    """Effective sample size; empty unless the estimator is "importance"."""
    flags: Array
    latent: Floats
    """3 x m: sums of mu, of mu squared, and of the closed-form KL (0 under a mixture prior)."""
    curve: Floats
    """Sums of the importance estimate after 1, 2, 4, ... and all draws; else empty."""
    buckets: Floats
    """BUCKETS x replicates: sums of each replicate's estimate less the row's value."""


class Objective(NamedTuple):
    """What a gradient ascends, for each row.

    "bound": `draws.estimator`, with log q - log p weighted by `kl_weight`.
    "decoder": log p(x | z) at a given z. "encoder": log q(z | x) at a given z.
    """

    kind: Literal["bound", "decoder", "encoder"]
    draws: Draws = Draws("A")
    kl_weight: float = 1.0
    binarize: bool = False
    """Replace each scaled value p by a Bernoulli(p) draw keyed by the seed."""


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


class Schedule(NamedTuple):
    """Steps first_step .. first_step + steps - 1, at ceil(n / batch_size) steps an epoch."""

    batch_size: int
    first_step: int
    steps: int
    kl_warmup_steps: int = 0
    """Step t scales the KL weight by min(1, (t + 1) / kl_warmup_steps)."""
    gaps: Array | tuple[()] = ()
    """Sorted: for each row of x that is held out, the number of training rows before it."""


class Engine(Protocol):
    """A network ready to run. mu, logvar and z are C-contiguous, in the network's dtype."""

    def encode(self, x: Array, threads: int) -> tuple[Array, Array]:
        """mu and logvar. A row with a non-finite input is NaN."""

    def decode(self, z: Array, threads: int) -> tuple[Array, Array | None]:
        """Logits and None, or the Gaussian's mean and logvar, in scaled units."""

    def score(
        self, x: Array, mu: Array, logvar: Array, draws: Draws, given: bool, threads: int
    ) -> Scores:
        """With `given`, a non-finite mu or logvar is a missing input instead of an overflow."""


class Learner(Engine, Protocol):
    """An engine that differentiates, and owns a copy of the parameters that it may change.

    Flat vectors follow `Network.flatten`. A learner serves one thread at a time.
    """

    def read(self, slot: Slot) -> Array:
        """A flat copy of the parameters or of an optimiser moment."""

    def write(self, slot: Slot, values: Array) -> None:
        """Replaces what `read` gives."""

    def latent_gradient(self, x: Array, z: Array, threads: int) -> tuple[Floats, Array]:
        """log p(x | z), n x chains, and its gradient in z, for z of shape n x chains x m."""

    def gradient(
        self, x: Array, objective: Objective, z: Array | None, weights: Floats | None, threads: int
    ) -> tuple[Floats, Array]:
        """The objective of each row, and the flat gradient of their sum under `weights`."""

    def update(
        self,
        x: Array,
        objective: Objective,
        z: Array | None,
        optimizer: Optimizer,
        step: int,
        threads: int,
    ) -> float:
        """One step on the layers that the objective reaches, with noise keyed by `step`.

        Returns the sum over rows of the true ELBO, or of log p or log q at the given z.
        If that is not finite, nothing is changed.
        """

    def train(
        self, x: Array, objective: Objective, optimizer: Optimizer, schedule: Schedule, threads: int
    ) -> float:
        """`update` on shuffled minibatches of x; the sum of its results, up to a non-finite one.

        After a KeyboardInterrupt the learner is part-way through a step: write its state again.
        """


class Backend(Protocol):
    name: Literal["native", "python"]

    def describe(self) -> dict[str, Any]:
        """The keys "instruction_set", "instruction_sets", "openmp" and "threads"."""

    def ndtri(self, p: Floats, threads: int) -> Floats:
        """AS 241 of a flat contiguous array."""

    def normal_stream(self, start: int, count: int, threads: int) -> Floats:
        """N(start), ..., N(start + count - 1)."""

    def linear(self, model: LinearModel, threads: int) -> LinearScorer: ...

    def engine(self, network: Network) -> Engine: ...

    def learner(self, network: Network) -> Learner: ...


def curve_draws(n_samples: int) -> list[int]:
    """The numbers of draws at which `Scores.curve` is taken."""
    return [1 << power for power in range((n_samples - 1).bit_length())] + [n_samples]
