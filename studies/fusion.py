"""Fuses every optimizer of torch, timm and pytorch_optimizer that runs with its default options.

    python -m studies.fusion [--speed | --sample] [NAME...] > docs/fused-optimizers.md

Each is checked against its original for 40 steps of a falling lr, on other shapes and gradients than `fuse`
uses. `--speed` times every fused optimizer, and `--sample` every fourth.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import inspect
import io
import itertools
import pkgutil
import re
import sys
import time
import timeit
import types
import warnings
from pathlib import Path
from statistics import median

import torch

import ravine
from ravine._bench.shapes import SHAPES as MODELS
from ravine._demo.results import state_bytes

SHAPES = ((160, 192), (160, 192), (192, 130), (48, 48), (37,), (37,), (192,))


def timm_modules():
    """Without the rest of timm, which needs torchvision."""
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
    for each in pkgutil.iter_modules(package.__path__):
        if not each.name.startswith(("_", "optim_factory")):
            yield importlib.import_module(f"timm_optim.{each.name}")


def classes():
    found = {}
    modules = [("torch.optim", torch.optim), *(("timm.optim", each) for each in timm_modules())]
    for label, module in [*modules, ("pytorch_optimizer", importlib.import_module("pytorch_optimizer"))]:
        for name, cls in sorted(vars(module).items()):
            is_own = inspect.isclass(cls) and cls.__module__.startswith(module.__name__)
            if (
                is_own
                and issubclass(cls, torch.optim.Optimizer)
                and cls not in (torch.optim.Optimizer, *found.values())
            ):
                found[f"{label}.{name}"] = cls
    return found


def built(cls, shapes):
    generator = torch.Generator().manual_seed(0)
    optimizer = cls([torch.nn.Parameter(0.05 * torch.randn(shape, generator=generator)) for shape in shapes])
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def flat(optimizer):
    return torch.cat([param.detach().double().flatten() for param in params_of(optimizer)])


def trained(optimizer, steps=40):
    for step in range(steps):
        for index, param in enumerate(params_of(optimizer)):
            drift, noise = (
                torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
                for seed in (index + 50, 100 * step + index + 100)
            )
            param.grad = 0.03 * (0.5 * drift + noise)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group.get("lr") and group["lr"] * 0.98
    return flat(optimizer)


def outcome(cls):
    """None if the original does not run; otherwise why it is not fused, or its difference and the
    time to fuse."""
    try:
        trained(built(cls, [(12, 16), (16, 12), (7,)]), 3)
    except Exception:
        return None
    optimizer, begun = built(cls, SHAPES), time.perf_counter()
    try:
        ravine.fuse(optimizer)
    except ValueError as error:
        return {
            "reason": re.sub(
                r"Cannot fuse \w+: it |(, in `.*| \(.*)?\. Use it as it is\.", "", str(error), flags=re.DOTALL
            ),
            "error": str(error),
        }
    seconds = time.perf_counter() - begun
    start, expected = flat(built(cls, SHAPES)), trained(built(cls, SHAPES))
    with warnings.catch_warnings(record=True, action="always") as caught:
        error = ((trained(optimizer) - expected).abs() - 4e-7 * expected.abs()).clamp(min=0).sort().values
    # A last bit can turn the sign of an element's step.
    difference = float(error[: -len(error) // 1000].norm() / (expected - start).norm().clamp(min=1e-30))
    return {
        "difference": difference,
        "seconds": seconds,
        "unfused": [str(each.message) for each in caught if "unfused" in str(each.message)],
    }


@functools.cache
def noise():
    return [torch.empty(shape).normal_() for shape in MODELS["gpt2"]]


def speed(cls):
    """The fused step's share of the original's time."""
    gc.collect()  # The previous optimizer refers to itself, and holds gigabytes.
    params = [torch.nn.Parameter(0.02 * each) for each in noise()]
    for param, each in zip(params, noise(), strict=True):
        param.grad = 0.01 * each.roll(1)
    optimizer = cls(params)
    getattr(optimizer, "train", lambda: None)()

    def fastest(steps):
        optimizer.step()  # It makes the state, or the kernels.
        return min(timeit.repeat(optimizer.step, number=1, repeat=steps))

    original = fastest(2)
    ravine.fuse(optimizer)
    return fastest(2) / original


def bytes_of_state(cls):
    plain, quantized = (
        built(cls, [(256, 512)] * 2),
        ravine.fuse(built(cls, [(256, 512)] * 2), state_format="8bit"),
    )
    for each in (plain, quantized):
        trained(each, 3)
    return [state_bytes(each) / (2 * 256 * 512) for each in (plain, quantized)]


def main(*words):
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)
    torch.compiler.set_stance("force_eager")  # A few would compile parts of their step for minutes.
    names, results = [word for word in words if not word.startswith("--")], {}
    timed = itertools.cycle(["--speed" in words or "--sample" in words] + ["--speed" in words] * 3)
    for name, cls in classes().items():
        if not names or name in names:
            with contextlib.redirect_stdout(io.StringIO()):
                if (result := outcome(cls)) and "difference" in result:
                    result |= {
                        "bytes": bytes_of_state(cls),
                        "share": speed(cls) if next(timed) else None,
                    }
            if result:
                results[name] = result
                print(name, result, file=sys.stderr, flush=True)
    fused = {name: each for name, each in results.items() if "difference" in each}
    shares = [each["share"] for each in fused.values() if each["share"]]
    print(
        f"# Fused optimizers\n\n`python -m studies.fusion {' '.join(words)}` writes this page. "
        "[Fusing](fuse.md#how-well-it-works) explains it.\n"
    )
    print(f"Of {len(results)} optimizers, {len(fused)} are fused.", end=" ")
    print(
        "The largest difference from an original is "
        f"{max(each['difference'] for each in fused.values()):.1g} of the distance moved."
    )
    print(
        f"Fusing takes {median(seconds := [each['seconds'] for each in fused.values()]):.1f} s, and "
        f"{max(seconds):.1f} s at most.",
        end=" ",
    )
    print(
        f"Of the {len(shares)} timed, the median takes {median(shares):.2f} of the original's time."
        if shares
        else ""
    )
    print("\n| Fused | Speed-up | State, bytes per parameter | With `8bit` |\n|---|---|---|---|")
    for name, each in fused.items():
        gain = f"{1 / each['share']:.1f}" if each["share"] else ""
        print(
            f"| `{name}`{' (some steps run unfused)' * bool(each['unfused'])} | {gain} | "
            f"{each['bytes'][0]:.1f} | {each['bytes'][1]:.1f} |"
        )
    print("\n| Not fused | Because it |\n|---|---|")
    for name in [name for name in results if name not in fused]:
        print(f"| `{name}` | {results[name]['reason']} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
