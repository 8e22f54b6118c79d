"""OpenNMT-py's `onmt_train` with ravine's optimizers, LAMB among them.

    python examples/opennmt_train.py -config train.yaml

where the config says `optim: lamb`, or any other of `ravine.names("opennmt")`. LAMB also reads `lamb_beta1`,
`lamb_beta2`, `lamb_eps` and `lamb_wd`. To resume with `train_from` on torch 2.6 or later, OpenNMT-py needs
TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, since it pickles its options.
"""

import onmt.utils.optimizers
from onmt.bin.train import train
from onmt.opts import train_opts
from onmt.utils.parse import ArgumentParser

import ravine


def build_optimizer(model, opt):
    trainable = [param for param in model.parameters() if param.requires_grad]
    # OpenNMT-py's wrapper around the optimizer has clipped already.
    return ravine.from_config(vars(opt) | {"max_grad_norm": 0}, trainable, dialect="opennmt")


# At import, so that the worker processes of a multi-GPU run get it too.
onmt.utils.optimizers.build_torch_optimizer = build_optimizer


def main():
    parser = ArgumentParser(description=__doc__)
    train_opts(parser)
    next(action for action in parser._actions if action.dest == "optim").choices = None
    for option in ("lamb_beta1", "lamb_beta2", "lamb_eps", "lamb_wd"):
        parser.add(f"--{option}", f"-{option}", type=float)
    train(parser.parse_known_args()[0])


if __name__ == "__main__":
    main()
