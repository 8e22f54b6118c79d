"""Moves values between the lanes of several vectors, in few two-source shuffles."""

from collections.abc import Callable, Sequence

from ravine._backends.llvm.builder import Builder, Value


def _picked(build: Builder, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """These lanes, counted through all the vectors."""
    lanes, result = len(picks), vectors[0]
    places = [pick % lanes for pick in picks]
    for number, vector in enumerate(vectors[1:], 1):
        pairs = zip(picks, places, strict=True)
        chosen = (lanes + pick % lanes if pick // lanes == number else at for pick, at in pairs)
        result, places = build.shuffle(result, chosen, vector), list(range(lanes))
    return result


def _regrouped(build: Builder, vectors: Sequence[Value], source_of: Callable[[int], int]) -> list[Value]:
    lanes = vectors[0].lanes
    starts = range(0, len(vectors) * lanes, lanes)
    return [_picked(build, vectors, [source_of(start + lane) for lane in range(lanes)]) for start in starts]


def _smallest_factor(count: int) -> int:
    return next(factor for factor in range(2, count + 1) if count % factor == 0)


def deinterleaved(build: Builder, vectors: Sequence[Value]) -> list[Value]:
    """Of n vectors in a row, result k gets every nth entry from entry k on. A prime factor at a time."""
    if len(vectors) == 1:
        return list(vectors)
    ways, lanes = _smallest_factor(len(vectors)), vectors[0].lanes
    runs = [
        _regrouped(build, vectors[start : start + ways], lambda at: at % lanes * ways + at // lanes)
        for start in range(0, len(vectors), ways)
    ]
    streams = [deinterleaved(build, stream) for stream in zip(*runs, strict=True)]
    return [plane for planes in zip(*streams, strict=True) for plane in planes]


def interleaved(build: Builder, planes: Sequence[Value]) -> list[Value]:
    """Undoes `deinterleaved`."""
    if len(planes) == 1:
        return list(planes)
    ways, lanes = _smallest_factor(len(planes)), planes[0].lanes
    streams = [interleaved(build, planes[start::ways]) for start in range(ways)]
    runs = zip(*streams, strict=True)
    regrouped = (_regrouped(build, run, lambda at: at % ways * lanes + at // ways) for run in runs)
    return [vector for run in regrouped for vector in run]


def reduced(build: Builder, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Of n vectors of n lanes, lane k gets the reduction of vector k. That takes 3 operations for each."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) > 0:
        low = [lanes + lane - half if lane & half else lane for lane in range(lanes)]
        high, pairs = [lane + half for lane in low], zip(vectors[:half], vectors[half:], strict=True)
        vectors = [combine(build.shuffle(x, low, y), build.shuffle(x, high, y)) for x, y in pairs]
    return vectors[0]
