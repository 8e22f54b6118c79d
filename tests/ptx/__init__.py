"""Runs compiled PTX on a CPU, through Triton's own launcher. `emulator.Emulator` is the way in."""
