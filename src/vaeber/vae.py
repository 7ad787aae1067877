"""`VAE`: an immutable neural model and everything that it can compute."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from vaeber import backends
from vaeber.backends.protocol import Estimator, Objective, Points, Precision
from vaeber.data import Array, BackendName, Floats, NanPolicy, Noise, checks
from vaeber.data.files import PathLike
from vaeber.data.filling import filled_like
from vaeber.data.input_steps import InputSteps
from vaeber.estimate.blame import blame_task
from vaeber.estimate.bound import bound_task, given_posterior
from vaeber.estimate.calibration import HeldOut, quantiles_of
from vaeber.estimate.coders import Coders
from vaeber.estimate.driver import model_tables, run
from vaeber.estimate.gradient import GradientResult, mean_gradient
from vaeber.estimate.rarity import completed_scores, require_held_out
from vaeber.estimate.request import ProposalName, choose_rule, elbo_request, log_likelihood_request
from vaeber.estimate.results import ElboResult, LogLikelihoodResult, result_fields
from vaeber.importers.functions import from_functions
from vaeber.importers.pytorch.module import from_torch
from vaeber.importers.state_dict import from_state_dict
from vaeber.linear.arguments import decoder_is_undefined, linear_model
from vaeber.linear.normal import normal_stream
from vaeber.model import plain, storage
from vaeber.model.families import Gaussian
from vaeber.model.graph import Graph
from vaeber.model.layers import Dense, Encoder, ScaleHead, Scaler
from vaeber.model.prior import STANDARD, Prior


def _read_back(name: str) -> Any:
    """A field that is read from the graph, if that is a plain one."""

    def read(model: Graph) -> Any:
        if "plain" not in model.cache:
            model.cache["plain"] = plain.read(model.nodes)
        return getattr(model.cache["plain"], name)

    return property(read)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class VAE(Graph):
    """A variational autoencoder, of float32 or float64 weights. This builds one of dense layers.

    A float32 model computes in float64 where its rows lie too far from zero for float32.

    Args:
        encoder: q(z | x), or None for a model that has only a decoder.
        decoder: Layers from z to the likelihood's locations, such as logits or means.
        likelihood: A family, such as `Gaussian(scale)`, or a list of (number of columns, family).
        prior: p(z), by default the standard normal.
        scaler: Applied to x before the networks. Densities stay in the units that it is given.
        feature_names: With these, data frames are matched by column name.
        weight_logvar: Under full variational Bayes, that of each decoder parameter, flat.
        input_steps: Applied to raw rows first. Densities and decoded rows are of the result.
    """

    prior: Prior
    scaler: Scaler | None
    feature_names: Sequence[str] | None
    weight_logvar: Array | None
    input_steps: InputSteps | None
    encoder: Encoder | None = _read_back("encoder")  # noqa: RUF009
    decoder: Sequence[Dense] = _read_back("decoder")
    likelihood: plain.Likelihood = _read_back("likelihood")  # noqa: RUF009

    from_state_dict: ClassVar["classmethod[VAE, ..., VAE]"] = classmethod(from_state_dict)
    from_functions: ClassVar["classmethod[VAE, ..., VAE]"] = classmethod(from_functions)
    from_torch: ClassVar["classmethod[VAE, ..., VAE]"] = classmethod(from_torch)

    def __init__(
        self,
        encoder: Encoder | None,
        decoder: Sequence[Dense],
        likelihood: plain.Likelihood,
        prior: Prior = STANDARD,
        scaler: Scaler | None = None,
        feature_names: Sequence[str] | None = None,
        weight_logvar: Array | None = None,
        input_steps: InputSteps | None = None,
    ) -> None:
        nodes = plain.with_inputs(
            plain.write(encoder, decoder, likelihood, prior), input_steps, scaler
        )
        super().__init__(nodes, feature_names, weight_logvar)

    def save(self, path: PathLike) -> None:
        """Writes one safetensors file, whole or not at all, for `vaeber.load`."""
        storage.write(path, self)

    def __repr__(self) -> str:
        widths = "-".join(map(str, [self.latent_dim, *self.decoder_widths]))
        notes = ["from functions" if self.calls else f"{self.n_parameters:,} parameters"]
        notes += [f"{self.n_covariates} covariates"] * bool(self.n_covariates)
        notes += ["takes gaps"] * self.takes_gaps
        notes += ["no encoder"] * (not self.posterior)
        notes += [repr(self.input_steps)] * bool(self.input_steps)
        return f"VAE(decoder {widths}, {self.terms.title}, {self.dtype}, {', '.join(notes)})"

    def elbo(
        self,
        x: Any,
        n_samples: int | None = None,
        seed: int = 0,
        estimator: Literal["A", "B"] | None = None,
        n_threads: int | None = None,
        backend: BackendName = "auto",
        *,
        covariates: Any = None,
        mu: Any = None,
        logvar: Any = None,
        tolerance: float | None = None,
        noise: Points | None = None,
        replicates: int | None = None,
        precision: Precision = "auto",
        nan_policy: NanPolicy | None = None,
        check: bool = False,
        progress: bool = False,
    ) -> ElboResult:
        """An unbiased estimate of each row's evidence lower bound.

        Args:
            x: Rows in raw units: an array, a data frame, a sparse matrix or an iterator of chunks.
            n_samples: A budget of decoder passes for each row: by default 64, or one frame of
                2 m + 1 if that is more and there are at most 256 latents.
            seed: With a row's values, fixes its noise, however rows are batched.
            estimator: "B" (Eq. 7) takes the KL in closed form, and "A" (Eq. 6) samples it.
                By default B, or A under a mixture prior.
            n_threads: By default, what OpenMP, the CPU affinity and the cgroup quota allow.
            backend: "native", "python", or "auto" for the native one where it was built.
            covariates: For a model that takes them, a row for each row of x. Left out, they are
                columns of x: those with their names, or else its last.
            mu: With `logvar`, a precomputed posterior that stands in for the encoder.
            logvar: See `mu`.
            tolerance: In nats. Each row gets the work that brings its own noise under it.
            noise: By default "cubature" where the budget holds a frame. Shifted "sobol" points and
                pseudo-"random" draws take exactly `n_samples` passes.
            replicates: The independent runs behind `mc_error`. 1 turns it off, which saves time.
            precision: "auto" lets wide float32 layers run in integers, which moves a row's value by
                under 0.002 nats, or 1e-6 of its size. "full" keeps to the model's dtype.
            nan_policy: "raise", "propagate" or "omit", as in `Vaeber`, or "marginalize" to score
                the cells that a row has. By default that if the model `takes_gaps`, else "raise".
            check: Recompute a spread of rows on the Python backend, and raise if they differ.
            progress: Show a progress bar (needs tqdm).
        """
        request = elbo_request(
            self, n_samples, seed, estimator, noise, replicates, tolerance, precision
        )
        task = bound_task(self, [request], nan_policy, backend, n_threads, check)
        part = run(task, x, given_posterior(self, mu, logvar), progress, covariates)
        return ElboResult(**result_fields(self, request, part))

    def log_likelihood(
        self,
        x: Any,
        n_samples: int | None = None,
        seed: int = 0,
        n_threads: int | None = None,
        backend: BackendName = "auto",
        *,
        covariates: Any = None,
        mu: Any = None,
        logvar: Any = None,
        proposal: ProposalName = "fitted",
        tolerance: float | None = None,
        noise: Noise = "sobol",
        replicates: int | None = None,
        precision: Precision = "auto",
        nan_policy: NanPolicy | None = None,
        check: bool = False,
        progress: bool = False,
    ) -> LogLikelihoodResult:
        """log p(x) by importance sampling (Burda et al. 2016). Other arguments are as in `elbo`.

        Args:
            n_samples: The draws of each row. By default a fitted proposal takes 512, and up to
                4,096 for a row with poor weights, and the encoder takes 5,000.
            proposal: "fitted" fits one to each row's posterior. "encoder" gives the figure that
                papers report, which can be many nats low, and serves where a fit is too large.
        """
        checks.choice(noise, "noise", ("sobol", "random"))
        request = log_likelihood_request(
            self, n_samples, seed, proposal, noise, replicates, tolerance, precision
        )
        # A fitted proposal's draws say nothing of the encoder's bound.
        bound = (
            [elbo_request(self, seed=seed, replicates=1, precision=precision)]
            if request.proposal == "fitted"
            else []
        )
        task = bound_task(self, [*bound, request], nan_policy, backend, n_threads, check)
        part = run(task, x, given_posterior(self, mu, logvar), progress, covariates)
        return LogLikelihoodResult(**result_fields(self, request, part))

    def impute(
        self,
        x: Any,
        *,
        covariates: Any = None,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Any:
        """A copy of x whose gaps hold what the rest of their rows suggests: the mean, the whole
        number nearest to it in a discrete column, or the likeliest category.

        A data frame comes back as one, with all of its columns.
        """
        task = Coders(self, backend, n_threads).imputation()
        columns = run(task, x, covariates=covariates).columns
        return filled_like(x, columns["x"], columns["gaps"], self.feature_names, self.schema)

    def explain(
        self,
        x: Any,
        seed: int = 0,
        *,
        covariates: Any = None,
        nan_policy: NanPolicy = "marginalize",
        backend: BackendName = "auto",
        n_threads: int | None = None,
        progress: bool = False,
    ) -> Floats:
        """Each cell's blame, rows x features: the nats that its row would gain if it held what the
        other cells suggest. A missing cell gets NaN. Arguments are as in `elbo`."""
        task = blame_task(self, seed, nan_policy, backend, n_threads)._replace(kept=["blame"])
        return run(task, x, (), progress, covariates).columns["blame"]

    def p_value(
        self,
        x: Any,
        seed: int = 0,
        *,
        covariates: Any = None,
        nan_policy: NanPolicy = "marginalize",
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Floats:
        """For each row, the share of held-out rows whose ELBO is no higher. A row with gaps is
        first completed by draws from the model. Arguments are as in `elbo`."""
        held_out = require_held_out(self)
        scores = completed_scores(self, x, seed, backend, n_threads, covariates, nan_policy)
        return held_out.p_values(scores)

    def calibrated(
        self,
        x: Any,
        *,
        covariates: Any = None,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Self:
        """This model with p-values that compare with the rows of x, which it was not trained on."""
        self.require_encoder()
        rows = HeldOut(self, model_tables(self, x, "x", covariates))
        return self.changed(held_out=quantiles_of([rows], backend, n_threads))

    def gradient(
        self,
        x: Any,
        n_samples: int = 1,
        seed: int = 0,
        estimator: Estimator | None = None,
        n_threads: int | None = None,
        backend: BackendName = "auto",
        *,
        covariates: Any = None,
        noise: Noise = "sobol",
        kl_weight: float = 1.0,
    ) -> GradientResult:
        """The exact gradient in `parameters` of what `elbo` gives for the same draws and `noise`.

        Pass a new `seed` at each optimiser step. `estimator="importance"` differentiates
        `log_likelihood(proposal="encoder")` instead. `kl_weight` scales log q - log p in either.
        """
        self.require_encoder()
        count = checks.count(n_samples, "n_samples", 1, checks.MAX_GRADIENT_DRAWS)
        rule = choose_rule(self, estimator, count, seed, noise)
        objective = Objective("bound", rule, checks.non_negative(kl_weight, "kl_weight"))
        learner = backends.select(backend).learner(backends.precise(self, backend))
        return mean_gradient(self, learner, x, objective, checks.threads(n_threads), covariates)

    def encode(
        self,
        x: Any,
        *,
        covariates: Any = None,
        nan_policy: NanPolicy | None = None,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> tuple[Array, Array]:
        """mu and logvar of q(z | x). A row with a missing cell gets those of a fit if the model
        `takes_gaps` or `nan_policy` is "marginalize", and else NaN."""
        columns = Coders(self, backend, n_threads).encode(x, covariates, nan_policy)
        return columns["mu"], columns["logvar"]

    def decode(
        self,
        z: Any,
        *,
        covariates: Any = None,
        total: Any = 1,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Array:
        """The mean of p(x | z), as flat rows: probabilities under a Bernoulli likelihood, and the
        likeliest class under a categorical one. The scaler is undone, and any input steps are not.

        Args:
            covariates: A row for each z, or one for all.
            total: Likewise, the counts that a multinomial shares out, or that the decoder reads.
        """
        return Coders(self, backend, n_threads).decode(z, covariates, total)

    def reconstruct(
        self,
        x: Any,
        *,
        covariates: Any = None,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Array:
        """`decode` at the mu that `encode` gives each row."""
        return Coders(self, backend, n_threads).reconstruct(x, covariates)

    def sample(
        self,
        n: int,
        seed: int = 0,
        *,
        mean: bool = False,
        covariates: Any = None,
        total: Any = 1,
        backend: BackendName = "auto",
        n_threads: int | None = None,
    ) -> Array:
        """n rows from the model, as `decode` gives them. With `mean`, the means for n drawn z."""
        random = np.random.default_rng(checks.seed(seed))
        z = self.prior.sample(checks.count(n, "n"), self.latent_dim, random)
        coders = Coders(self, backend, n_threads)
        return coders.decode(z, covariates, total, None if mean else random)


def load(path: PathLike) -> VAE:
    """The model in a file from `VAE.save`, or in a training checkpoint. Nothing is unpickled."""
    return storage.read(path, VAE)[0]


def linear_vae(
    n_features: int,
    decoder: Any = None,
    latent_dim: int = 2,
    decoder_scale: float = 1,
    skip: int = 0,
) -> VAE:
    """The float64 model behind a `Vaeber` call with these arguments, on rows of `n_features`.

    Its encoder is `Vaeber`'s default one. In place of `Vaeber`'s `encoder`, pass `mu` and `logvar`
    to `exact` or `elbo`.
    """
    d = checks.count(n_features, "n_features")
    call = linear_model(d, [], decoder, latent_dim, 1, decoder_scale, skip, "interleaved")
    decoder_is_undefined(call, "raise")
    m, skip = call.m, call.skip
    first, second, third = normal_stream(3 * d * m, skip, backend="python").reshape(3, d, m)
    to_mu, to_logvar = first * (1 / math.sqrt(d)), second * (0.1 / math.sqrt(d))
    weights = third.reshape(m, d) * (1 / math.sqrt(m)) if call.weights is None else call.weights
    encoder = Encoder([], Dense(to_mu), ScaleHead(Dense(to_logvar), "logvar"))
    return VAE(encoder, [Dense(weights, call.bias)], Gaussian(call.scale))
