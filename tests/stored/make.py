"""Adds the exported programs that `programs/` lacks: `python -m tests.stored.make`.

Run it on the oldest JAX, with no GPU, and with NVRTC 13.0, since a driver refuses PTX
that is newer than itself. A file that exists stands for what users have kept,
so it is never made again.
"""

from pathlib import Path

import jax
import pytest

from tests import stand_in
from tests.programs import PROGRAMS, export

FOLDER = Path(__file__).with_name("programs")


def add(name, platforms):
    if not (path := FOLDER / f"v{PROGRAMS[name].format}" / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(export(name, platforms))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of ours.
    for name in ("kernel", "kernel_sum", "block_kernel", "fermion_kernel"):
        add(name, ["cuda"])  # The stand-in's kernels are files of this process.
    with pytest.MonkeyPatch.context() as patch, stand_in.activate(patch):
        for name in PROGRAMS:
            add(name, ["cpu", "cuda"])
