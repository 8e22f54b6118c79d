"""Moves a batch of matrices towards the nearest orthogonal ones."""

import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Coefficients = tuple[float, ...]
# Amsel et al., arXiv 2505.16932. The last is the classical step, and is repeated.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CLASSICAL, _SAFETY = (1.875, -1.25, 0.375), 1.01
# Steps on the Gram matrix multiply its rounding errors by the square of their growth. Past this, it is made
# anew. In bf16, even a run of two steps loses accuracy on a matrix with a few large rows.
_MOST_GROWTH = {torch.float32: 500, torch.float16: 45, torch.bfloat16: 0}
_PANEL = 192
_LEAST_IN_BF16 = 128  # Below this side, a bf16 product's fixed cost outweighs its speed.


def polar_express(steps: int) -> list[Coefficients]:
    """Scaled so that a rounding error cannot carry a singular value past the interval that they are
    made for."""
    safe: list[Coefficients] = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS]
    return (safe + [_CLASSICAL] * steps)[:steps]


def _symmetric(onto: Tensor | None, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """`baddbmm`, for a result that is symmetric. A CPU works out only the panels on and below the
    diagonal."""
    if (size := left.shape[1]) <= 2 * _PANEL or not left.is_cpu:
        return left @ right if onto is None else onto.baddbmm(left, right, beta=beta, alpha=alpha)
    results = left.new_empty(len(left), size, size)
    for index, result in enumerate(results):  # One by one: `baddbmm` would copy each strided panel.
        for start in range(0, size, _PANEL):
            end = start + _PANEL
            panel, pair = result[start:, start:end], (left[index, start:], right[index, :, start:end])
            if onto is None:
                torch.mm(*pair, out=panel)
            else:
                torch.addmm(onto[index, start:, start:end], *pair, beta=beta, alpha=alpha, out=panel)
            result[start:end, end:] = panel[_PANEL:].T
    return results


def _runs(steps: Sequence[Coefficients], most_growth: float) -> Iterator[Sequence[Coefficients]]:
    start, growth = 0, 1.0
    for index, (a, *_) in enumerate(steps):
        if (growth := growth * abs(a)) > most_growth and index > start:
            yield steps[start:index]
            start, growth = index, abs(a)
    if steps:
        yield steps[start:]


def iterate(x: Tensor, steps: Sequence[Coefficients], uses_gram: bool, gain: float = 1) -> Tensor:
    """x <- (a + b * G + c * G**2) x for each (a, b, c), with G = x x^T, or from the right if x is tall.

    With `uses_gram`, a run of steps works on G alone, and gathers its factors as `scale + factor`.
    The last product also multiplies by `gain`, which saves a pass and a rounding.
    """
    is_tall = x.shape[1] > x.shape[2]
    runs = list(_runs(steps, _MOST_GROWTH[x.dtype] if uses_gram else 0))
    for number, run in enumerate(runs, 1):
        gram = _symmetric(None, x.mT, x) if is_tall else _symmetric(None, x, x.mT)
        scale, factor = 1.0, gram
        for index, (a, b, c) in enumerate(run):
            z = _symmetric(gram, gram, gram, b, c)
            factor = _symmetric(factor, z, factor, a).add_(z, alpha=scale) if index else z
            scale *= a
            if index < len(run) - 1:
                half = _symmetric(gram, z, gram, a)
                gram = _symmetric(half, half, z, a)
        alpha = gain if number == len(runs) else 1
        x = x.baddbmm(*((x, factor) if is_tall else (factor, x)), beta=alpha * scale, alpha=alpha)
    return x


def has_bf16_products() -> bool:
    """Whether torch multiplies bf16 with the CPU's own dot products. Without them, fp32 is faster."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    return bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not limit.endswith(("SSE41", "AVX", "AVX2", "CORE", "VNNI", "VNNI_2"))
    )


def orthogonalised(batch: Tensor, steps: Sequence[Coefficients], eps: float, gain: float) -> Tensor:
    """`gain` times the result, in the precision that the device multiplies fastest. May overwrite `batch`."""
    short, long = sorted(batch.shape[1:])
    uses_gram = long > 1.5 * short
    in_bf16 = batch.is_cpu and short >= _LEAST_IN_BF16 and has_bf16_products()
    x = batch.bfloat16() if in_bf16 else batch.float()
    # By rows: the same on any number of threads.
    norms = x.norm(dim=2, dtype=torch.float32).norm(dim=1).clamp(min=eps)
    if in_bf16:
        for matrix, norm in zip(x, norms, strict=True):  # A scalar divides without a copy in fp32.
            matrix.div_(norm)
    else:
        x.div_(norms[:, None, None])
    if not x.is_cpu:  # The Gram matrix needs fp16's precision.
        x = x.half() if uses_gram else x.bfloat16()
    return iterate(x, steps, uses_gram, gain) if steps else x.mul_(gain)
