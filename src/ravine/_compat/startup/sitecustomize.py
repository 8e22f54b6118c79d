"""Has each trainer patched when it is imported. Until then, neither ravine nor torch is loaded."""

import importlib.machinery
import importlib.util
import os
import sys

_PATCHES = {
    "transformers.training_args": "transformers:patch_arguments",
    "transformers.trainer": "transformers:patch_trainer",
    "deepspeed.runtime.engine": "deepspeed:patch_engine",
    "onmt.opts": "opennmt:patch_options",
    "onmt.utils.optimizers": "opennmt:patch_optimizers",
    "onmt.trainer": "opennmt:patch_trainer",
    "torchtune.training.metric_logging": "torchtune:patch_loggers",
    "toolkit.optimizer": "ai_toolkit:patch_get_optimizer",
    # kohya has moved the function from the first to the second.
    "library.train_util": "kohya:patch_get_optimizer",
    "library.optimizer": "kohya:patch_get_optimizer",
    "library.adafactor_fused": "kohya:patch_fused_pass",
}


def patch_trainers() -> None:
    """Lets the trainers in this process accept ravine's names, as `ravine run` does for a command.

    Call it before the trainer reads its config. Only names that start with `ravine_` or `ravine.` are
    affected. Calling it again does nothing.

    Example:
        >>> ravine.patch_trainers()
        >>> from transformers import TrainingArguments
        >>> args = TrainingArguments("out", optim="ravine_lion8bit", use_cpu=True)
    """
    import wrapt

    for module, patch in _PATCHES.items():
        wrapt.register_post_import_hook(f"ravine._compat.{patch.replace(':', '.adapter:')}", module)


def _run_the_hidden_sitecustomize() -> None:
    others = [
        path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))
    ]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
    if importlib.util.find_spec("ravine"):  # The command may also start another environment's Python.
        patch_trainers()
