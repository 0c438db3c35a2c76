"""MaxExp's soft projector P = I - (I - Sigma)^eta of a set of embeddings, without any D x D matrix.

With the set as the rows of F, scaled so that Sigma = F'F, and K = FF', P = F'gF for g = sum_{k < eta} (I - K)^k.
g is positive definite, so with g = LL' the factor A = L'F gives P = A'A. A subspace here is that A.
"""

import torch
from torch import Tensor

_NU = 1e-5  # added to the trace


def subspace(embeddings: Tensor, eta: int) -> Tensor:
    """[..., members, D] -> [..., members, D]. The mean is kept: it carries the class."""
    rows = embeddings / (embeddings.square().mean(-2, keepdim=True).sum(-1, keepdim=True) + _NU).sqrt()
    rows = rows / embeddings.shape[-2] ** 0.5
    identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
    rest = identity - rows @ rows.mT
    g = identity.expand_as(rest)
    for _ in range(eta - 1):
        g = identity + rest @ g
    return torch.linalg.cholesky(g).mT @ rows


def inner(first: Tensor, second: Tensor) -> Tensor:
    """<P, P'> for each pair of subspaces."""
    return (first @ second.mT).square().sum((-2, -1))


def inner_with_each(subspaces: Tensor, others: Tensor) -> Tensor:
    """[N, members, D] and [K, members', D] -> [N, K]."""
    return torch.einsum("nid,kjd->nkij", subspaces, others).square().sum((-2, -1))


def distance(first: Tensor, second: Tensor) -> Tensor:
    """|P - P'|^2, Eq. 20 of the supplement."""
    return inner(first, first) + inner(second, second) - 2 * inner(first, second)
