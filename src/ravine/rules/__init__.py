"""Write an optimizer as a few lines of maths, and get it fused, quantized and sharded.

    def scale_by_sign(x, update, beta=rules.option(0.9, "The momentum's decay rate.", "[0, 1)")):
        return rules.sign(x.average("exp_avg", update, beta))

    Signum = rules.optimizer("Signum", scale_by_sign, lr=1e-4, names="signum")

A transform takes `x`, which is one parameter's step, and the update so far, which starts as the gradient. It
returns the new update. The last one's result, with the weight decay, is multiplied by the lr and subtracted.
"""

from ravine._engine.batches import MatrixState
from ravine._engine.matrices import matrices_of
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import at_least, at_most, atan2, average, exp, log, sign, sqrt, tanh
from ravine._optimizer.declarations import option, running, switch
from ravine._optimizer.peers.reference import Reference
from ravine.rules._classes import Optimizer, optimizer
from ravine.rules._step import Step
from ravine.rules._sums import mean, norm, rms, total
from ravine.rules._transforms import cautious, decoupled_decay, l2_decay, maximize, scale_by_adam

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
