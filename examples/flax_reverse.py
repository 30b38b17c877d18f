"""Train a small Flax model to reverse its input, which it can only do if it knows positions.

Run: python examples/flax_reverse.py
"""

import jax
import optax
from flax import linen

import fastpe

WORDS, LENGTH, WIDTH, STEPS = 16, 8, 32, 300


class Reverser(linen.Module):
    positions: bool

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = linen.Embed(WORDS, WIDTH)(ids)
        x = fastpe.add_positional(x, scale=WIDTH**0.5) if self.positions else x
        x += linen.MultiHeadAttention(4)(x)
        return linen.Dense(WORDS)(linen.LayerNorm()(x))


def train(positions: bool) -> float:
    """The share of words that are right in the last batch, which it has not seen before."""
    model, optimiser = Reverser(positions), optax.adam(1e-2)
    batches = jax.random.randint(jax.random.key(0), (STEPS, 64, LENGTH), 0, WORDS)
    weights = model.init(jax.random.key(1), batches[0])

    def loss(weights: dict, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, wanted = model.apply(weights, ids), ids[:, ::-1]
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
        return errors.mean(), (logits.argmax(-1) == wanted).mean()

    def step(state: tuple, ids: jax.Array) -> tuple[tuple, jax.Array]:
        gradients, right = jax.grad(loss, has_aux=True)(state[0], ids)
        updates, moments = optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), right

    _, right = jax.lax.scan(step, (weights, optimiser.init(weights)), batches)
    return float(right[-1])


if __name__ == "__main__":
    print(f"right: {train(True):.0%} with add_positional, {train(False):.0%} without")
