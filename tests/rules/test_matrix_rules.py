"""Muon's matrices and iteration, and NorMuon, SOAP, GaLore and APOLLO against their references."""

import importlib

import pytest
import torch
from peers import emerging
from table import RULES, assert_follows, gradient, train, weights

import ravine
from ravine._rules import newton_schulz

USUAL = [(3.4445, -4.775, 2.0315)] * 5


def both(ours, theirs, shapes, tolerance, steps=10):
    runs = [train(build(weights(shapes)), steps) for build in (ours, theirs)]
    assert_follows(*runs, weights(shapes), tolerance)


@pytest.mark.parametrize(
    ("matrices", "shape", "pieces"),
    [
        ("stack", (4, 32, 64), lambda x: x.unbind()),
        ("rows 3", (96, 32), lambda x: x.chunk(3)),
        (
            "Stack  columns 32 16 16",
            (2, 24, 64),
            lambda x: [part for each in x for part in each.split([32, 16, 16], 1)],
        ),
        ("8x8: stack; 12x4x3: rows 2", (12, 4, 3), lambda x: x.chunk(2)),
    ],
)
def test_each_matrix_of_a_parameter_steps_as_if_alone(matrices, shape, pieces):
    (whole,) = weights([shape])
    alone = [torch.nn.Parameter(piece.detach().clone()) for piece in pieces(whole)]
    start = [piece.detach().clone() for piece in alone]
    whole.grad = gradient(shape, 0)
    for param, grad in zip(alone, pieces(whole.grad), strict=True):
        param.grad = grad.clone()
    ravine.Muon([whole], matrices=matrices).step()
    ravine.Muon(alone).step()
    assert_follows(pieces(whole), alone, start, 1e-3)


@pytest.mark.parametrize("matrices", ["rows 5", "rows 10 10", "row 3", "rows 0", "x" * 20_000])
def test_matrices_that_do_not_fit_are_refused(matrices):
    with pytest.raises(ValueError, match="matrices"):
        ravine.Muon(weights([(96, 32)]), matrices=matrices)


@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (520, 1100), (600, 520)])
@pytest.mark.parametrize(
    "steps",
    [USUAL, newton_schulz.polar_express(5), newton_schulz.polar_express(9)],
    ids=["usual", "polar 5", "polar 9"],
)
def test_steps_on_the_gram_matrix_give_the_plain_steps_result(shape, steps):
    """On singular values that span six decades, as a momentum's do."""
    left, _, right = torch.linalg.svd(gradient(shape, 0).double(), full_matrices=False)
    values = torch.logspace(0, -6, min(shape), dtype=torch.float64)
    values /= values.norm()
    x = (left * values @ right)[None]
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    expected = left * values @ right
    precisions = [(torch.float32, 2e-3)] + [(torch.float16, 0.1)] * (max(shape) < 300 and len(steps) == 5)
    for dtype, tolerance in precisions:
        actual = newton_schulz.iterate(x.to(dtype), steps, uses_gram=True)[0].double()
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def products(request, monkeypatch):
    """The dtype that large matrices are multiplied in, whatever this CPU has."""
    monkeypatch.setattr(newton_schulz, "has_bf16_products", lambda: request.param == torch.bfloat16)
    return request.param


def in_plain_steps(x, steps):
    """torch's iteration, in the dtype of x."""
    x = x / x.norm()
    for a, b, c in steps:
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@pytest.mark.parametrize("steps", [USUAL, newton_schulz.polar_express(5)], ids=["usual", "polar"])
@pytest.mark.parametrize("spectrum", ["flat", "power law", "large rows"])
@pytest.mark.parametrize("is_tall", [False, True])
def test_the_iteration_is_as_accurate_as_torchs(products, is_tall, spectrum, steps):
    """Over 16 matrices, since one matrix's rounding errors vary by a quarter."""
    batch, ranks = gradient((16, 128, 256), 0), torch.arange(1, 129)
    if spectrum == "power law":
        batch = gradient((16, 128, 128), 1, 1) / ranks @ batch
    if spectrum == "large rows":
        batch /= ranks[:, None] ** 2
    batch = batch.bfloat16()
    exact, torchs = (torch.stack([in_plain_steps(x, steps) for x in b]) for b in (batch.double(), batch))
    ours = newton_schulz.orthogonalised(batch.mT.contiguous() if is_tall else batch, steps, 1e-7, 3.0)
    assert ours.dtype == products
    error = ((ours.mT if is_tall else ours).double() / 3 - exact).norm()
    assert error < (1.05 if products == torch.bfloat16 else 0.05) * (torchs - exact).norm()


