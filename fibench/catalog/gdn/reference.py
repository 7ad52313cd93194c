"""The gated delta rule in float32. States are [sequence, head, value, key]."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 64


class Tokens(NamedTuple):
    """Each is [..., head, dim], with the heads of the values, and a dim of 1 for the gates."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    strength: Tensor


class Chunk(NamedTuple):
    """The next tokens of all the sequences that have not ended."""

    sequences: Tensor
    rows: Tensor
    """[sequence, token]. Padding is -1."""


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float,
) -> Tokens:
    q, k = (x.float().repeat_interleave(v.shape[-2] // x.shape[-2], dim=-2) for x in (q, k))
    log_decay = -A_log.exp() * torch.nn.functional.softplus(a.float() + dt_bias)
    q = q * (scale or q.shape[-1] ** -0.5)
    return Tokens(q, k, v.float(), log_decay[..., None], b.float().sigmoid()[..., None])


def steps(tokens: Tokens, state: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The output and the state after each token of a [sequence, token, ...] batch."""
    for q, k, v, log_decay, strength in zip(*(part.unbind(1) for part in tokens), strict=True):
        state = state * log_decay.exp()[..., None]
        correction = strength * (v - (state * k[..., None, :]).sum(-1))
        state = state + correction[..., None] * k[..., None, :]
        yield (state * q[..., None, :]).sum(-1), state


def decode(v: Tensor, state: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    outputs, states = zip(*steps(tokens, state), strict=True)
    return torch.stack(outputs, dim=1).to(v.dtype), states[-1]


def verify_drafts(
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    intermediate_states_buffer: Tensor,
    tokens: Tokens,
) -> tuple[Tensor, Tensor]:
    outputs, states = zip(*steps(tokens, initial_state[initial_state_indices]), strict=True)
    intermediate_states_buffer[initial_state_indices] = torch.stack(states, dim=1)
    return torch.stack(outputs, dim=1).to(v.dtype), initial_state.clone()


def plan_chunks(cu_seqlens: Tensor) -> list[Chunk]:
    lengths, chunks = cu_seqlens.diff(), []
    for start in range(0, max(lengths.tolist(), default=0), CHUNK):
        sequences = (lengths > start).nonzero()
        rows = cu_seqlens[sequences] + start + torch.arange(CHUNK, device=lengths.device)
        chunks.append(Chunk(sequences[:, 0], rows.where(rows < cu_seqlens[sequences + 1], -1)))
    return chunks


def advance(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """All steps of a [sequence, head, token, ...] chunk at once.

    Each token's correction depends linearly on those before it: a triangular system.
    """
    q, k, v, log_decay, strength = tokens
    # Summed for each pair, as a difference of long sums would lose a slow decay after a fast one.
    between = log_decay.expand(-1, -1, -1, CHUNK).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()
    corrections = torch.linalg.solve_triangular(
        strength * between * (k @ k.mT),
        strength * (v - since_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    output = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    return output, since_start[:, :, -1:] * state + (corrections.mT * between[:, :, -1:]) @ k


def prefill(
    v: Tensor, state: Tensor, cu_seqlens: Tensor, tokens: Tokens, plan: list[Chunk]
) -> tuple[Tensor, Tensor]:
    # A last token of zeros neither decays the state nor writes to it.
    padded = [torch.nn.functional.pad(part, (0, 0, 0, 0, 0, 1)) for part in tokens]
    output = v.new_empty(len(v) + 1, *v.shape[1:])
    state = state * (cu_seqlens.diff() > 0)[:, None, None, None]
    for sequences, rows in plan:
        chunk = Tokens(*(part[rows].transpose(1, 2) for part in padded))
        read, state[sequences] = advance(chunk, state[sequences])
        output[rows] = read.transpose(1, 2).to(v.dtype)
    return output[:-1], state
