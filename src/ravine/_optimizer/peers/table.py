"""Every layout that is recognised. Of those of a rule, an export takes the first that can continue."""

from dataclasses import replace

from ravine._optimizer.peers import ai_toolkit, bitsandbytes, distance, lambs, outliers, pytorch
from ravine._optimizer.peers.adafactor import TransformersAdafactor
from ravine._optimizer.peers.reference import Reference

_ADAM = "lr betas eps weight_decay"
_MOMENTS = "exp_avg exp_avg_sq"
_LION = "lr betas weight_decay"
_APEX = f"{_ADAM} bias_correction grad_averaging max_grad_norm"
_TORCH = {"foreach": None, "differentiable": False, "fused": None}
_UNBOUNDED = {
    "outer_correction": False,
    "max_weight_norm": None,
    "min_trust_ratio": 0,
    "max_trust_ratio": None,
}

_TORCH_ADAM = pytorch.TorchAdam(
    "torch's Adam",
    rules="Adam",
    options=f"{_ADAM} amsgrad",
    optional="maximize decoupled_weight_decay",
    inert=_TORCH | {"capturable": False},
    off="differentiable",
    state=f"{_MOMENTS} max_exp_avg_sq",
    step="tensor",
    decoupled="decoupled_weight_decay",
    is_scheduled=None,
    is_shardable=True,
)
_BNB = bitsandbytes.OneState("", options=_ADAM, state=bitsandbytes.KEYS, marks="state1", is_exported=False)
_LION_PYTORCH = Reference(
    "lion-pytorch's or llm-foundry's Lion",
    rules="Lion",
    options=_LION,
    state="exp_avg errors",  # the 8-bit Lion's `errors` are fractions of a weight's last place
    step=None,
    is_scheduled=None,
    is_shardable=True,
)
_BNB_ADAM = bitsandbytes.BnbAdam(
    "bitsandbytes' Adam or AdamW",
    rules="AdamW Adam",
    options=_ADAM,
    implied={"decoupled_weight_decay": True, "amsgrad": False, "maximize": False},
    inert={"alpha": 0.0, "t_alpha": None, "t_beta3": None},
    state=bitsandbytes.KEYS,
    marks="state1 state2",
    is_exported=False,
    is_wide=True,
)
_BNB_ADEMAMIX = bitsandbytes.BnbAdEMAMix(
    "bitsandbytes' AdEMAMix",
    rules="AdEMAMix",
    options=f"{_ADAM} alpha t_alpha t_beta3",
    state=bitsandbytes.KEYS,
    marks="state1 state2",
    is_wide=True,
)
_BNB_LION = replace(_BNB, name="bitsandbytes' Lion", rules="Lion", is_wide=True)
# What `export_state_dict(to=...)` may name.
TARGETS = {"bitsandbytes": (_BNB_ADAM, _BNB_LION, replace(_BNB_ADEMAMIX, is_exported=False))}