@pytest.mark.parametrize("shape", [(2, 520, 800), (1, 600, 520)])
def test_panels_give_the_whole_products_on_any_number_of_threads(products, shape, threads):
    batch, results = gradient(shape, 0).bfloat16(), []
    for count in (1, 3):
        threads(count)
        results.append(newton_schulz.orthogonalised(batch.clone(), USUAL[:2], 1e-7, 1.0))
    exact = torch.stack([in_plain_steps(x, USUAL[:2]) for x in batch.double()])
    assert (results[0] - exact).norm() < (0.01 if products == torch.bfloat16 else 1e-5) * exact.norm()
    # A last bit of bf16 would show in the weights. In fp32 the order of addition is the BLAS library's.
    torch.testing.assert_close(*results, rtol=0, atol=0 if products == torch.bfloat16 else 1e-6)


@pytest.mark.parametrize("ns_steps", [0, 5])
def test_muon_is_torchs(products, ns_steps):
    options = {"lr": 0.01, "ns_steps": ns_steps}
    shapes = [(128, 256), (256, 128), (128, 128)]
    both(lambda p: ravine.Muon(p, **options), lambda p: torch.optim.Muon(p, **options), shapes, 0.02, steps=3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("has_instructions", "is_enabled", "limit", "side", "dtype"),
    [
        (True, True, "DEFAULT", 128, torch.bfloat16),
        (True, True, "AVX512_CORE_BF16", 128, torch.bfloat16),
        (True, True, "DEFAULT", 127, torch.float32),
        (True, True, "avx2", 128, torch.float32),
        (True, False, "DEFAULT", 128, torch.float32),
        (False, True, "DEFAULT", 128, torch.float32),
    ],
)
def test_bf16_is_used_only_where_it_is_fast(has_instructions, is_enabled, limit, side, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    # No steps, or oneDNN might read the limit and keep it.
    assert newton_schulz.orthogonalised(gradient((1, 200, side), 0), [], 1e-7, 1.0).dtype == dtype


def test_polar_express_is_emerging_optimizers():
    theirs = emerging("orthogonalized_optimizers").Muon
    options = {"lr": 0.01, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}
    both(
        lambda params: ravine.Muon(
            params, polar_express=True, ns_steps=6, adjust_lr_fn="spectral_unclamped", **options
        ),
        lambda params: theirs(
            params,
            coefficient_type="polar_express",
            num_ns_steps=6,
            scale_mode="unit_rms_norm",
            fp32_matmul_prec="highest",
            **options,
        ),
        [(64, 160), (96, 48)],
        0.02,
    )


def test_betas_and_eps_of_a_group_without_muon_are_adamws():
    options = {"lr": 0.01, "betas": (0.7, 0.8), "eps": 1e-2, "weight_decay": 0.1}
    both(
        lambda p: ravine.Muon([{"params": p, "use_muon": False, **options}]),
        lambda p: torch.optim.AdamW(p, **options),
        [(8, 9)],
        1e-4,
    )


def test_normuon_is_emerging_optimizers_on_matrices_that_are_not_wide():
    """For wide ones that package normalises columns, and the paper rows."""
    theirs = emerging("orthogonalized_optimizers.adaptive_muon").AdaptiveMuon
    options = {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.1, "nesterov": False, "beta2": 0.7}
    both(
        lambda params: ravine.NorMuon(params, **options),
        lambda params: theirs(
            params,
            moment2_method="normuon",
            coefficient_type="simple",
            extra_scale_factor=0.2,
            fp32_matmul_prec="highest",
            **options,
        ),
        [(160, 16), (48, 48)],
        0.01,
    )


def test_normuon_normalises_a_convolutions_output_channels():
    convolution, matrix = (train(RULES["NorMuon"].build(weights([s])), 3) for s in ((80, 2, 3, 3), (80, 18)))
    assert_follows(convolution, matrix, weights([(80, 18)]), 0.01)


@pytest.mark.parametrize("kl", [False, True])
def test_soap_is_emerging_optimizers(kl):
    """That package renews the bases on every step."""
    theirs = emerging("soap.soap").SOAP
    options = {
        "lr": 0.01,
        "betas": (0.8, 0.9),
        "shampoo_beta": 0.85,
        "eps": 0.02,
        "weight_decay": 0.1,
        "use_kl_shampoo": kl,
    }
    with torch.compiler.set_stance("force_eager"):
        both(
            lambda p: ravine.SOAP(p, precondition_frequency=1, **options),
            lambda p: theirs(p, **options),
            [(12, 12), (12, 12), (9, 9)],
            0.01,
        )


def test_soap_without_factors_is_adamw():
    options = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.02, "weight_decay": 0.1}
    both(
        lambda p: ravine.SOAP(p, max_precond_dim=8, **options),
        lambda p: torch.optim.AdamW(p, **options),
        [(12, 20), (5,)],
        1e-4,
    )


