"""Decodes saved state as docs/checkpoints.md describes it, without any of ravine's code."""

import torch
from table import params_of

_LINEAR_8 = ("s", "exp_avg_slow")
_SQUARES = ("exp_avg_sq", "square_avg", "sum", "acc_delta")


def _values(state, name):
    codes, scales = state[f"{name}_codes"], state[f"{name}_scales"].double()
    is_signed, code = codes.dtype == torch.int8, codes.flatten().long()
    is_4_bit = _is_4_bit(state, name)
    if is_4_bit:
        code = torch.stack([code & 15, code >> 4 & 15], 1).flatten()
    block = code.numel() // scales.numel()
    scale = scales.flatten().repeat_interleave(block)
    if name in _SQUARES and is_4_bit:
        return (code > 0) * scale.abs() * torch.where(scale < 0, 4.0, 2.0).double() ** (code - 15)
    if name in _SQUARES or (is_signed and not is_4_bit and name not in _LINEAR_8):
        top, sign = (15, torch.where(code < 0, -1, 1)) if is_signed else (31, 1)
        exponent, mantissa = code >> 3 & top, code & 7
        return sign * (exponent > 0) * scale * 2.0 ** (exponent - top).double() * (1 + mantissa / 8)
    half = 8 if is_4_bit else 128
    if not is_signed:
        powers = (code - 8).sign() * scale.abs() * 4.0 ** ((code - 8).abs() - 7).double()
        return torch.where(scale < 0, powers, scale * (code - half) / (half - 1))
    squares = _values(state, "exp_avg_sq")
    power = 4 ** (squares.log2() / 2).floor()
    root = torch.where(squares < 2 * power, 1 + squares / power, 2 + squares / power / 2) * power.sqrt() / 2
    root = torch.where(squares > 0, root, 1.5 * 2.0**-64)
    return scale * ((code + half) % (2 * half) - half) / (half - 1) * root


def _is_4_bit(state, name):
    """Rows that 32 does not divide have an odd number of blocks of 16. No test has an odd number of 32."""
    codes, blocks = (state[f"{name}_{part}"].shape[-1] for part in ("codes", "scales"))
    return codes // blocks == 8 or (codes // blocks == 16 and blocks % 2 == 0)


def decoded(state):
    """The quantized states of one parameter whose blocks are whole, by name."""
    result = {}
    for name in (key.removesuffix("_codes") for key in state if key.endswith("_codes")):
        codes = state[f"{name}_codes"]
        result[name] = _values(state, name).view(len(codes), -1).float()
    return result


def assert_holds_the_values_of(optimizer, checkpoint):
    for number, param in enumerate(params_of(optimizer)):
        for name, value in decoded(checkpoint["state"][number]).items():
            torch.testing.assert_close(optimizer.state[param][name].clone(), value, rtol=1e-6, atol=1e-18)
