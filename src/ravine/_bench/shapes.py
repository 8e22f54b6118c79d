"""The parameter shapes that the benchmark steps."""

Shapes = list[tuple[int, ...]]


def _gpt(width: int, layers: int) -> Shapes:
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer: Shapes = [*matrices, *[(columns,) for _, columns in matrices], *[(width,)] * 4]
    return [(50257, width), (1024, width), *layer * layers, (width,), (width,)]


SHAPES: dict[str, Shapes] = {
    "gpt2": _gpt(768, 12),  # 124M weights
    "1b": _gpt(2048, 18),
    "tiny": _gpt(64, 2)[1:],
    "lora": [(16, 768), (768, 16)] * 250,
    "host": [(16,)] * 1000,  # next to no arithmetic, which leaves the time spent around it
}
