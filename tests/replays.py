"""A run whose later steps are replays of a captured one, beside the same run in ordinary steps."""

import torch
from table import RULES, STORAGES, assert_equal, gradient, params_of, weights

SHAPES = ((64, 96), (37,), (5,), (2, 17, 19))
ABSENT = 2  # This parameter has no gradient, and the first has missed a step.


def assert_replays_equal_steps(device, name, storage, capture, shapes=SHAPES, steps=5, **options):
    """`capture` records a function's work, and gives a function that replays it."""
    rule, (dtype, formats) = RULES[name], STORAGES[storage]

    def trained(is_captured):
        params = [torch.nn.Parameter(weight.detach().to(device)) for weight in weights(shapes, dtype)]
        groups = [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:]}]
        optimizer = rule.build(groups, capturable=True, max_grad_norm=1.0, **formats, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        take_step = optimizer.step
        for step in range(steps):
            for index, param in enumerate(params):
                if index != ABSENT and (step, index) != (0, 0):
                    param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                    param.grad.copy_(gradient(param.shape, step, index))
            if step == 2 and is_captured:
                take_step = capture(optimizer.step)
            take_step()
            scheduler.step()
        return optimizer

    replayed, plain = trained(True), trained(False)
    assert_equal(params_of(replayed), params_of(plain))
    saved, expected = replayed.state_dict(), plain.state_dict()
    assert [state["step"] for state in saved["state"].values()] == [steps] * (len(shapes) - 2) + [steps - 1]
    for group, other in zip(saved["param_groups"], expected["param_groups"], strict=True):
        assert group == other
