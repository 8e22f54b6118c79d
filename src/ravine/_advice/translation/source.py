"""Restates any rule's settings as AdamW's, from which every target is reached."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ravine._advice.kinds import kind_of
from ravine._advice.translation.measure import Measured

ADAM_BETAS = (0.9, 0.999)
# The weights of a transformer as it is initialised.
USUAL_WEIGHT_RMS = 0.02
NO_MATRIX = (0, 0)
# The three constants below were chosen on the study's transformer, convolutional and LoRA tasks.
# Lion does best when its step is this many times the size of AdamW's.
LION_BOOST = 1.5
# In its first 50 steps AdamW moves a weight by about this many times its lr.
EARLY_TRAVEL = 4.0
# With adjust_lr_fn="match_rms_adamw", Muon's update has this RMS.
MUON_UPDATE_RMS = 0.2


def family_of(rule: type) -> str:
    if (kind := kind_of(rule)) == "other":
        raise ValueError(
            f"Cannot translate from {rule.__name__}. The rules known are the Adam family, Lion, LAMB, "
            "Adafactor, Prodigy, D-Adaptation, Muon, Adagrad, RMSprop and SGD."
        )
    return kind


@dataclass(frozen=True)
class Source:
    """One group of an optimizer, or a config. `values` has its options under torch's names."""

    family: str
    values: Mapping[str, Any]
    measured: Measured
    # The shape of a typical matrix, as (rows, columns). None for a config.
    matrix_shape: tuple[int, int] | None = None

    @property
    def lr(self) -> float:
        """The peak lr, whatever a scheduler has made of it for now."""
        values = self.values
        # One-cycle and cyclic schedules keep their peak apart from the lr at which they start.
        cycles = "initial_lr" in values and values.get("max_lr")
        return float(values["max_lr"] if cycles else values.get("initial_lr", values.get("lr")) or 0.0)

    @property
    def betas(self) -> tuple[float, float]:
        """Those that an AdamW would have."""
        if self.family in ("adam", "lamb", "prodigy", "dadapt_adam") and "betas" in self.values:
            return float(self.values["betas"][0]), float(self.values["betas"][1])
        return ADAM_BETAS

    @property
    def update_rms(self) -> float:
        """The size of AdamW's update over a run, before lr."""
        # This is what it comes to when gradients are mostly noise, as they are later in a run.
        beta = self.betas[0]
        noise_level = math.sqrt((1 - beta) / (1 + beta))
        seen = self.measured.update_rms
        return math.sqrt(noise_level * min(max(seen, noise_level / 3), 1)) if seen else noise_level

    @property
    def weight_rms(self) -> float:
        return self.measured.weight_rms or USUAL_WEIGHT_RMS

    @property
    def lion_factor(self) -> float:
        """Lion's lr over AdamW's."""
        return LION_BOOST * self.update_rms


def adamw_lr(source: Source) -> tuple[float, str]:
    """The lr at which AdamW would move the weights as fast, and how that follows."""
    lr, values, measured, shape = source.lr, source.values, source.measured, source.matrix_shape
    match source.family:
        case "lion":
            factor = 1 / source.lion_factor
            return lr * factor, f"Lion's lr {lr:g} x {factor:.2g}"
        case "lamb":
            ratio = _trust_ratio(source)
            return lr * ratio, f"LAMB's lr {lr:g} x its typical trust ratio {ratio:.2g}"
        case "prodigy" | "dadapt_adam" | "dadapt_lion":
            return _found_lr(source)
        case "adafactor":
            return _adafactor_lr(source)
        case "muon" if values.get("use_muon", True) and values.get("adjust_lr_fn") != "match_rms_adamw":
            if shape is None:
                raise _needs_run("Muon's step depends on the shapes of the matrices")
            if shape != NO_MATRIX:
                factor = 1 / (MUON_UPDATE_RMS * math.sqrt(shape[1]))
                return lr * factor, f"Muon's lr {lr:g} x {factor:.2g}, for a matrix of shape {shape}"
        case "sgd":
            if measured.gradient_rms is None:
                raise _needs_run("SGD's step depends on the size of the gradients")
            reason = f"SGD's lr {lr:g} with its momentum, x the gradients' RMS {measured.gradient_rms:.2g}"
            return lr * _momentum_gain(values) * measured.gradient_rms, reason
        case "adagrad":
            if not (steps := measured.steps):
                raise _needs_run("Adagrad's step shrinks as it runs")
            return lr / math.sqrt(steps), f"Adagrad's lr {lr:g} / sqrt({steps} steps so far)"
        case "rmsprop":
            return lr * _momentum_gain(values), f"RMSprop's lr {lr:g} with its momentum"
    return lr, f"the peak lr {lr:g}"


