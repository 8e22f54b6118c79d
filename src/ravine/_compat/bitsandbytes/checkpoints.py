"""bitsandbytes: numbered states, each fp32 or 8-bit codes with a code book and a scale a block.

Nothing in its checkpoints names the rule, so that is told from `betas` and `eps`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ravine._optimizer.reference import ADAM_OPTIONS, FEATURES, NESTING_KEYS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict

KEYS = "qmap1 qmap2 absmax1 absmax2"
_BLOCKS = (256, 2048)  # since 0.44, and before
_SMALLEST_QUANTIZED = 4096
_ONE_STATE = {"Lion": "exp_avg", "SGD": "momentum_buffer", "Adagrad": "sum", "RMSprop": "square_avg"}


def _decoded(codes: Tensor, book: Tensor | None, scales: Tensor | None) -> Tensor:
    if book is None and codes.is_floating_point():
        return codes
    count = codes.numel()
    block = next((b for b in _BLOCKS if scales is not None and scales.shape == (-(-count // b),)), 0)
    if book is None or scales is None or not block:
        raise ValueError(
            f"8-bit state of shape {tuple(codes.shape)} needs its qmap, and an absmax for each block of "
            f"{_BLOCKS[0]} or {_BLOCKS[1]} codes. Use the checkpoint as bitsandbytes saved it."
        )
    values = book.to(codes.device, torch.float32).index_select(0, codes.flatten().int())
    scales, whole = scales.to(codes.device), count // block
    values[: whole * block].view(whole, block).mul_(scales[:whole, None])
    values[whole * block :].mul_(scales[-1])
    return values.view(codes.shape)


def _code_book(signed: bool) -> Tensor:
    """Its dynamic map: seven decades, each with twice as many evenly spaced values as the one below."""
    values = [torch.tensor([0.0, 1.0])]
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1)
        middles = (edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade - 6)
        values += [middles, -middles] if signed else [middles]
    return torch.cat(values).sort().values


def _written(number: int, values: Tensor, param: Tensor, group: Group) -> StateDict:
    """As codes where both we and bitsandbytes would quantize. Its fp32 state stays fp32 for good."""
    is_stacked = values.ndim > param.ndim  # AdEMAMix, whose short last block its kernels disagree about
    is_quantized = group["state_format"] in ("8bit", "4bit") and param.numel() >= _SMALLEST_QUANTIZED
    if not is_quantized or (len(group["betas"]) == 3 and param.numel() % _BLOCKS[0]):
        return {f"state{number}": values.float().contiguous()}
    book, flat = _code_book(signed=number == 1).to(values.device), values.float().flatten()
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % _BLOCKS[0])).view(-1, _BLOCKS[0])
    scales = blocks.abs().amax(1)
    codes = torch.bucketize(
        (blocks / scales[:, None]).nan_to_num(0), (book[:-1] + book[1:]) / 2, out_int32=True
    )
    return {
        f"state{number}": codes.flatten()[: len(flat)].to(torch.uint8).view(values.shape),
        f"qmap{number}": book,
        f"absmax{number}": scales.view(2, -1) if is_stacked else scales,
    }


def _state(saved: StateDict, number: int) -> Tensor:
    return _decoded(saved[f"state{number}"], saved.get(f"qmap{number}"), saved.get(f"absmax{number}"))


class OneState(Reference):
    """The states of Lion, SGD, Adagrad and RMSprop look alike."""

    def matches(self, groups: Sequence[Group]) -> bool:
        (first, second, *_), eps = groups[0]["betas"], groups[0]["eps"]
        if eps:
            return self.rules == ("RMSprop" if first else "Adagrad")
        # SGD's betas are its momentum and its dampening.
        return self.rules == ("Lion" if second >= 0.5 else "SGD")

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        # Its RMSprop saves a momentum and its SGD a dampening, and neither applies it.
        if self.rules == "RMSprop":
            return {"alpha": saved["betas"][0], "momentum": 0.0, "centered": False, "maximize": False}
        return {"momentum": saved["betas"][0], "dampening": 0.0} if self.rules == "SGD" else {}

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        return {"step": saved["step"], _ONE_STATE[self.rules]: _state(saved, 1)}

    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        return {"eps": 0.0}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        return {"step": state["step"], **_written(1, state["exp_avg"], param, group)}


class BnbAdam(Reference):
    def matches(self, groups: Sequence[Group]) -> bool:
        return len(groups[0]["betas"]) == 2

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        return {"step": saved["step"], "exp_avg": _state(saved, 1), "exp_avg_sq": _state(saved, 2)}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        moments = _written(1, state["exp_avg"], param, group) | _written(2, state["exp_avg_sq"], param, group)
        return {"step": state["step"], **moments}


def _momenta_scales(saved: StateDict, count: int) -> Sequence[Tensor | None]:
    """The CUDA kernel starts the slow momentum's scales at `count // 256`: with a short last block, that
    is one place before the CPU's. They are zero for the same blocks as the squares' scales, which tells."""
    if "absmax1" not in saved or "absmax2" not in saved:
        return None, None
    flat, is_zero = saved["absmax1"].flatten(), saved["absmax2"] == 0
    blocks = len(is_zero)
    starts = (blocks, count // _BLOCKS[0]) if len(flat) == 2 * blocks == 2 * -(-count // _BLOCKS[0]) else ()
    places = (flat[start : start + blocks] for start in starts)
    return flat[:blocks], min(places, key=lambda slow: int(((slow == 0) != is_zero).sum()), default=None)


class BnbAdEMAMix(Reference):
    """Both momenta are stacked in `state1`."""

    def matches(self, groups: Sequence[Group]) -> bool:
        return len(groups[0]["betas"]) == 3

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        return {name: saved[name] or None for name in ("t_alpha", "t_beta3")}

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        if (shape := tuple(saved["state1"].shape)) != (2, *param.shape):
            raise ValueError(
                f"The state 'state1' has shape {shape}, not two momenta for a parameter of shape "
                f"{tuple(param.shape)}. Use this model's checkpoint."
            )
        fast, slow = (
            _decoded(codes, saved.get("qmap1"), scales)
            for codes, scales in zip(saved["state1"], _momenta_scales(saved, param.numel()), strict=True)
        )
        return {"step": saved["step"], "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": _state(saved, 2)}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        momenta = torch.stack([state["exp_avg"], state["exp_avg_slow"]])
        if self.is_exported:  # The plain export has the 32-bit layout.
            return {"step": state["step"], "state1": momenta, "state2": state["exp_avg_sq"]}
        moments = _written(1, momenta, param, group) | _written(2, state["exp_avg_sq"], param, group)
        return {"step": state["step"], **moments}


_BNB = OneState("", options=ADAM_OPTIONS, state=KEYS, marks="state1", is_exported=False)
_BNB_ADAM = BnbAdam(
    "bitsandbytes' Adam or AdamW",
    rules="AdamW Adam",
    options=ADAM_OPTIONS,
    implied={"decoupled_weight_decay": True, "amsgrad": False, "maximize": False},
    inert={"alpha": 0.0, "t_alpha": None, "t_beta3": None},
    state=KEYS,
    marks="state1 state2",
    is_exported=False,
    is_wide=True,
)
_BNB_ADEMAMIX = BnbAdEMAMix(
    "bitsandbytes' AdEMAMix",
    rules="AdEMAMix",
    options=f"{ADAM_OPTIONS} alpha t_alpha t_beta3",
    state=KEYS,
    marks="state1 state2",
    is_wide=True,
)
_IN_8_BITS = "bitsandbytes.optim.{}8bit"
_PLAIN_ADAGRAD = {"lr_decay": 0, "initial_accumulator_value": 0, "maximize": False}
REFERENCES = [
    replace(_BNB_ADAM, path=_IN_8_BITS.format("AdamW")),
    _BNB_ADEMAMIX,
    replace(_BNB_ADEMAMIX, path=_IN_8_BITS.format("AdEMAMix"), is_exported=False),
    replace(_BNB, name="bitsandbytes' Lion", path=_IN_8_BITS.format("Lion"), rules="Lion", is_wide=True),
    replace(_BNB, name="bitsandbytes' SGD", rules="SGD", implied={"nesterov": False, "maximize": False}),
    replace(_BNB, name="bitsandbytes' Adagrad", rules="Adagrad", implied=_PLAIN_ADAGRAD),
    replace(_BNB, name="bitsandbytes' RMSprop", rules="RMSprop"),
]
NESTING_KEYS.append("__bnb_optimizer_quant_state__")  # since 0.49.2
FEATURES.update(
    unorm_vec="the cap on the update's norm of its LAMB and LARS, which are other rules",
    gnorm_vec="percentile_clipping",
    max1="block_wise=False",
)
