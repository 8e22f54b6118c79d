"""ravine's own names. A new rule adds one line here."""

from ravine import _rules as rules
from ravine._config.recipes import Dialect, Recipe, implementation_detail, switch

_COMPOSER = {"decay_scaling": "schedule"}

NATIVE = Dialect(
    {
        "adamw": Recipe(rules.AdamW),
        "adam": Recipe(rules.Adam),
        "lion": Recipe(rules.Lion),
        "lamb": Recipe(rules.Lamb),
        "sgd": Recipe(rules.SGD),
        "adagrad": Recipe(rules.Adagrad),
        "adafactor": Recipe(
            rules.Adafactor, {"relative_step": False, "scale_parameter": False}, fixed_step_lr=1e-3
        ),
        "prodigy": Recipe(rules.Prodigy),
        "dadapt_adam": Recipe(rules.DAdaptAdam),
        "dadapt_lion": Recipe(rules.DAdaptLion),
        "muon": Recipe(rules.Muon),
        "schedule_free_adamw": Recipe(rules.ScheduleFreeAdamW),
        "ademamix": Recipe(rules.AdEMAMix),
        "decoupled_adamw": Recipe(rules.AdamW, {**_COMPOSER, "betas": (0.9, 0.95), "weight_decay": 1e-5}),
        "decoupled_sgdw": Recipe(rules.SGD, _COMPOSER),
        "decoupled_lionw": Recipe(rules.Lion, _COMPOSER),
        "decoupled_lionw_8b": Recipe(
            rules.Lion,
            {**_COMPOSER, "lr": 1e-3, "state_format": "8bit"},
            {
                "quantize": switch(on={}, off={"state_format": "auto"}),
                "error_correction": switch(on={"weight_rounding": "compensated"}, off={}),
                "compress_state_dict": implementation_detail,
            },
        ),
        "adalr_lion": Recipe(rules.AdaLRLion),
        "clip_lion": Recipe(rules.ClipLion),
        "no_op": Recipe(rules.NoOp),
    },
    lacking={
        "adabelief": "adamw",
        "adadelta": "adagrad",
        "adamax": "adam",
        "adan": "adamw",
        "asgd": "sgd",
        "came": "adafactor",
        "lars": "lamb",
        "nadam": "adam",
        "radam": "adam",
        "rmsprop": "adam",
        "sparseadam": "adam",
    },
)
