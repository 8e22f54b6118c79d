"""`ravine explain`."""

import math
import re
from collections.abc import Iterable
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from ravine._cli.errors import user_errors
from ravine._cli.memory import DTYPES, DtypeOption
from ravine._compiler.expr import Space, Stored
from ravine._config.arguments import parse_arguments
from ravine._config.footprint import accessed, bytes_moved, bytes_per_element, on_a_matrix
from ravine._optimizer.language.sums import describe
from ravine._optimizer.options import one_of
from ravine._runtime.layout import Layout

_OPTIONS_HELP = "Its options, such as amsgrad=true, or for `fused`, optimizer=its.Path."
_GPU_HELP = "Count machine instructions for this NVIDIA GPU, such as sm_90."


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.HORIZONTALS, pad_edge=False, show_edge=False)


def _listed(arrays: Iterable[Stored]) -> str:
    names = (re.sub("'?(_codes|_scales)?$", "", array.name).replace("scratch ", "#") for array in arrays)
    return ", ".join(sorted(set(names)))


def _states(layout: Layout) -> Table:
    table = _table("State", "Role", "One value per", "Stored as", "Bytes")
    for name, (role, stored_as, _) in layout.states.items():
        first, *scales = arrays = stored_as.arrays(name)
        form = f"{first.dtype} codes, a scale for each {scales[0].span}" if scales else first.dtype
        shape = layout.of(name).shape
        extent = " x ".join(map(str, shape)) if name in layout.matrix_states else describe(first.space)
        size = bytes_per_element(arrays) * math.prod(shape) / math.prod(layout.shape)
        role_name = role.name.lower() if role else "statistic"
        table.add_row(name.rstrip("'"), role_name, extent, form, f"{size:.3g}")
    return table


def _stages(layout: Layout) -> Table:
    table = _table("Stage", "Runs over", "Reads", "Writes", "Sums into", "Bytes")
    for number, stage in enumerate(layout.program.stages, 1):
        arrays = (_listed(accessed(stage, operation)) for operation in ("load", "store", "sum"))
        moved = bytes_per_element(accessed(stage, "load", "store"))
        table.add_row(str(number), f"each {describe(stage.space)}", *arrays, f"{moved:.3g}")
        for array, _ in stage.transforms:
            table.add_row("", "torch code", _listed([array]), _listed([array]), "", "not counted")
    return table


def _costs(layout: Layout, gpu: str) -> Table:
    try:
        from ravine._backends.triton.cost import cost
    except ImportError as error:
        raise ValueError(f"--gpu needs Triton, which does not import ({error}).") from error
    table = _table("Stage", f"Instructions per parameter on {gpu}", "Registers", "Spilled bytes")
    for number, stage in enumerate(layout.program.stages, 1):
        instructions, registers, spilled = cost(stage.kernel, layout.grid(stage.space), gpu)
        shown = f"{instructions:.1f}" if instructions and stage.space is Space.ELEMENTS else "-"
        table.add_row(str(number), shown, str(registers), str(spilled))
    return table


def explain(
    name: Annotated[str, typer.Argument(help="An optimizer's name, such as lamb8bit.")],
    options: Annotated[list[str] | None, typer.Argument(help=_OPTIONS_HELP)] = None,
    dtype: DtypeOption = "fp32",
    dialect: Annotated[str | None, typer.Option(help="The tool whose meaning of the name to use.")] = None,
    gpu: Annotated[str | None, typer.Option(help=_GPU_HELP)] = None,
) -> None:
    """Show a rule's state, its kernels and the bytes that they move, for a large matrix."""
    with user_errors():
        given = parse_arguments(options, "options")
        weight_dtype = DTYPES[one_of(*DTYPES)("dtype", dtype)]
        optimizer, layout = on_a_matrix(name, weight_dtype, dialect=dialect, **given)
        costs = () if gpu is None else (_costs(layout, gpu), "")
    console = Console(markup=False, highlight=False)
    rows, columns = layout.shape
    console.print(f"{type(optimizer).__name__}, for a {dtype} matrix of {rows} x {columns}", style="bold")
    console.print("", _states(layout), "", _stages(layout), "", *costs)
    console.print(
        f"A step moves {bytes_moved(layout):.3g} bytes per parameter, and the state takes "
        f"{layout.state_bytes() / math.prod(layout.shape):.3g}. A # marks a value that one stage leaves for "
        "another."
    )
