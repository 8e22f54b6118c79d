"""llm-foundry's outlier rules, against lion-pytorch steered by a plain list of observations."""

from statistics import fmean

import lion_pytorch
import pytest
import torch
from marks import each_backend
from table import assert_follows, gradient, through_a_file, weights

from ravine._rules import AdaLRLion, ClipLion

SHAPE, LR, BETAS = (19,), 1e-3, (0.8, 0.9)
SPIKES = {100: 200, 520: 200, 523: 400, 530: 900, 700: 300, 1040: 500}


def spiky(step):
    """Gradients that grow slowly, so that the window matters, with a few spikes."""
    return gradient(SHAPE, step) * (1 + step / 1500) * SPIKES.get(step, 1)


def limit(seen, threshold):
    return threshold * fmean(seen[-1000:-500]) if len(seen) > 500 else float("inf")


def run(cls, backend, **options):
    """Resumes from a checkpoint between two outliers."""
    (param,) = weights([SHAPE])
    optimizer = cls([param], lr=LR, betas=BETAS, weight_decay=1e-4, backend=backend, **options)
    for step in range(1060):
        if step == 525:
            saved, optimizer = through_a_file(optimizer.state_dict()), cls([param], backend=backend)
            optimizer.load_state_dict(saved)
        param.grad = spiky(step)
        optimizer.step()
    return param, optimizer.state[param]


def reference():
    (param,) = weights([SHAPE], torch.float64)
    return param, lion_pytorch.Lion([param], LR, BETAS, 1e-4, decoupled_weight_decay=True)


@each_backend
def test_clip_lion(backend):
    (expected, lion), seen, clipped = reference(), [], 0
    for step in range(1060):
        seen.append(spiky(step).norm().item())
        clipped += seen[-1] > limit(seen, 3)
        expected.grad = spiky(step).double() * min(1, limit(seen, 3) / seen[-1])
        lion.step()
    param, state = run(ClipLion, backend, outlier_threshold=3)
    assert state["clipped_batches"] == clipped == 5
    assert_follows([param], [expected], weights([SHAPE]), 1e-4)
    torch.testing.assert_close(state["exp_avg"], lion.state[expected]["exp_avg"].float())


@pytest.mark.sampled
@each_backend
@pytest.mark.parametrize("timeout", [30, 1200])
def test_adalr_lion(backend, timeout):
    (expected, lion), seen, records, scales = reference(), [], [], set()
    for step in range(1060):
        expected.grad = spiky(step).double()
        momentum = lion.state[expected].get("exp_avg", 0)
        seen.append((BETAS[1] * momentum + (1 - BETAS[1]) * expected.grad).norm().item())
        records = [k for k in records if step - k <= timeout] + [step] * (seen[-1] > limit(seen, 8))
        scales.add(scale := max(0.05, 0.9 ** len(records)))
        lion.param_groups[0]["lr"] = LR * scale
        lion.step()
    param, state = run(
        AdaLRLion, backend, outlier_threshold=8, timeout=timeout, lr_penalty=0.9, min_scale=0.05
    )
    assert {1, 0.9, 0.05} < scales
    assert state["lr_scale"].item() == pytest.approx(scale, rel=1e-5)
    assert_follows([param], [expected], weights([SHAPE]), 1e-4)
