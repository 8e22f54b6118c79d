"""Fills a history from an optimizer's step hooks. It only ever reads the run."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from ravine._advice.doctor.history import Elements, Floats, History, Layer, Sample
from ravine._advice.doctor.norms import NormReader, Reading
from ravine._advice.doctor.replay import Replay, Replayer
from ravine._advice.doctor.sampling import Probe, Sampler, sum_over
from ravine._runtime.layout import dtype_name

# Sampled steps thin out as the run goes on: a million steps leave about 130 samples.
SHORTEST_INTERVAL, STEPS_PER_INTERVAL = 8, 12
# Losses and norms wait on their device and are fetched together, so that the host rarely has to wait.
FETCH_EVERY = 64


class Unfetched(NamedTuple):
    loss: Tensor | float
    lrs: list[float]
    reader: NormReader | None
    reading: Reading


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a hook. Doing so on every call would cost as much as the hook itself."""
    disabled = torch.compiler.disable(hook)
    return lambda *arguments: (disabled if torch.compiler.is_compiling() else hook)(*arguments)


class CarryOver:
    """Made after a step, to see whether its gradient is still there when the next one arrives.

    One backward pass that finds it cleared is enough: in a GAN, or with accumulation, the others do not.
    """

    def __init__(self, param: Tensor) -> None:
        self.found: list[bool] = []

        @unserializable_hook  # type: ignore[untyped-decorator]
        def before_accumulation(_: Tensor) -> None:
            if all(self.found):
                self.found.append(param.grad is not None and bool(param.grad.any()))

        self.hook = param.register_hook(before_accumulation)


