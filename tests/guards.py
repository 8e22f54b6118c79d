"""Kernels write through raw pointers, so these runs surround every tensor with guard cells."""

import math

import torch
from table import assert_equal, assert_follows, gradient, weights

GUARD = 77


class Result(list):
    """Weights. Kernels with narrower operands than fp32 fuse products, which moves the odd rounding."""

    is_all_fp32 = False


def guarded(tensor, buffers, layout="contiguous"):
    """A copy that lies inside a buffer of guard cells; unaligned, unless the layout is "aligned"."""
    spacing, padding = 2 if layout == "spaced" else 1, 64 if layout == "aligned" else 67
    buffer = torch.full(
        (spacing * tensor.numel() + 2 * padding,), GUARD, dtype=tensor.dtype, device=tensor.device
    )
    inner = buffer[padding : len(buffer) - padding : spacing]
    if layout == "transposed":
        view = inner.view(tensor.shape[::-1]).permute(list(range(tensor.ndim))[::-1])
    elif layout == "channels_last" and tensor.ndim > 2:
        view = inner.view(tensor.movedim(1, -1).shape).movedim(-1, 1)
    else:
        view = inner.view(tensor.shape)
    buffers.append((buffer, inner))
    return view.copy_(tensor.detach())


def guarded_run(
    rule,
    shapes,
    dtype,
    layouts=("contiguous", "contiguous"),
    *,
    device="cpu",
    steps=3,
    expects=None,
    **options,
):
    """The weights after some steps, on the CPU. Fails if a guard cell has changed."""
    buffers, state_layout = [], "aligned" if layouts[0] == "aligned" else "contiguous"
    params = [torch.nn.Parameter(guarded(w.to(device), buffers, layouts[0])) for w in weights(shapes, dtype)]
    pointers = [param.data_ptr() for param in params]
    optimizer = rule.build(params, **options)
    optimizer.init_state()
    for state in optimizer.state.values():
        state |= {
            k: guarded(v, buffers, state_layout)
            for k, v in state.items()
            if torch.is_tensor(v) and v.is_contiguous()
        }
    for step in range(steps):
        for index, param in enumerate(params):
            param.grad = guarded(gradient(param.shape, step, index).to(device, dtype), buffers, layouts[1])
        optimizer.step()
    assert not expects or optimizer.active_backends() == (expects,)
    assert [param.data_ptr() for param in params] == pointers
    result = Result(param.detach().to("cpu", copy=True) for param in params)
    result.is_all_fp32 = dtype is torch.float32 and options.get("state_format", "fp32") in ("auto", "fp32")
    for buffer, inner in buffers:
        inner.fill_(GUARD)
        assert (buffer == GUARD).all()
    return result


def assert_same(rule, actual, expected, shapes, dtype):
    is_exact = actual.is_all_fp32 and not (rule.takes_sums or rule.uses_torch_code)
    if is_exact or not sum(map(math.prod, shapes)):
        assert_equal(actual, expected)
    elif not all(map(torch.equal, actual, expected)):
        # Torch code spreads one such rounding over the whole matrix.
        tolerance = 2e-2 if rule.uses_torch_code else 1e-4
        assert_follows(actual, expected, weights(shapes, dtype), tolerance, flips=5e-3)
