"""What cannot belong to the parameters is refused at load, and the optimizer stays as it was."""

import pytest
import torch
from table import RULES, assert_equal, through_a_file, train, weights

import ravine


def saved_by(optimizer):
    train(optimizer, 2)
    return through_a_file(optimizer.state_dict())


def negated(key):
    return lambda saved: saved["state"][0][key].view(-1)[1:2].fill_(-1)


def with_state(**entries):
    return lambda saved: saved["state"][0].update(entries)


@pytest.mark.parametrize(
    ("name", "state_format", "damage", "message"),
    [
        ("AdamW", "fp32", with_state(step=-5), "step=-5"),
        ("AdamW", "fp32", with_state(step=2.5), "step=2.5"),
        ("AdamW", "fp32", with_state(step=float("nan")), "step=nan"),
        ("AdamW", "fp32", lambda saved: saved["state"][0].pop("step"), r"needs \['step'\]"),
        ("AdamW", "fp32", with_state(exp_avg=torch.zeros(64, 96, dtype=torch.int8)), "cannot be torch.int8"),
        ("AdamW", "fp32", with_state(exp_avg=torch.zeros(64, 96, device="meta")), "no memory"),
        (
            "AdamW",
            "fp32",
            lambda s: s.update(state={str(k): v for k, v in s["state"].items()}),
            "keys such as",
        ),
        ("AdamW", "bf16", negated("exp_avg_sq"), "negative"),
        ("AdamW", "8bit", negated("exp_avg_sq_scales"), "negative"),
        ("AdamW", "8bit", negated("exp_avg_scales"), "negative"),
        ("AdamW", "8bit", with_state(exp_avg_codes=torch.zeros(64, 96)), "codes of 'exp_avg'"),
        ("Adam", "fp32", negated("max_exp_avg_sq"), "negative"),
        ("Adagrad", "fp32", negated("sum"), "negative"),
        ("Adafactor", "fp32", negated("exp_avg_sq_row"), "negative"),
        ("Prodigy", "fp32", lambda saved: saved["param_groups"][0].update(d=-1.0), "d is -1"),
        ("ScheduleFreeAdamW", "fp32", lambda saved: saved["param_groups"][0].update(k=-1), "k must"),
    ],
)
def test_values_that_no_step_can_give(name, state_format, damage, message):
    optimizer, plain = (RULES[name].build(weights(), state_format=state_format) for _ in range(2))
    damage(saved := saved_by(optimizer))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(train(optimizer, range(2, 4)), train(plain, 4))


def test_another_packages_checkpoint_is_held_to_the_same():
    negated("exp_avg_sq")(saved := saved_by(torch.optim.AdamW(weights())))
    with pytest.raises(ValueError, match="negative"):
        ravine.AdamW(weights()).load_state_dict(saved)


def test_a_diverged_run_opens_with_a_warning():
    saved = saved_by(ravine.AdamW(weights()))
    saved["state"][0]["exp_avg"][0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="holds NaN"):
        ravine.AdamW(weights()).load_state_dict(saved)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", [ravine.AdamW, torch.optim.AdamW])
def test_parameters_names_are_compared(cls):
    def named(*names):
        return list(zip(names, weights([(4, 4)] * 2), strict=True))

    saved = saved_by(cls(named("module.q.weight", "module.k.weight")))
    ravine.AdamW(named("_orig_mod.q.weight", "_orig_mod.k.weight")).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"'q\.weight' where this optimizer has 'k\.weight'"):
        ravine.AdamW(named("k.weight", "q.weight")).load_state_dict(saved)
    with pytest.warns(UserWarning, match="another model"):
        ravine.AdamW(named("q.weight", "v.weight")).load_state_dict(saved)
