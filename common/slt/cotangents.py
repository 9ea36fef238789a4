"""Vectors at the final hidden states, whose mean outer product is the loss's Hessian there.

At a position with weight c in the loss and next-token distribution p, that Hessian is

    F = c sum_t p_t (u_t - u) (u_t - u)^T,

u_t being the gradient of token t's logit, and u its mean under p.
"""

from collections import Counter
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.edits import Run
from ..engine.model import Engine
from .sgld import generator, normal
from .texts import Texts, slices

Vectors = Float[Tensor, "probe answer d"]
Cotangents = Callable[[Engine, Texts, Run, int, int], Vectors]

_TOKENS = 256  # that stand for the vocabulary
_EXACT_SHARE = 0.75  # of the probes


def gaussian(engine: Engine, texts: Texts, run: Run, n_probes: int, seed: int) -> Vectors:
    """Independent draws from N(0, F), of which the spectrum's estimators know the noise."""
    weights, streams = _weights(engine, texts, run), _streams(engine, run, seed)
    found = run.hidden.new_empty(n_probes, *run.hidden.shape[1:])
    for rows, part in slices(engine, run):
        hidden = part.hidden.clone().requires_grad_()
        logits = engine.logits(part, hidden)[0]
        p = logits.detach().softmax(-1)
        root = (p * weights[rows, None]).sqrt()
        for count in range(n_probes):
            z = root * torch.stack([normal(p.shape[1:], 1, stream) for stream in streams[rows]])
            v = z - p * z.sum(-1, keepdim=True)
            found[count, rows] = torch.autograd.grad(logits, hidden, v, retain_graph=True)[0][0]
    return found


def principal(engine: Engine, texts: Texts, run: Run, n_probes: int, seed: int) -> Vectors:
    """F's leading eigenvectors, then random mixtures of the rest.

    They model a prompt's loss about as well as four times as many Gaussian draws.
    """
    weights, streams, found = _weights(engine, texts, run), _streams(engine, run, seed), []
    n_exact = int(_EXACT_SHARE * n_probes)
    for rows, part in slices(engine, run):
        distributions = engine.logits(part, part.hidden)[0].softmax(-1)
        for hidden, p, stream in zip(part.hidden[0], distributions, streams[rows]):
            root = _root(engine, hidden, p, stream)
            axes = torch.linalg.eigh((root @ root.T).double()).eigenvectors.flip(1).T.float() @ root
            # Every probe has a sign, as the rows of one prompt or group are added up.
            mixtures = normal((n_probes, len(axes)), 1, stream).sign()
            mixtures[:n_exact] *= torch.eye(n_exact, len(axes), device=engine.device)
            mixtures[n_exact:, :n_exact] = 0
            mixtures[n_exact:] /= (n_probes - n_exact) ** 0.5
            found.append(mixtures @ axes)
    return torch.stack(found, dim=1) * (n_probes * weights[:, None]).sqrt()


def _root(
    engine: Engine, hidden: Float[Tensor, "d"], p: Float[Tensor, "vocab"], stream: torch.Generator
) -> Float[Tensor, "token d"]:
    """R with R^T R near F / c, from the likely tokens and a priority sample of the others."""
    priority = p / (1 - torch.rand(p.shape, generator=stream, device=p.device))
    best = priority.topk(min(_TOKENS + 1, len(p)))
    tokens = best.indices[:_TOKENS]
    shares = p[tokens].clamp(min=best.values[_TOKENS:].sum())
    copies = hidden.repeat(1, len(tokens), 1).requires_grad_()
    (slopes,) = torch.autograd.grad(engine.logits_of(copies, tokens[:, None]).sum(), copies)[0]
    return shares.sqrt()[:, None] * (slopes - shares @ slopes / shares.sum())


def _weights(engine: Engine, texts: Texts, run: Run) -> Float[Tensor, "answer"]:
    return texts.weights(engine, run) / len(texts.sequences)


def _streams(engine: Engine, run: Run, seed: int) -> list[torch.Generator]:
    """A row's random numbers follow from its text and its place there, whatever the pack holds."""
    streams, earlier = [], Counter[int]()
    for owner in run.pack.owner_of.tolist():
        place = [earlier[owner]] if earlier[owner] else []
        streams.append(generator(engine.device, seed, "probe", run.pack.members[owner], *place))
        earlier[owner] += 1
    return streams