def test_soaps_state_has_the_stated_size():
    optimizer = ravine.SOAP(weights([(64, 256)]), max_precond_dim=100, state_format="8bit")
    train(optimizer, 1)
    saved = optimizer.state_dict()["state"][0]
    assert {key: tuple(value.shape) for key, value in saved.items() if key[0] in "LRQ"} == {
        "L": (64, 64),
        "Q_L": (64, 64),
    }
    assert saved["exp_avg_codes"].dtype == torch.int8


LOW_RANK = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.05}


def grouped(**own):
    return lambda params: [{"params": params[:-1], "rank": 6, "scale": 0.7, **own}, {"params": params[-1:]}]


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right"])
@pytest.mark.parametrize("correct_bias", [True, False])
def test_galore_is_galore_torchs(proj_type, correct_bias):
    theirs, groups = (
        importlib.import_module("galore_torch").GaLoreAdamW,
        grouped(update_proj_gap=4, proj_type=proj_type),
    )
    options = LOW_RANK | {"correct_bias": correct_bias}
    both(
        lambda p: ravine.GaLore(groups(p), **options),
        lambda p: theirs(groups(p), no_deprecation_warning=True, **options),
        [(24, 40), (40, 24), (16, 16)],
        2e-3,
    )


@pytest.mark.parametrize(
    ("own", "options"),
    [
        # The two draw other projections after the first.
        ({"proj": "random", "update_proj_gap": 100, "scale_type": "channel"}, {}),
        ({"proj": "svd", "update_proj_gap": 4, "scale_type": "tensor"}, {"scale_front": True}),
        (
            {"proj": "svd", "update_proj_gap": 4, "scale_type": "channel"},
            {"disable_nl": True, "correct_bias": False},
        ),
    ],
)
def test_apollo_is_apollo_torchs(own, options):
    theirs, groups = importlib.import_module("apollo_torch").APOLLOAdamW, grouped(proj_type="std", **own)
    both(
        lambda p: ravine.APOLLO(groups(p), **LOW_RANK, **options),
        lambda p: theirs(groups(p), **LOW_RANK, **options),
        [(24, 40), (40, 24), (16, 16)],
        2e-3,
    )


@pytest.mark.parametrize("name", ["normuon", "soap", "kl_soap", "galore", "apollo"])
def test_adamws_settings_translate_and_train(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    options = ravine.translate(torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.2), name)
    assert (options["lr"], options["weight_decay"]) == (0.01, 0.2)
    optimizer, inputs, losses = ravine.create(name, model, **options), torch.randn(64, 8), []
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 3]
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((model(inputs) - inputs[:, :1].sin()).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
