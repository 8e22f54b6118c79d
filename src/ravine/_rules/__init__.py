"""One file a rule."""

from ravine._rules.adafactor import Adafactor
from ravine._rules.adagrad import Adagrad
from ravine._rules.adam import Adam, AdamW
from ravine._rules.ademamix import AdEMAMix
from ravine._rules.dadapt import DAdaptAdam, DAdaptLion
from ravine._rules.lamb import Lamb
from ravine._rules.lion import Lion
from ravine._rules.muon import Muon
from ravine._rules.no_op import NoOp
from ravine._rules.outlier_lions import AdaLRLion, ClipLion
from ravine._rules.prodigy import Prodigy
from ravine._rules.schedule_free import ScheduleFreeAdamW
from ravine._rules.sgd import SGD

__all__ = [
    "SGD",
    "AdEMAMix",
    "AdaLRLion",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipLion",
    "DAdaptAdam",
    "DAdaptLion",
    "Lamb",
    "Lion",
    "Muon",
    "NoOp",
    "Prodigy",
    "ScheduleFreeAdamW",
]
