"""From AdamW's settings to those of each target rule. studies/translate.py measures how well they do."""

import math
from typing import Any, NamedTuple

from ravine._advice.translation.source import EARLY_TRAVEL, LION_BOOST, Source

# Lion's clip stands this far under the usual gradient norm, so that it still bites late in a run.
CLIP_MARGIN = 10.0
# LAMB's trust ratio stays within this factor of the typical one.
TRUST_RANGE = 2.0


class Setting(NamedTuple):
    value: Any
    reason: str


Settings = dict[str, Setting]


def rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _adam_betas(source: Source) -> Setting:
    if source.betas == tuple(source.values.get("betas", ()))[:2]:
        return Setting(source.betas, "unchanged: they mean the same in both rules")
    return Setting(source.betas, "Adam's usual averages")


def _adam_eps(source: Source) -> float:
    return float(source.values.get("eps") or 1e-8) if source.family == "adam" else 1e-8


def _adamw(source: Source, lr: float, origin: str) -> Settings:
    return {"lr": Setting(rounded(lr), origin), "betas": _adam_betas(source)}


def _lion(source: Source, lr: float, origin: str) -> Settings:
    factor, beta, norm = source.lion_factor, source.betas[0], source.measured.gradient_norm
    how = "measured" if source.measured.update_rms else "expected"
    sizes = f"Lion's update has size 1 and AdamW's {source.update_rms:.2g} ({how})"
    boost = f"Lion does best with steps {LION_BOOST:g} times AdamW's"
    momentum = f"momentum as short as AdamW's {beta:g}; with Lion's usual 0.99, old gradients steer for long"
    caution = "skips a weight while its momentum opposes the gradient, so that Lion does not overshoot"
    clip = (norm or source.values.get("max_grad_norm") or 1.0) / CLIP_MARGIN
    basis = f"the measured gradient norm {norm:.2g}" if norm else f"a clip of {clip * CLIP_MARGIN:g}"
    clipping = f"a tenth of {basis}, so that no large gradient outweighs those after it"
    return {
        "lr": Setting(rounded(lr * factor), f"{origin} x {factor:.2g}: {sizes}, and {boost}"),
        "betas": Setting((round(beta**2, 4), beta), momentum),
        "caution": Setting(True, caution),
        "max_grad_norm": Setting(rounded(clip), clipping),
    }


def _lamb(source: Source, lr: float, origin: str) -> Settings:
    weight_rms, how = source.weight_rms, "measured" if source.measured.weight_rms else "assumed"
    if not source.measured.has_run:
        weight_rms = math.hypot(weight_rms, EARLY_TRAVEL * lr)
        how += ", with early growth"
    ratio = weight_rms / source.update_rms
    sizes = f"the weights' RMS {weight_rms:.2g} ({how}) over the update's {source.update_rms:.2g}"
    lowest, highest = rounded(ratio / TRUST_RANGE), rounded(ratio * TRUST_RANGE)
    return {
        "lr": Setting(rounded(lr / ratio), f"{origin} / a trust ratio of {ratio:.2g}: {sizes}"),
        "betas": _adam_betas(source),
        "eps": Setting(_adam_eps(source), "Adam's; LAMB's usual 1e-6 would damp small gradients"),
        "min_trust_ratio": Setting(lowest, "half the typical ratio, or tensors that start at 0 hardly move"),
        "max_trust_ratio": Setting(
            highest, "twice the typical ratio, or norm gains take far too large steps"
        ),
    }


def _adafactor(source: Source, lr: float, origin: str) -> Settings:
    settings = {
        "lr": Setting(rounded(lr), f"{origin}; without momentum each step is larger, but they add up alike"),
        "relative_step": Setting(False, "so that your lr and schedule apply"),
        "scale_parameter": Setting(False, "so that lr is a step size, not a share of the weights"),
    }
    if source.family == "adafactor" and source.values.get("beta1") is not None:
        settings["beta1"] = Setting(source.values["beta1"], "unchanged")
    return settings


def _prodigy(source: Source, lr: float, origin: str) -> Settings:
    search = "the search starts there and only rises, so lower it if in doubt"
    return {
        "lr": Setting(1.0, "a multiplier of the step size that Prodigy finds"),
        "d0": Setting(rounded(lr), f"{origin}; {search}"),
        "betas": _adam_betas(source),
        "use_bias_correction": Setting(True, "so that the step size means what AdamW's lr does"),
        "safeguard_warmup": Setting(True, "so that warm-up does not inflate the step size"),
    }


def _muon(source: Source, lr: float, origin: str) -> Settings:
    return {
        "lr": Setting(rounded(lr), f"{origin}, for the matrices and for the tensors that stay with AdamW"),
        "adjust_lr_fn": Setting("match_rms_adamw", "scales each matrix's update to the size of AdamW's"),
    }


def with_projection(source: Source, lr: float, origin: str) -> Settings:
    scale = Setting(1.0, "so that the projected matrices take AdamW's lr too; raise it at a low rank")
    eps = Setting(_adam_eps(source), "Adam's; this rule's usual 1e-6 would damp small gradients")
    return _adamw(source, lr, origin) | {"eps": eps, "scale": scale}


TARGETS = {
    "adam": _adamw,
    "lion": _lion,
    "lamb": _lamb,
    "adafactor": _adafactor,
    "prodigy": _prodigy,
    "muon": _muon,
}