class Recorder:
    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.optimizer, self.model = optimizer, model
        self.history = History()
        self.peak_lrs: list[float] = []
        self.sampler = Sampler([])
        self._replayer = Replayer(optimizer)
        self._all_norms = self._loudest_norms = NormReader([])
        self._without_gradient: list[Probe] = []
        self._model_parameters: list[tuple[str, Tensor]] = []
        self._signature: object = None
        self._start: Floats = np.zeros(0)
        self._steps = self._next_sample = 0
        self._unfetched: list[Unfetched] = []
        self._carry_over: CarryOver | None = None
        self._awaiting_gradient: tuple[int, Floats, Floats] | None = None
        self._observe, self.after_step = _uncompiled(self._observe_start), _uncompiled(self._observe_end)
        self._clear_step()

    def _clear_step(self) -> None:
        self._stepping = False
        self._norms: tuple[NormReader | None, Reading] = None, []
        self._before: Floats | None = None
        self._replay: Replay | None = None

    @property
    def recorded(self) -> int:
        return len(self.history.losses) + len(self._unfetched)

    def before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._observe()

        def observed() -> Any:
            """With a closure, as in Lightning, the gradients only come to exist inside the step."""
            loss = closure()
            self._observe()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def _observe_start(self) -> None:
        if self._stepping:  # a second call of the closure, or a subclass that calls its parent's step
            return
        # A fused optimizer under GradScaler gets scaled gradients, and is called even after an overflow.
        if getattr(self.optimizer, "found_inf", False):
            return
        scale = getattr(self.optimizer, "grad_scale", None)
        self._clear_step()
        self.end_carry_over()
        self._stepping = True
        sampled = self._steps >= self._next_sample
        if sampled:
            self._next_sample = self._steps + max(SHORTEST_INTERVAL, self._steps // STEPS_PER_INTERVAL)
            self._watch_current_parameters()
        if not self.sampler.layers:
            return
        if self._without_gradient:
            self._note_first_gradients()
        reader = self._all_norms if sampled else self._loudest_norms
        if reading := reader.read(scale):
            self._norms = reader, reading
        if self._awaiting_gradient is not None:
            self._finish_sample(*self._awaiting_gradient, 1.0 if scale is None else float(scale))
        if sampled:
            with torch.no_grad():
                self._loudest_norms = reader.loudest(reading)
                self._before = self.sampler.weights()
                self._replay = self._replayer.begin(self._steps, self.sampler.probes)

    def _note_first_gradients(self) -> None:
        for probe in self._without_gradient:
            probe.layer.had_gradient = probe.param.grad is not None
        self._without_gradient = [probe for probe in self._without_gradient if not probe.layer.had_gradient]

    def _observe_end(self, *_: object) -> None:
        """For a subclass that calls its parent's step this runs twice, and the later reading stands."""
        self._steps += self._stepping
        self._stepping = False
        if self._before is not None:
            with torch.no_grad():
                step = self.recorded + 1
                self._awaiting_gradient = step, self._before, self.sampler.weights()
                if self._replay is not None and (replayed := self._replay.compare(step)):
                    self.history.replays[step] = replayed
            if not self._carry_over and (param := self._smallest_with_gradient()) is not None:
                self._carry_over = CarryOver(param)

    def _smallest_with_gradient(self) -> Tensor | None:
        probes = (probe for probe in self.sampler.probes if probe.layer.group is not None)
        params = (probe.param for probe in probes if not probe.sharded and probe.param.requires_grad)
        dense = (param for param in params if param.grad is not None and not param.grad.is_sparse)
        return min(dense, key=Tensor.numel, default=None)

    def end_carry_over(self) -> None:
        if self._carry_over:
            self._carry_over.hook.remove()
            self.history.carried_over += self._carry_over.found[-1:]  # nothing if no gradient has come
            self._carry_over = None

    @torch.no_grad()
    def _finish_sample(self, step: int, before: Floats, after: Floats, scale: float) -> None:
        self._awaiting_gradient = None
        elements = Elements(self._start, before, after, self.sampler.gradients() / scale)
        self.history.samples.append(Sample(step, self.sampler.layers, self.sampler.counts, elements))

    def add_loss(self, loss: Tensor | float) -> None:
        mesh = self.sampler.mesh
        if mesh is not None:
            loss = sum_over(mesh, torch.as_tensor(loss, dtype=torch.float32) / mesh.size())
        lrs = [1.0 if (lr := group.get("lr")) is None else float(lr) for group in self.optimizer.param_groups]
        self._unfetched.append(Unfetched(loss, lrs, *self._norms))
        self._clear_step()
        if len(self._unfetched) >= FETCH_EVERY:
            self.fetch()

    def fetch(self) -> None:
        """Moves the waiting losses and norms into the history."""
        waiting, self._unfetched = self._unfetched, []
        for reader, alike in itertools.groupby(waiting, key=lambda each: each.reader):
            steps = list(alike)
            totals = reader.totals([step.reading for step in steps]) if reader else None
            for step in steps:
                self.history.add_step(float(step.loss), max(step.lrs), *(next(totals) if totals else ()))
                self.peak_lrs = list(map(max, itertools.zip_longest(self.peak_lrs, step.lrs, fillvalue=0.0)))

    def _watch_current_parameters(self) -> None:
        """Frameworks swap parameters after construction, and users add groups and unfreeze layers."""
        groups = self.optimizer.param_groups
        group_of = {id(param): index for index, group in enumerate(groups) for param in group["params"]}
        if self._signature != (group_of, self._traits()):
            self._model_parameters = list(self.model.named_parameters())
            self._signature = group_of, self._traits()
            self._watch(Sampler(self._trainable(group_of)))

    def _traits(self) -> list[object]:
        return [(param.requires_grad, param.device, param.dtype) for _, param in self._model_parameters]

    def _trainable(self, group_of: dict[int, int]) -> Iterator[Probe]:
        named = {id(param): (name, param) for name, param in self._model_parameters}
        for index, group in enumerate(self.optimizer.param_groups):
            for place, param in enumerate(group["params"]):
                named.setdefault(id(param), (f"param_groups[{index}][{place}]", param))
        for order, (name, param) in enumerate(named.values()):
            is_trainable = param.requires_grad and not nn.parameter.is_lazy(param)
            if is_trainable and param.is_floating_point() and (size := param.numel()):
                dtype = dtype_name(param.dtype)
                yield Probe(param, Layer(name, order, size, param.ndim > 1, dtype, group_of.get(id(param))))

    @torch.no_grad()
    def _watch(self, sampler: Sampler) -> None:
        known_starts = self.sampler.stretches(self._start)
        self.sampler = sampler
        # A tensor outside the optimizer may pile up gradients for ever, so it has no part in the norm.
        self._without_gradient = [probe for probe in sampler.probes if probe.layer.group is not None]
        self._all_norms = NormReader(self._without_gradient)
        self._start = sampler.weights() if sampler.layers else np.zeros(0)
        for name, start in sampler.stretches(self._start).items():
            if len(known_starts.get(name, ())) == len(start):
                start[:] = known_starts[name]
