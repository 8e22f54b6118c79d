"""The Doctor measures truly, keeps little, and leaves the run as it was."""

import copy
import gc
import math
import pickle
import random
import types

import numpy as np
import pytest
import torch
from patient import kinds, loss_on, network, train
from torch import nn

import ravine

RULES = {
    "torch": (torch.optim.AdamW, torch.float32, {}),
    "8bit": (ravine.AdamW, torch.bfloat16, {"state_format": "8bit", "max_grad_norm": 0.1}),
    "prodigy": (ravine.Prodigy, torch.float32, {}),
    "fp64": (ravine.Lamb, torch.float64, {}),
}


def random_states():
    return pickle.dumps((torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()))  # noqa: NPY002


@pytest.mark.parametrize(("rule", "dtype", "options"), RULES.values(), ids=RULES)
def test_the_run_is_bit_for_bit_the_same(rule, dtype, options, tmp_path):
    ends = []
    for watched in (False, True):
        model = nn.Sequential(network(dtype), nn.Dropout(0.1))
        optimizer = rule(model.parameters(), **options)
        doctor = ravine.Doctor(optimizer, model) if watched else None
        train(model, optimizer, 20, doctor)
        if watched and rule is torch.optim.AdamW:
            doctor.report().save(tmp_path / "page.html")
        elif watched:
            doctor.report()
        train(model, optimizer, range(20, 40), doctor)
        saved = optimizer.state_dict()
        tensors = [model.state_dict(), [param.grad for param in model.parameters()], saved["state"]]
        ends.append((tensors, saved["param_groups"], random_states()))
    torch.testing.assert_close(ends[0][0], ends[1][0], rtol=0, atol=0)
    assert ends[0][1:] == ends[1][1:]


def test_looking_creates_no_state_and_the_optimizer_still_copies():
    model = nn.ModuleList([network(), nn.Linear(2, 2)])
    optimizer = ravine.AdamW(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    train(model[0], optimizer, 10, doctor)
    doctor.report()
    assert len(optimizer.state) == len(copy.deepcopy(optimizer).state) == 6


def test_the_curves_match_a_full_measurement():
    model = nn.Sequential(network(), nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    doctor = ravine.Doctor(optimizer, model)
    norms, ratios = [], []
    for step in range(30):
        train(model, optimizer, [step], doctor)
        norms.append(nn.utils.get_total_norm([param.grad for param in model.parameters()]).item())
        ratios.append([(0.02 * param.grad.norm() / param.norm()).item() for param in model.parameters()])
    curves = doctor.report()._curves
    assert curves.sampled_steps.tolist() == [1, 9, 17, 25]
    np.testing.assert_allclose(curves.gradient_norms, norms, rtol=0.15)
    np.testing.assert_allclose(curves.update_ratio, np.array(ratios)[curves.sampled_steps - 1], rtol=0.3)


def bytes_held(root, borrowed):
    seen, waiting, total = set(map(id, borrowed)), [root], 0
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor | np.ndarray):
            total += item.nbytes
        else:
            waiting += gc.get_referents(item)
    return total


def test_it_keeps_no_copy_of_the_model():
    model = nn.Sequential(network(), nn.Linear(4, 512), nn.Linear(512, 1024), nn.Linear(1024, 4))
    optimizer = ravine.Lion(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    held = []
    for step in range(11):
        train(model, optimizer, [step], doctor)
        held.append(bytes_held(doctor, [optimizer, model, *model.parameters()]))
    assert 0 < max(held) < 0.04 * sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("rule", [torch.optim.AdamW, torch.optim.LBFGS])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_gradients_made_in_a_closure_are_seen(rule, by_keyword):
    model = network()
    optimizer = rule(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    norms = []

    def closure():
        optimizer.zero_grad()
        loss = loss_on(model, 0)
        loss.backward()
        norms.append(nn.utils.get_total_norm([param.grad for param in model.parameters()]).item())
        return loss

    doctor.record(optimizer.step(closure=closure) if by_keyword else optimizer.step(closure))
    assert doctor.report()._curves.gradient_norms.tolist() == pytest.approx(norms[:1])


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_and_its_skipped_steps_are_no_fault(fused):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=fused)
    scaler, doctor = torch.amp.GradScaler("cpu"), ravine.Doctor(optimizer, model)
    for step in range(20):
        optimizer.zero_grad()
        loss = loss_on(model, step)
        scaler.scale(loss * (math.inf if step in (8, 10) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        doctor.record(loss)
    report = doctor.report()
    assert report.findings == []
    assert np.flatnonzero(np.isnan(report._curves.gradient_norms)).tolist() == [8, 10]
    assert np.nanmax(report._curves.gradient_norms) < 2


def test_odd_parameters_are_measured():
    torch.manual_seed(0)
    tables = nn.ModuleList(nn.Embedding(rows, 8, sparse=True) for rows in (10, 5000))
    odd = nn.ParameterList(
        [torch.tensor(2.0), torch.zeros(0, 3), torch.randn(9, 5).T, torch.ones(3).double()]
    )
    outside = nn.Parameter(torch.ones(2))
    model = nn.ModuleList([tables, odd])
    optimizer = torch.optim.SGD([*model.parameters(), outside], lr=0.01)
    doctor = ravine.Doctor(optimizer, model)
    for _ in range(2):
        optimizer.zero_grad()
        whole = [table(torch.arange(table.num_embeddings)) for table in tables]
        loss = sum(tensor.square().sum() for tensor in (*whole, *odd, outside))
        loss.backward()
        optimizer.step()
        doctor.record(loss)
    curves = doctor.report()._curves
    assert curves.layers == ("0.0.weight", "0.1.weight", "1.0", "1.2", "1.3", "param_groups[0][6]")
    np.testing.assert_allclose(curves.update_ratio, 0.02 / 0.98, rtol=1e-4)


def test_a_compiled_step_is_watched_without_recompiling():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    doctor = ravine.Doctor(optimizer, model)
    graphs = []
    optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    train(model, optimizer, 2, doctor)
    compiled = len(graphs)
    train(model, optimizer, 10, doctor)
    assert (doctor.report()._curves.sampled_steps.tolist(), len(graphs)) == ([1, 9], compiled)


def test_stepping_in_backward_gets_a_note_and_no_false_finding():
    model = network()
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward()
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, 60, doctor)
    assert kinds(doctor.report()) == []
    assert "step_in_backward" in doctor.report().notes[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_report_is_possible_from_the_start(steps, tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, steps, doctor)
    report = doctor.report()
    report.save(tmp_path / "new" / "page.html")
    assert (report.findings, report.steps, len(report.notes)) == ([], steps, 1)
    assert report.notes[0] in (tmp_path / "new" / "page.html").read_text()


def test_a_closed_doctor_stops_watching():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, 5, doctor)
    doctor.close()
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    assert doctor.report().steps == 5
    with pytest.raises(RuntimeError, match="closed"):
        doctor.record(1.0)


def test_bad_arguments_are_named():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(TypeError, match="Optimizer as its optimizer, not Sequential"):
        ravine.Doctor(model, optimizer)
    with pytest.raises(TypeError, match="Module as its model, not generator"):
        ravine.Doctor(optimizer, model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        doctor.record(torch.ones(3))
    with pytest.raises(TypeError, match="not NoneType"):
        doctor.record(None)
    assert doctor.report().steps == 0
