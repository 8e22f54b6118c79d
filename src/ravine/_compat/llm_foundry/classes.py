"""llm-foundry's entry points for the names that are recipes; its registry takes only classes.

Composer files an optimizer's state under the name of its class, and skips state filed under another. So
these classes bear the names of the originals, and resume their checkpoints.
"""

from ravine._compat.classes import class_named

DecoupledAdamW = class_named("DecoupledAdamW", "decoupled_adamw", __name__)
DecoupledSGDW = class_named("DecoupledSGDW", "decoupled_sgdw", __name__)
DecoupledLionW = class_named("DecoupledLionW", "decoupled_lionw", __name__)
DecoupledLionW_8bit = class_named("DecoupledLionW_8bit", "decoupled_lionw_8b", __name__)
DecoupledAdaLRLion = class_named("DecoupledAdaLRLion", "adalr_lion", __name__)
DecoupledClipLion = class_named("DecoupledClipLion", "clip_lion", __name__)
Adafactor = class_named("Adafactor", "ravine_adafactor", __name__)
