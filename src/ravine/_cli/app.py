"""The `ravine` program."""

import typer

from ravine._cli import run
from ravine._cli.bench import bench
from ravine._cli.check import check
from ravine._cli.compare import compare
from ravine._cli.convert import convert
from ravine._cli.explain import explain
from ravine._cli.list import list_names
from ravine._cli.memory import memory
from ravine._cli.translate import translate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Fused PyTorch optimizers at any state precision."""


app.command(context_settings=run.SETTINGS)(run.run)
app.command()(compare)
app.command()(translate)
app.command()(check)
app.command()(convert)
app.command()(bench)
app.command("list")(list_names)
app.command()(memory)
app.command()(explain)
