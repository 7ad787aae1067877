"""`vaeber.annealed_log_likelihood` from the encoder, step for step, as a formula for JAX."""

import math
from typing import Any

from benchmarks.peers.libraries import Formula
from benchmarks.peers.neural import draw, reconstruction

_FIRST_STEP, _ACCEPTANCE = 0.5, 0.7


def annealed(n_steps: int, n_chains: int, n_leapfrog: int) -> Formula:
    """Gives each row's estimate and acceptance. Chain 0 is the pilot, which only tunes the step."""
    import jax
    import jax.numpy as jnp

    gain = min(1, 2 / math.sqrt(n_steps))

    def formula(ops: Any, w: Any, x: Any) -> tuple[Any, ...]:
        mu, logvar, _, first = draw(ops, w, x, n_chains + 1)
        mu, logvar = mu[:, None], logvar[:, None]
        sigma = jnp.exp(logvar / 2)

        def visit(z: Any) -> dict[str, Any]:
            """log q, log p(x, z) and their gradients, less the constant that they share."""
            recon, pull_back = jax.vjp(lambda z: reconstruction(ops, w, x, z), z)
            return {
                "z": z,
                "log_q": -(ops.squares((z - mu) / sigma) + logvar.sum(-1))[..., None] / 2,
                "log_p": (recon - ops.squares(z) / 2)[..., None],
                "slope_q": (mu - z) / sigma**2,
                "slope_p": pull_back(jnp.ones_like(recon))[0] - z,
            }

        def temperature(carry: Any, index: Any) -> tuple[Any, Any]:
            here, step_size, log_weights = carry
            beta, chains = (index + 1) / n_steps, log_weights.shape
            keys = jax.random.split(jax.random.fold_in(ops.key, index + 1), 3)

            def tempered(at: Any, part: str) -> Any:
                return (1 - beta) * at[f"{part}_q"] + beta * at[f"{part}_p"]

            def energy(at: Any, momentum: Any) -> Any:
                return ops.squares(momentum)[..., None] / 2 - tempered(at, "log")

            def leapfrog(_: int, state: Any) -> Any:
                at, momentum = state
                momentum += step / 2 * tempered(at, "slope")
                at = visit(at["z"] + step * momentum)
                return at, momentum + step / 2 * tempered(at, "slope")

            log_weights += (here["log_p"] - here["log_q"]) / n_steps
            step = step_size * sigma * 2 ** (jax.random.uniform(keys[0], chains) - 0.5)
            before = here, jax.random.normal(keys[1], first.shape)
            after = jax.lax.fori_loop(0, n_leapfrog, leapfrog, before)
            acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(energy(*before) - energy(*after), 0)))
            accepted = jax.random.uniform(keys[2], chains) < acceptance
            here = {name: jnp.where(accepted, after[0][name], here[name]) for name in here}
            step_size *= jnp.exp(gain * (acceptance[:, :1] - _ACCEPTANCE))
            return (here, step_size, log_weights), acceptance[:, 1:, 0].mean(-1)

        start = visit(first), jnp.full((len(x), 1, 1), _FIRST_STEP), jnp.zeros_like(first[..., :1])
        (_, _, log_weights), acceptance = jax.lax.scan(temperature, start, jnp.arange(n_steps))
        return ops.logsumexp(log_weights[:, 1:, 0]) - math.log(n_chains), acceptance.mean(0)

    return formula
