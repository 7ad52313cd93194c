"""A test of a sampler whose chance of failing a right one is bounded, for any number of draws.

Each tally counts the draws that fell in some set of tokens. By Hoeffding's inequality, n
independent draws with a mean chance p of doing so reach a share s with a chance of at most
exp(-n KL(s, p)).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fibench.catalog.hook_tools import Cost, Values, log_uniform, normal, uniform

# For one comparison. An evaluation makes fewer than 100.
FALSE_ALARM_RATE = 1e-8
# What float32 arithmetic may blur: two probabilities, a cumulative sum, and a token's chance.
TIE = 1e-5
TOP_P_ERROR = 1e-4
CHANCE_ERROR = 1e-5
QUANTILES = 16
SETS = (
    "the tokens tied at the cut",
    "the least likely token kept",
    *(f"the likeliest {n}/{QUANTILES} of the mass" for n in range(1, QUANTILES)),
    *(f"the first {n}/{QUANTILES} of the mass, by token id" for n in range(1, QUANTILES)),
)


class Tally(NamedTuple):
    """For each of several sets of tokens. The bounds are on the expected number of hits."""

    hits: Tensor
    draws: Tensor
    least: Tensor
    most: Tensor


def peaked_distributions(inputs: Values, generator: torch.Generator) -> Values:
    """Like a language model's: a few tokens hold most of the mass, so errors show in few draws."""
    probs = inputs["probs"]
    rows = len(probs)
    if (probs < 0).any():
        logits = normal(generator, *probs.shape) * (4 + 2 * uniform(generator, rows, 1))
        # A token that took nearly all would leave nothing to test.
        third = logits.topk(min(3, probs.shape[1])).values[:, -1:]
        probs = torch.where(logits > third, third + (logits - third).tanh(), logits).softmax(1)
    return {
        "probs": probs / probs.sum(1, keepdim=True),
        "top_k": log_uniform(generator, 2, 100, rows).clamp(max=probs.shape[1]),
        "top_p": 0.5 + 0.45 * uniform(generator, rows),
    }


def kept_counts(ranked: Tensor, top_k: int, top_p: float) -> tuple[int, int]:
    """How many of the likeliest tokens every right sampler keeps, and how many some may keep."""
    above = torch.searchsorted(-ranked, -ranked * (1 + TIE))
    as_likely = torch.searchsorted(-ranked, -ranked * (1 - TIE), right=True)
    mass = torch.nn.functional.pad(ranked.cumsum(0), (1, 0))
    top_k = top_k if 0 < top_k < len(ranked) else len(ranked)
    least_total, most_total = mass[top_k], mass[as_likely[top_k - 1]]
    surely = (as_likely <= top_k) & (mass[as_likely] - ranked < (top_p - TOP_P_ERROR) * least_total)
    maybe = (above < top_k) & (mass[above] <= (max(top_p, 0) + TOP_P_ERROR) * most_total)
    possible = ranked > 0
    return int((surely & possible).cumprod(0).sum()), int((maybe & possible).sum())


def quantile_sums(columns: Tensor) -> Tensor:
    """Running sums of [chance, hits] down the tokens, read where the chances pass each quantile."""
    sums = torch.nn.functional.pad(columns.cumsum(1), (1, 0))
    marks = torch.arange(1, QUANTILES, device=sums.device, dtype=sums.dtype) / QUANTILES
    return sums[:, torch.searchsorted(sums[0], marks).clamp(max=columns.shape[1])]


def tally_row(ranked: Tensor, tokens: Tensor, hits: Tensor, sure: int) -> Tally:
    """The `SETS`, then each token that is surely kept. The arguments list those that may be.

    Whichever tied tokens a sampler keeps, its draws among the sure ones follow one distribution.
    """
    columns = torch.stack([ranked[:sure] / ranked[:sure].sum(), hits[:sure]])
    chances, counts = torch.cat(
        [
            columns[:, -1:].sum(1, keepdim=True),
            quantile_sums(columns),
            quantile_sums(columns[:, tokens[:sure].argsort()]),
            columns,
        ],
        dim=1,
    )
    draws = columns[1].sum().expand_as(counts)
    total, tied_chance = hits.sum(), ranked[sure:].sum() / ranked.sum()
    tied = (hits[sure:].sum(), total, torch.zeros_like(total), tied_chance * total)
    untied = (counts, draws, chances * draws, chances * draws)
    return Tally(*(torch.cat([one[None], rest]) for one, rest in zip(tied, untied, strict=True)))


def surprise(tally: Tally) -> Tensor:
    """n KL(s, p), for the p within the bounds that is nearest to s."""
    draws = tally.draws.clamp(min=1)
    share = tally.hits / draws
    least, most = tally.least / draws - CHANCE_ERROR, tally.most / draws + CHANCE_ERROR
    chance = share.clamp(least, most).clamp(1e-300, 1 - 1e-15)
    return tally.draws * (
        share.xlogy(share / chance) + (1 - share).xlogy((1 - share) / (1 - chance))
    )


def improbable_set(
    tally: Tally, allowance: float, tokens: Sequence[int] | Tensor = ()
) -> str | None:
    score, worst = surprise(tally).max(0)
    # Each set can err on two sides, and all share the allowance.
    if score <= math.log(2 * len(tally.hits) / allowance):
        return None
    index = int(worst)
    name = SETS[index] if index < len(SETS) else f"token {int(tokens[index - len(SETS)])}"
    hits, draws, _, most = (float(column[index]) for column in tally)
    return f"{hits:.0f} of {draws:.0f} draws hit {name}, against {most:.1f} expected"


def implausible_draws(inputs: Values, outputs: Values) -> str | None:
    probs, samples = inputs["probs"], outputs["samples"]
    rows, vocabulary = probs.shape
    if ((samples < 0) | (samples >= vocabulary)).any():
        return f"samples: some lie outside the vocabulary of {vocabulary:,} tokens"
    top_k = inputs["top_k"].tolist() if "top_k" in inputs else [0] * rows
    top_p = inputs["top_p"].tolist() if "top_p" in inputs else [math.inf] * rows
    pooled = probs.new_zeros(len(Tally._fields), len(SETS), dtype=torch.float64)
    for row in range(rows):
        ranked, tokens = probs[row].double().sort(descending=True)
        hits = samples[:, row].bincount(minlength=vocabulary)[tokens].double()
        sure, allowed = kept_counts(ranked, top_k[row], top_p[row])
        for rank in (hits[allowed:].nonzero()[:1, 0] + allowed).tolist():
            return (
                f"samples[{row}]: token {int(tokens[rank])} was drawn. It ranks {rank + 1:,} in "
                f"probability, and the filters keep {allowed:,}"
            )
        tally = tally_row(ranked[:allowed], tokens[:allowed], hits[:allowed], sure)
        pooled += torch.stack(tally)[:, : len(SETS)]
        if fault := improbable_set(tally, FALSE_ALARM_RATE / 2 / rows, tokens):
            return f"samples[{row}]: {fault}"
    fault = improbable_set(Tally(*pooled), FALSE_ALARM_RATE / 2)
    return fault and f"samples, over all rows: {fault}"


def sampling_cost(inputs: Values) -> Cost:
    probs = inputs["probs"]
    return {"flops": probs.numel(), "bytes": probs.nbytes + 8 * len(probs)}
