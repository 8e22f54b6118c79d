"""`ravine run`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from ravine._cli.errors import user_errors
from ravine._compat import startup

# Everything after the command's name is the command's own, `--help` included.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
_COMMAND_HELP = "Such as: trl sft --config sft.yaml, or train.py --lr 1e-4."


def run(command: Annotated[list[str], typer.Argument(help=_COMMAND_HELP)]) -> None:
    """Run a training command, in which a config may then name ravine's optimizers: optim: ravine_lion8bit."""
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    with user_errors():
        # The programs of ravine's own environment are found even if it is not activated.
        search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        if not (program := shutil.which(command[0], path=search)):
            advice = "Write the command as you would without `ravine run`."
            raise ValueError(f"There is no program {command[0]!r}. {advice}")
        paths = filter(None, [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if os.name == "nt":  # where exec returns to the shell at once
            raise typer.Exit(subprocess.call([program, *command[1:]], env=environment))
        os.execve(program, [program, *command[1:]], environment)
