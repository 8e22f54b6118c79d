"""What the classes of other optimizer packages mean, for the tools that build them."""

from dataclasses import replace

from ravine._config.block import BlockTool
from ravine._config.names import RECIPES
from ravine._config.recipes import Dialect, Recipe, choice, implementation_detail, switch
from ravine._config.sections import Section

DECOUPLED_ADAM = RECIPES["adam"].using(decoupled_weight_decay=True)
# As trainers build it: they pass an lr whether or not the user has chosen one.
ADAFACTOR = replace(RECIPES["adafactor"], relative_step_drops_lr=True)
ROUNDING = switch(on={"weight_rounding": "stochastic"}, off={"weight_rounding": "nearest"})
TORCHAO_ADAMW = RECIPES["adamw"].translating(block_size=implementation_detail, bf16_stochastic_round=ROUNDING)


def bnb(recipe: Recipe, state_format: str, *, paged: bool = False) -> Recipe:
    """A class of bitsandbytes."""
    return recipe.using(state_format=state_format, **{"offload": True} if paged else {}).translating(
        min_8bit_size=implementation_detail,
        block_wise=implementation_detail,
        is_paged=switch(on={"offload": True}, off={}),
        # Its classes fix their width by name, and take 32 as "no change".
        optim_bits=choice({"8": {"state_format": "8bit"}, "32": {}}),
        percentile_clipping=choice({"100": {}}, "Clip with max_grad_norm instead."),
    )


BNB_CLASSES = {
    "AdamW8bit": bnb(RECIPES["adamw"], "8bit"),
    "Lion8bit": bnb(RECIPES["lion"], "8bit"),
    "AdEMAMix8bit": bnb(RECIPES["ademamix"], "8bit"),
    "RMSprop8bit": bnb(RECIPES["rmsprop"], "8bit"),
    "Adam8bit": bnb(DECOUPLED_ADAM, "8bit"),
    "PagedAdam8bit": bnb(DECOUPLED_ADAM, "8bit", paged=True),
    "PagedAdamW": bnb(RECIPES["adamw"], "fp32", paged=True),
    "PagedAdamW8bit": bnb(RECIPES["adamw"], "8bit", paged=True),
    "PagedAdamW32bit": bnb(RECIPES["adamw"], "fp32", paged=True),
    "PagedLion8bit": bnb(RECIPES["lion"], "8bit", paged=True),
    "PagedAdEMAMix8bit": bnb(RECIPES["ademamix"], "8bit", paged=True),
}

_TORCHS = "Adam AdamW SGD Adagrad Muon RMSprop RAdam NAdam Adamax Adadelta"
_SET_EPS = "Give both as eps=(first, second)."
CLASS_PATHS = {
    **{f"bitsandbytes.optim.{name}": recipe for name, recipe in BNB_CLASSES.items()},
    **{f"torch.optim.{name}": RECIPES[name.lower()] for name in _TORCHS.split()},
    **{f"torchao.optim.AdamW{bits}": TORCHAO_ADAMW.using(state_format=bits) for bits in ("8bit", "4bit")},
    "torch.optim.SparseAdam": RECIPES["sparse_adam"],
    "came_pytorch.CAME": RECIPES["came"],
    "pytorch_optimizer.CAME": RECIPES["came"].translating(
        weight_decouple=choice({"true": {}}),
        **dict.fromkeys(["fixed_decay", "ams_bound", "maximize"], choice({"false": {}})),
        eps1=choice({"1e-30": {}}, _SET_EPS),
        eps2=choice({"1e-16": {}}, _SET_EPS),
    ),
    "optimi.StableAdamW": RECIPES["stable_adamw"],
    "timm.optim.Adan": RECIPES["adan"],
    "prodigyplus.ProdigyPlusScheduleFree": RECIPES["prodigy_plus_schedule_free"],
    "lion_pytorch.Lion": RECIPES["lion"],
    "prodigyopt.Prodigy": RECIPES["prodigy"],
    "dadaptation.DAdaptAdam": RECIPES["dadapt_adam"],
    "dadaptation.DAdaptLion": RECIPES["dadapt_lion"],
    "schedulefree.AdamWScheduleFree": RECIPES["schedule_free_adamw"],
    **dict.fromkeys(
        ["transformers.Adafactor", "transformers.optimization.Adafactor"], Recipe(RECIPES["adafactor"].rule)
    ),
}
LACKING_CLASSES = {"torch.optim.Adafactor": "Adafactor"}


class ClassPathTool(BlockTool):
    """The block names a class and its arguments, which means the same in any tool. Nothing is imported."""

    names = Dialect(CLASS_PATHS, lacking=LACKING_CLASSES)
    takes_ravine = "class"
    setup = ""

    def owns(self, section: Section) -> bool:
        return True

    def _meant(self, name: str) -> str:
        # The class has transformers' defaults, where the name `adafactor` has those of the trainers.
        return "transformers.Adafactor" if name.strip() == "ravine.Adafactor" else name
