"""Hydra's `instantiate`."""

from ravine._compat.packages import ClassPathTool


class Hydra(ClassPathTool):
    name = "hydra"
    name_keys = ("optimizer", "optim")
    type_key = "_target_"
    # `params` is a placeholder for what the program passes.
    call_keys = ("_partial_", "_convert_", "_recursive_", "params")
