"""Runs the programs of this environment as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

BIN = Path(sys.executable).parent


def command(*words, folder, **variables):
    """The output of a command that must succeed."""
    path = os.pathsep.join([str(BIN), os.environ["PATH"]])
    result = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=os.environ | {"PATH": path} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout


def yaml_file(path, config):
    path.write_text(yaml.safe_dump(config))
    return path