def decay_per_step(source: Source) -> tuple[float, str]:
    """The share of a weight that decay removes in one step at the peak lr, and any doubt about that."""
    values = source.values
    decay = float(values.get("weight_decay") or 0.0)
    if not (decay and (source.lr or source.family == "adafactor")):
        return 0.0, ""
    if values.get("decay_scaling") == "schedule":
        return decay * source.lr / float(values.get("decay_base_lr") or source.lr or 1), ""
    if source.family == "sgd":
        return decay * source.lr * _momentum_gain(values), ""
    if source.family in ("lion", "muon") or "beta2_decay" in values:
        return decay * source.lr, ""
    lr = adamw_lr(source)[0]
    if source.family == "dadapt_lion":
        return decay * source.lr * float(values["d"]), ""
    decoupled = values.get("decoupled_weight_decay", values.get("decouple", True))
    if decoupled and values.get("adam_w_mode", True) and source.family not in ("adagrad", "rmsprop"):
        return decay * lr, ""
    gradient_rms = source.measured.gradient_rms
    if gradient_rms is None:
        return decay * lr, "; the old one was an L2 penalty, whose effect cannot be told without gradients"
    # The penalty joins the gradient, and is divided by its size with it.
    size = max(gradient_rms, decay * source.weight_rms)
    return decay * lr / size, "; the old one was an L2 penalty, so this is a rough match"


def _needs_run(cause: str) -> ValueError:
    return ValueError(f"{cause}. Train for 50 steps or so, then pass the optimizer to ravine.translate.")


def _momentum_gain(values: Mapping[str, Any]) -> float:
    momentum = min(float(values.get("momentum") or 0.0), 0.999)
    return (1 - float(values.get("dampening") or 0.0)) / (1 - momentum) if momentum else 1.0


def _trust_ratio(source: Source) -> float:
    values = source.values
    if values.get("adam") or not (values.get("always_adapt", True) or values.get("weight_decay")):
        return 1.0
    ratio = source.weight_rms / source.update_rms
    highest = 1.0 if values.get("trust_clip") else values.get("max_trust_ratio") or math.inf
    return float(min(max(ratio, values.get("min_trust_ratio") or 0.0), highest))


def _found_lr(source: Source) -> tuple[float, str]:
    if "d" not in source.values or not source.measured.steps:
        raise _needs_run("This rule finds its step size only as it runs")
    found = float(source.values["d"]) * source.lr
    factor = 1 / source.lion_factor if source.family == "dadapt_lion" else 1.0
    return found * factor, f"the step size found so far, d x lr = {found:.3g}"


def _adafactor_lr(source: Source) -> tuple[float, str]:
    values = source.values
    # torch's Adafactor, which alone has beta2_decay, is always relative and scaled.
    torchs = "beta2_decay" in values
    lr = 1e-2 if values.get("relative_step") else source.lr
    if torchs or values.get("relative_step"):
        lr = min(lr, 1 / math.sqrt(max(source.measured.steps, 1)))
    if torchs or values.get("scale_parameter"):
        scale = max(source.weight_rms, float(values["eps"][1]))
        return lr * scale, f"Adafactor's relative step {lr:.3g} x the weights' RMS {scale:.2g}"
    return lr, f"Adafactor's step size {lr:g}"
