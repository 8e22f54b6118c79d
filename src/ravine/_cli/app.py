"""The `ravine` program."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Fused PyTorch optimizers at any state precision."""
