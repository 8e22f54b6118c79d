"""Write an optimizer as a few lines of maths, and get it fused, quantized and sharded.

    def scale_by_sign(x, update, beta=rules.option(0.9, "The momentum's decay rate.", "[0, 1)")):
        return rules.sign(x.average("exp_avg", update, beta))

    Signum = rules.optimizer("Signum", scale_by_sign, lr=1e-4, names="signum")

A transform takes `x`, which is one parameter's step, and the update so far, which starts as the gradient. It
returns the new update. The last one's result, with the weight decay, is multiplied by the lr and subtracted.
"""

from ravine._compiler.expr import Expr, where
from ravine._compiler.functions import at_least, at_most, atan2, average, exp, log, sign, sqrt, tanh
from ravine._optimizer.declarations import option, running, switch
from ravine._optimizer.language.step import Step
from ravine._optimizer.language.sums import mean, norm, rms, total
from ravine._optimizer.language.transforms import cautious, decoupled_decay, l2_decay, maximize, scale_by_adam
from ravine._optimizer.optimizer import Optimizer, optimizer
from ravine._optimizer.reference import Reference
from ravine._runtime.batches import MatrixState
from ravine._runtime.matrices import matrices_of

__all__ = [
    "Expr",
    "MatrixState",
    "Optimizer",
    "Reference",
    "Step",
    "at_least",
    "at_most",
    "atan2",
    "average",
    "cautious",
    "decoupled_decay",
    "exp",
    "l2_decay",
    "log",
    "matrices_of",
    "maximize",
    "mean",
    "norm",
    "optimizer",
    "option",
    "rms",
    "running",
    "scale_by_adam",
    "sign",
    "sqrt",
    "switch",
    "tanh",
    "total",
    "where",
]
