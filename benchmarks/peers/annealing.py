"""`vaeber.annealed_log_likelihood` from the prior, step for step, as a formula for JAX."""

import math
from typing import Any

from benchmarks.peers.libraries import Formula
from benchmarks.peers.neural import reconstruction

_FIRST_STEP, _ACCEPTANCE, _LEAST_GAIN = 0.5, 0.7, 0.1


def annealed(n_steps: int, n_chains: int, n_leapfrog: int) -> Formula:
    """Gives each row's estimate and acceptance. Chain 0 is the pilot, which only tunes the step."""
    import jax
    import jax.numpy as jnp

    def formula(ops: Any, w: Any, x: Any) -> tuple[Any, ...]:
        first = jax.random.normal(ops.key, (len(x), n_chains + 1, len(w["decoder.0.weight"])))

        def visit(z: Any) -> tuple[Any, Any, Any]:
            """z, log p(x | z) and its gradient."""
            recon, pull_back = jax.vjp(lambda z: reconstruction(ops, w, x, z), z)
            return z, recon[..., None], pull_back(jnp.ones_like(recon))[0]

        def temperature(carry: Any, index: Any) -> tuple[Any, Any]:
            here, step_size, log_weights = carry
            beta, chains = ((index + 1) / n_steps) ** 4, log_weights.shape
            keys = jax.random.split(jax.random.fold_in(ops.key, index), 3)
            step = step_size * 2 ** (jax.random.uniform(keys[0], chains) - 0.5)

            def energy(z: Any, recon: Any, _: Any, momentum: Any) -> Any:
                return (ops.squares(momentum) + ops.squares(z))[..., None] / 2 - beta * recon

            def leapfrog(_: int, state: Any) -> Any:
                z, _, slope, momentum = state
                momentum += step / 2 * (beta * slope - z)
                z, recon, slope = visit(z + step * momentum)
                return z, recon, slope, momentum + step / 2 * (beta * slope - z)

            log_weights += (beta - (index / n_steps) ** 4) * here[1]
            before = *here, jax.random.normal(keys[1], first.shape)
            after = jax.lax.fori_loop(0, n_leapfrog, leapfrog, before)
            acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(energy(*before) - energy(*after), 0)))
            accepted = jax.random.uniform(keys[2], chains) < acceptance
            here = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), after[:3], here)
            gain = jnp.clip(12 / (index + 1), _LEAST_GAIN, 1)
            step_size *= jnp.exp(gain * (acceptance[:, :1] - _ACCEPTANCE))
            return (here, step_size, log_weights), acceptance[:, 1:, 0].mean(-1)

        start = visit(first), jnp.full((len(x), 1, 1), _FIRST_STEP), jnp.zeros_like(first[..., :1])
        (_, _, log_weights), acceptance = jax.lax.scan(temperature, start, jnp.arange(n_steps))
        return ops.logsumexp(log_weights[:, 1:, 0]) - math.log(n_chains), acceptance.mean(0)

    return formula
