"""The schedulefree package's checkpoints."""

from ravine._optimizer.reference import ADAM_OPTIONS, Reference

REFERENCES = [
    Reference(
        "schedulefree's AdamWScheduleFree",
        rules="ScheduleFreeAdamW",
        options=f"{ADAM_OPTIONS} r k warmup_steps train_mode weight_sum lr_max weight_lr_power",
        optional="scheduled_lr",
        inert={"foreach": True},
        state="z exp_avg_sq",
        step=None,
        is_shardable=True,
    ),
    # Rules that ravine lacks.
    Reference("schedulefree's RAdamScheduleFree", options="train_mode silent_sgd_phase"),
    Reference("schedulefree's SGDScheduleFree", options="train_mode momentum"),
]
