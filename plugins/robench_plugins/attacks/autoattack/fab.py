"""Targeted FAB (Croce and Hein, 2020): step to the linearised decision boundary, staying near the original."""

import torch
from torch import Tensor

from robench.search import Batch, Budget, Found, Objective, Queries, Seeds, State, per_sample, search
from robench_plugins.attacks.autoattack.targets import lead, likeliest_wrong_classes

STEPS = 100
_ALPHA_MAX = 0.1  # the strongest pull toward the original's projection
_ETA = 1.05  # overshoot
_BETA = 0.9  # how much of a fooling perturbation is kept
_NEWTON_STEPS = 6


def fab_targeted(objective: Objective, batch: Batch, budget: Budget, seeds: Seeds) -> Found:
    targets = likeliest_wrong_classes(objective, batch)

    def start(s: State, seeds: Seeds) -> State:
        return {"x": s["origin"], "target": targets[s["sample"], s["attempt"]]}

    def step(s: State, ask: Queries) -> State:
        x, origin = s["x"], s["origin"]
        f, w = ask.gradient(x, lambda logits: lead(logits, s["target"], s["labels"]))
        # The boundary is taken to be the plane f + w . (point - x) = 0.
        d = to_plane(x, w, f, budget.norm)
        d_origin = to_plane(origin, w, f + (w * (origin - x)).flatten(1).sum(1), budget.norm)
        near, far = budget.size(d).clamp(min=1e-8), budget.size(d_origin).clamp(min=1e-8)
        alpha = per_sample((near / (near + far)).clamp(max=_ALPHA_MAX), x)
        x = torch.lerp(x.add(d, alpha=_ETA), origin.add(d_origin, alpha=_ETA), alpha).clamp(0, 1)
        back = (ask.margin(x) > 0).to(x.dtype) * (1 - _BETA)
        return {"x": torch.lerp(x, origin, per_sample(back, x))}

    return search(
        objective,
        batch,
        budget,
        seeds,
        start=start,
        step=step,
        steps=STEPS,
        attempts=targets.shape[1],
        leaves_budget=True,
        name="fab-t",
    )


def to_plane(x: Tensor, w: Tensor, f: Tensor, norm: str) -> Tensor:
    """The smallest d with f + w . d = 0 and x + d in [0, 1], or else the d that comes closest.

    Each pixel moves the helpful way until it meets the edge of the range, at speed 1 for L-infinity and |w|
    for L2. The progress after a time t, sum |w| min(speed t, room), is concave and piecewise linear. So
    Newton's method, from 0, finds t from below in a few steps, with no sort.
    """
    shape, x, w, f = x.shape, x.flatten(1), w.flatten(1), f[:, None]
    tiny = torch.finfo(x.dtype).tiny
    weight = w.abs()
    scale = weight.amax(1, keepdim=True).clamp(min=tiny)  # so that no scale of the logits under- or overflows
    weight, gap = weight / scale, f.abs() / scale
    way = w.sign() * -f.sign()
    room = (0.5 - x) * way + 0.5  # 1 - x going up, x going down
    # In these terms the progress is sum rate * min(t, arrival).
    rate, arrival = (weight, room) if norm == "linf" else (weight * weight, room / weight.clamp(min=1e-12))

    t = torch.zeros_like(gap)
    for _ in range(_NEWTON_STEPS):
        progress = torch.linalg.vecdot(rate, torch.minimum(arrival, t))[:, None]
        slope = torch.linalg.vecdot(rate, (arrival - t).relu_().sign_())[:, None]
        t = (t + (gap - progress) / slope.clamp(min=tiny)).clamp(0, 1e12)
    moved = torch.minimum(arrival, t)
    return (way * (moved if norm == "linf" else moved * weight)).view(shape)
