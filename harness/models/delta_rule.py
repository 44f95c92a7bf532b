"""The gated delta rule (Yang, Kautz and Hatamizadeh, arXiv 2412.06464), a token at a time or in chunks.

Each head has a memory `S` [key_dim, value_dim]. A token decays it, corrects what it holds for the token's key, and
reads it with the token's query:

    S = exp(log_decay) * S
    S = S + outer(key, strength * (value - key @ S))
    output = query @ S
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import harness_kernels as kernels

CHUNK = 64

Memory = Float[Array, "sequences heads group key_dim value_dim"]
Outputs = Float[Array, "sequences t heads group value_dim"]


class Tokens(NamedTuple):
    """The rule's inputs. A group of value heads shares queries and keys. A token of zeros changes nothing."""

    queries: jax.Array  # [sequences, t, heads, 1, key_dim]
    keys: jax.Array
    values: jax.Array  # [sequences, t, heads, group, value_dim]
    log_decays: jax.Array  # [sequences, t, heads, group, 1]
    strengths: jax.Array


def run(tokens: Tokens, memory: Memory) -> tuple[Outputs, Memory]:
    """Returns the tokens' outputs, and the memory after them."""
    if tokens.keys.shape[1] == 1:
        return _step(Tokens(*(part[:, 0] for part in tokens)), memory)
    with jax.default_matmul_precision("highest"):
        return _in_chunks(tokens, memory)


def _step(token: Tokens, memory: Memory) -> tuple[Outputs, Memory]:
    memory *= jnp.exp(token.log_decays)[..., None]
    correction = token.strengths * (token.values - (token.keys[..., None] * memory).sum(-2))
    memory += token.keys[..., None] * correction[..., None, :]
    return (token.queries[..., None] * memory).sum(-2)[:, None], memory


def _solved(coupling: jax.Array, sides: jax.Array) -> jax.Array:
    """Solves a batch of lower triangular systems with unit diagonals.

    A CPU takes them one by one. jaxlib hands a batch to XLA's thread pool and blocks one of its threads meanwhile, so
    as many batches at once as the pool has threads wait for ever.
    """
    solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True, unit_diagonal=True)
    if kernels.uses_pallas():
        return solve(coupling, sides)
    systems = [part.reshape(-1, *part.shape[-2:]) for part in (coupling, sides)]
    return jax.lax.map(lambda system: solve(*system), systems).reshape(sides.shape)


def _in_chunks(tokens: Tokens, memory: Memory) -> tuple[Outputs, Memory]:
    """Runs the rule with matmuls within each chunk of tokens, and a scan only from chunk to chunk.

    A token's correction depends linearly on the chunk's first memory and on the corrections before it, so one
    triangular system gives all of a chunk's corrections (arXiv 2406.06484).
    """
    sequences, t = tokens.keys.shape[:2]
    size = min(CHUNK, t)

    def by_chunk(part: jax.Array) -> jax.Array:
        """Returns [chunks, sequences, heads, group, size, channels]."""
        padded = jnp.pad(part, [(0, 0), (0, -t % size), (0, 0), (0, 0), (0, 0)])
        return padded.reshape(sequences, -1, size, *part.shape[2:]).transpose(1, 0, 3, 4, 2, 5)

    queries, keys, values, log_decays, strengths = map(by_chunk, tokens)
    since_start = jnp.cumsum(log_decays, axis=-2)
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), since_start - since_start.mT, -jnp.inf))
    coupling = jnp.tril(strengths * between * (keys @ keys.mT), -1)
    sides = strengths * jnp.concatenate([values, keys * jnp.exp(since_start)], axis=-1)
    from_values, from_memory = jnp.split(_solved(coupling, sides), [values.shape[-1]], axis=-1)
    scores = between * (queries @ keys.mT)

    def through_chunk(memory: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        queries, keys, since_start, from_values, from_memory, scores = chunk
        corrections = from_values - from_memory @ memory
        outputs = (queries * jnp.exp(since_start)) @ memory + scores @ corrections
        whole = since_start[..., -1:, :]
        return memory * jnp.exp(whole) + (keys * jnp.exp(whole - since_start)).mT @ corrections, outputs

    memory, outputs = jax.lax.scan(
        through_chunk, memory, (queries, keys, since_start, from_values, from_memory, scores)
    )
    outputs = outputs.transpose(1, 0, 4, 2, 3, 5)
    return outputs.reshape(sequences, -1, *outputs.shape[3:])[:, :t], memory