# A rule that declares its own reference adds that when its class is made.
PEERS: list[Reference] = [
    _TORCH_ADAM,
    pytorch.TorchAdamW(**vars(replace(_TORCH_ADAM, name="torch's AdamW", rules="AdamW Adam"))),
    Reference(
        "torch's SGD",
        rules="SGD",
        options="lr momentum dampening weight_decay nesterov",
        optional="maximize",
        inert=_TORCH,
        off="differentiable",
        state="momentum_buffer",
        step=None,
        decoupled=False,
        is_scheduled=None,
        is_shardable=True,
    ),
    pytorch.TorchAdagrad(
        "torch's Adagrad",
        rules="Adagrad",
        options="lr lr_decay eps weight_decay initial_accumulator_value",
        optional="maximize",
        inert=_TORCH,
        off="differentiable",
        state="sum",
        step="tensor",
        decoupled=False,
        is_shardable=True,
    ),
    pytorch.TorchMuon(
        "torch's Muon",
        rules="Muon",
        options="lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        unsaved="adamw_lr adamw_betas adamw_eps",
        implied={"use_muon": True},
        state="momentum_buffer",
        step=None,
        is_shardable=True,
    ),
    _LION_PYTORCH,
    replace(_LION_PYTORCH, options=f"{_LION} fused", is_scheduled=True, is_exported=False),
    outliers.FoundryAdaLRLion(
        "llm-foundry's AdaLRLion",
        rules="AdaLRLion",
        options=_LION,
        unsaved="outlier_threshold timeout lr_penalty min_scale",
        state="exp_avg outlier_timestamp",
        marks="moment_tracker",
        is_scheduled=True,
        is_shardable=True,
    ),
    outliers.FoundryClipLion(
        "llm-foundry's ClipLion",
        rules="ClipLion",
        options=_LION,
        unsaved="outlier_threshold",
        state="exp_avg clipped_batches",
        marks="grad_tracker",
        step=None,
        is_scheduled=True,
        is_shardable=True,
    ),
    Reference("llm-foundry's NoOp", rules="NoOp", options="lr", step=None),
    lambs.Timm(
        "timm's Lamb",
        rules="Lamb",
        options=f"{_APEX} trust_clip always_adapt",
        optional="caution",
        shared="max_grad_norm",
        implied=_UNBOUNDED | {"adam_w_mode": True},
        inert={"decoupled_decay": False, "corrected_weight_decay": False}
        | {"max_lr_snapshot": None, "foreach": None},
        off="decoupled_decay",
        state=_MOMENTS,
        step="group",
        decoupled="adam_w_mode",
        is_shardable=True,
    ),
    lambs.Apex(
        "apex's FusedLAMB",
        rules="Lamb",
        options=_APEX,
        shared="max_grad_norm",
        implied=_UNBOUNDED | {"trust_clip": False},
        state=_MOMENTS,
        step="group",
        is_exported=False,
    ),
    lambs.TorchOptimizer(
        "torch-optimizer's Lamb",
        rules="Lamb",
        options=_ADAM,
        unsaved=f"bias_correction {' '.join(_UNBOUNDED)}",
        implied={"grad_averaging": True, "always_adapt": True, "adam_w_mode": True, "trust_clip": False},
        state=f"{_MOMENTS} weight_norm adam_norm",
        marks="trust_ratio",
        decoupled="adam_w_mode",
    ),
    distance.OriginalProdigy(
        "prodigyopt's Prodigy",
        rules="Prodigy",
        options=f"{_ADAM} beta3 d d0 d_max d_numerator d_coef k growth_rate decouple safeguard_warmup",
        optional="use_bias_correction slice_p d_denom d_hat",
        shared="betas beta3 d d_max d_numerator d_coef k growth_rate use_bias_correction decouple",
        implied={"slice_p": 1},
        inert={"fsdp_in_use": False},
        state=f"{_MOMENTS} s p0",
        decoupled="decouple",
    ),
    distance.Estimator(
        "dadaptation's DAdaptAdam",
        rules="DAdaptAdam",
        options=f"{_ADAM} d k numerator_weighted log_every growth_rate decouple",
        optional="layer_scale use_bias_correction",
        unsaved="d0",
        shared="betas d k numerator_weighted log_every growth_rate use_bias_correction decouple",
        inert={"fsdp_in_use": False},
        state=f"{_MOMENTS} s",
        decoupled="decouple",
    ),
    distance.OriginalDAdaptLion(
        "dadaptation's DAdaptLion",
        rules="DAdaptLion",
        options=f"{_LION} d k numerator_weighted log_every",
        unsaved="d0",
        shared="betas d k numerator_weighted log_every",
        inert={"fsdp_in_use": False},
        state="exp_avg s",
        step=None,
    ),
    TransformersAdafactor(
        "transformers' Adafactor",
        rules="Adafactor",
        options="lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step "
        "warmup_init",
        state=f"{_MOMENTS} exp_avg_sq_row exp_avg_sq_col RMS",
        is_wide=True,
    ),
    Reference(
        "schedulefree's AdamWScheduleFree",
        rules="ScheduleFreeAdamW",
        options=f"{_ADAM} r k warmup_steps train_mode weight_sum lr_max weight_lr_power",
        optional="scheduled_lr",
        inert={"foreach": True},
        state="z exp_avg_sq",
        step=None,
        is_shardable=True,
    ),
    _BNB_ADAM,
    _BNB_ADEMAMIX,
    _BNB_LION,
    ai_toolkit.Adam8bit(
        "ai-toolkit's Adam8bit",
        rules="Adam AdamW",
        options=f"{_ADAM} decouple",
        implied={"amsgrad": False, "maximize": False},
        state=_MOMENTS,
        decoupled="decoupled_weight_decay",
        is_exported=False,
    ),
    replace(_BNB, name="bitsandbytes' SGD", rules="SGD", implied={"nesterov": False, "maximize": False}),
    replace(
        _BNB,
        name="bitsandbytes' Adagrad",
        rules="Adagrad",
        implied={"lr_decay": 0, "initial_accumulator_value": 0, "maximize": False},
    ),
    replace(_BNB, name="bitsandbytes' RMSprop", rules="RMSprop"),
    # Rules that ravine lacks.
    Reference("torch's Adafactor (not transformers' rule)", options="beta2_decay d eps maximize"),
    Reference("schedulefree's RAdamScheduleFree", options="train_mode silent_sgd_phase"),
    Reference("schedulefree's SGDScheduleFree", options="train_mode momentum"),
]
