"""What each ecosystem means by its names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ravine._config.names import NATIVE
from ravine._config.recipes import Dialect, Recipe, choice, implementation_detail, renamed, switch
from ravine._optimizer.options import parse_number

_OWN = NATIVE.recipes
_ADAM, _ADAMW, _LION, _SGD = _OWN["adam"], _OWN["adamw"], _OWN["lion"], _OWN["sgd"]
_ADEMAMIX, _SCHEDULE_FREE = _OWN["ademamix"], _OWN["schedule_free_adamw"]
_DECOUPLED_ADAM = _ADAM.using(decoupled_weight_decay=True)
_ADAFACTOR = replace(_OWN["adafactor"], relative_step_drops_lr=True)
_ROUNDING = switch(on={"weight_rounding": "stochastic"}, off={"weight_rounding": "nearest"})


def _bnb(recipe: Recipe, state_format: str, *, paged: bool = False) -> Recipe:
    """A class of bitsandbytes."""
    return replace(recipe.using(state_format=state_format), paged=paged).translating(
        min_8bit_size=implementation_detail,
        block_wise=implementation_detail,
        is_paged=implementation_detail,
        # Its classes fix their width by name, and take 32 as "no change".
        optim_bits=choice({"8": {"state_format": "8bit"}, "32": {}}),
        percentile_clipping=choice({"100": {}}, "Clip with max_grad_norm instead."),
    )


def _adafactor_eps(name: str, value: Any) -> Mapping[str, Any]:
    try:
        return {name: (parse_number(name, value), 1e-3)}
    except ValueError:
        return {name: value}


def _multiplier(recipe: Recipe) -> Recipe:
    return replace(recipe, small_lr_means_one=True)


_AI_TOOLKIT = Dialect(
    {
        "adam": _ADAM.using(eps=1e-6),
        "adamw": _ADAMW.using(eps=1e-6),
        "adagrad": _OWN["adagrad"],
        "lion": _LION,
        "lion8bit": _bnb(_LION, "8bit"),
        "adam8bit": _bnb(_DECOUPLED_ADAM.using(eps=1e-6), "8bit"),
        "adamw8bit": _bnb(_ADAMW.using(eps=1e-6), "8bit"),
        "ademamix8bit": _bnb(_ADEMAMIX.using(eps=1e-6), "8bit"),
        "adam8": _DECOUPLED_ADAM.using(eps=1e-6, state_format="8bit"),
        "adamw8": _ADAMW.using(eps=1e-6, weight_decay=0.0, state_format="8bit"),
        "adafactor": _ADAFACTOR.translating(
            eps=_adafactor_eps,
            stochastic_rounding=_ROUNDING,
            stochastic_accumulation=implementation_detail,
            do_paramiter_swapping=choice({"false": {}}),
            paramiter_swapping_factor=implementation_detail,
        ),
        "prodigy": _multiplier(_OWN["prodigy"].using(eps=1e-6)),
        "prodigy8bit": _multiplier(_OWN["prodigy"].using(eps=1e-6, state_format="8bit")),
        "dadaptation": replace(_multiplier(_OWN["dadapt_adam"].using(eps=1e-6)), successor="dadaptationadam"),
        "dadaptationadam": _multiplier(_OWN["dadapt_adam"].using(eps=1e-6)),
        "dadaptationlion": _multiplier(_OWN["dadapt_lion"]),
        "adamw_schedule_free": _SCHEDULE_FREE,
    },
    lacking=dict.fromkeys(["automagic", "automagic2", "automagic3", "automagicexperiment"], "adafactor"),
    patterns={
        "prodigy8bit.+": "prodigy8bit",
        "prodigy.+": "prodigy",
        "dadaptation.+adam": "dadaptationadam",
        "dadaptation.+lion": "dadaptationlion",
    },
)

_NESTEROV = _SGD.using(momentum=0.9, nesterov=True)
_BNB_CLASSES = {
    "AdamW8bit": _bnb(_ADAMW, "8bit"),
    "Lion8bit": _bnb(_LION, "8bit"),
    "AdEMAMix8bit": _bnb(_ADEMAMIX, "8bit"),
    "Adam8bit": _bnb(_DECOUPLED_ADAM, "8bit"),
    "PagedAdam8bit": _bnb(_DECOUPLED_ADAM, "8bit", paged=True),
    "PagedAdamW": _bnb(_ADAMW, "fp32", paged=True),
    "PagedAdamW8bit": _bnb(_ADAMW, "8bit", paged=True),
    "PagedAdamW32bit": _bnb(_ADAMW, "fp32", paged=True),
    "PagedLion8bit": _bnb(_LION, "8bit", paged=True),
    "PagedAdEMAMix8bit": _bnb(_ADEMAMIX, "8bit", paged=True),
}
_RELATIVE_ADAFACTOR = replace(_ADAFACTOR, options={})

_KOHYA = Dialect(
    {
        "AdamW": _ADAMW,
        "Lion": _LION,
        "Prodigy": _OWN["prodigy"],
        "SGDNesterov": _NESTEROV,
        "SGDNesterov8bit": _bnb(_NESTEROV, "8bit"),
        "DAdaptAdam": _OWN["dadapt_adam"],
        "DAdaptLion": _OWN["dadapt_lion"],
        "Adafactor": _RELATIVE_ADAFACTOR,
        "AdamWScheduleFree": _SCHEDULE_FREE,
        **_BNB_CLASSES,
        # kohya imports a dotted name. Here it is only looked up.
        **{f"bitsandbytes.optim.{name}": recipe for name, recipe in _BNB_CLASSES.items()},
        "torch.optim.Adam": _ADAM,
        "torch.optim.AdamW": _ADAMW,
        "torch.optim.SGD": _SGD,
        "torch.optim.Adagrad": _OWN["adagrad"],
        "torch.optim.Muon": _OWN["muon"],
        "lion_pytorch.Lion": _LION,
        "prodigyopt.Prodigy": _OWN["prodigy"],
        "dadaptation.DAdaptAdam": _OWN["dadapt_adam"],
        "dadaptation.DAdaptLion": _OWN["dadapt_lion"],
        "schedulefree.AdamWScheduleFree": _SCHEDULE_FREE,
        "transformers.optimization.Adafactor": _RELATIVE_ADAFACTOR,
    },
    lacking={
        **dict.fromkeys(["DAdaptation", "DAdaptAdamPreprint", "DAdaptAdaGrad", "DAdaptSGD"], "DAdaptAdam"),
        **dict.fromkeys(["DAdaptAdan", "DAdaptAdanIP"], "DAdaptAdam"),
        **dict.fromkeys(["RAdamScheduleFree", "SGDScheduleFree"], "AdamWScheduleFree"),
        **dict.fromkeys(["torch.optim.Adafactor", "pytorch_optimizer.CAME"], "Adafactor"),
        "prodigyplus.ProdigyPlusScheduleFree": "Prodigy",
    },
)

_TORCHAO_ADAMW = _ADAMW.translating(block_size=implementation_detail, bf16_stochastic_round=_ROUNDING)
_TRAINER_LION = _LION.using(betas=(0.9, 0.999))
_DTYPE = choice({"float32": {"state_format": "fp32"}, "bfloat16": {"state_format": "bf16"}})

_TRANSFORMERS = Dialect(
    {
        **dict.fromkeys(["adamw_torch", "adamw_torch_fused"], _ADAMW),
        **dict.fromkeys(["adamw_torch_xla", "adamw_torch_npu_fused"], _ADAMW),
        "adafactor": _ADAFACTOR,
        "sgd": _SGD,
        "adagrad": _OWN["adagrad"],
        **dict.fromkeys(["adamw_bnb_8bit", "adamw_8bit"], _bnb(_ADAMW, "8bit")),
        "paged_adamw_8bit": _bnb(_ADAMW, "8bit", paged=True),
        "paged_adamw_32bit": _bnb(_ADAMW, "fp32", paged=True),
        "lion_8bit": _bnb(_TRAINER_LION, "8bit"),
        "lion_32bit": _bnb(_TRAINER_LION, "fp32"),
        "paged_lion_8bit": _bnb(_TRAINER_LION, "8bit", paged=True),
        "paged_lion_32bit": _bnb(_TRAINER_LION, "fp32", paged=True),
        "ademamix": _ADEMAMIX,
        "ademamix_8bit": _bnb(_ADEMAMIX, "8bit"),
        "paged_ademamix_8bit": _bnb(_ADEMAMIX, "8bit", paged=True),
        "paged_ademamix_32bit": _bnb(_ADEMAMIX, "fp32", paged=True),
        "adamw_torch_8bit": _TORCHAO_ADAMW.using(state_format="8bit"),
        "adamw_torch_4bit": _TORCHAO_ADAMW.using(state_format="4bit"),
        "adamw_anyprecision": _ADAMW.using(state_format="fp32").translating(
            use_kahan_summation=switch(on={"weight_rounding": "compensated"}, off={}),
            momentum_dtype=_DTYPE,
            variance_dtype=_DTYPE,
            compensation_buffer_dtype=implementation_detail,
        ),
        "schedule_free_adamw": _SCHEDULE_FREE,
    },
    lacking={
        **dict.fromkeys(["rmsprop_bnb", "stable_adamw", "grokadamw"], "adamw_torch"),
        **dict.fromkeys(["schedule_free_radam", "schedule_free_sgd"], "schedule_free_adamw"),
        **dict.fromkeys(["galore_adamw", "galore_adamw_layerwise"], "adamw_8bit"),
        **dict.fromkeys(["apollo_adamw", "apollo_adamw_layerwise"], "adamw_8bit"),
        "galore_adamw_8bit_layerwise": "adamw_8bit",
        **dict.fromkeys(["galore_adafactor", "galore_adafactor_layerwise", "adalomo"], "adafactor"),
        "lomo": "sgd",
    },
    options={"weight_decay": 0.0},
    separate_betas=True,
)

_FOUNDRY_NAMES = (
    "decoupled_adamw decoupled_lionw decoupled_lionw_8b adalr_lion clip_lion no_op "
    "adam adamw sgd decoupled_sgdw"
)

_LLM_FOUNDRY = Dialect(
    {
        **{name: _OWN[name] for name in _FOUNDRY_NAMES.split()},
        # Composer's was torch-optimizer's.
        "lamb": _OWN["lamb"]
        .using(variant="cybertronai")
        .translating(
            clamp_value=renamed("max_weight_norm"),
            debias=switch(on={"bias_correction": True, "outer_correction": True}, off={}),
            adam=switch(on={"min_trust_ratio": 1.0, "max_trust_ratio": 1.0}, off={}),
        ),
    }
)

_OPENNMT = Dialect(
    {
        "sgd": _SGD,
        "adagrad": _OWN["adagrad"],
        **dict.fromkeys(["adam", "fusedadam"], _ADAM),
        "adamw8bit": _bnb(_ADAMW, "8bit"),
        "pagedadamw8bit": _bnb(_ADAMW, "8bit", paged=True),
        "pagedadamw32bit": _bnb(_ADAMW, "fp32", paged=True),
        "lamb": _OWN["lamb"].using(variant="opennmt"),
    },
    # Its Adafactor is a rule of its own, which shares only the name.
    lacking={"adafactor": "ravine_adafactor"},
    separate_betas=True,
)

DIALECTS: Mapping[str, Dialect] = {
    "ai-toolkit": _AI_TOOLKIT,
    "kohya": _KOHYA,
    "transformers": _TRANSFORMERS,
    "llm-foundry": _LLM_FOUNDRY,
    "opennmt": _OPENNMT,
}
