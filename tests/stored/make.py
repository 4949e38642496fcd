"""Adds the exported programs that `programs/` lacks: `python -m tests.stored.make`.

Run it on the oldest JAX, with no GPU. A file that exists stands for what users have
kept, so it is never made again.
"""

from pathlib import Path

import jax
import pytest

from jax_cutensor import _shim
from tests import stand_in
from tests.programs import PROGRAMS, export

FOLDER = Path(__file__).with_name("programs") / f"v{_shim.FORMAT_VERSION}"


def add(name, platforms):
    if not (path := FOLDER / name).exists():
        path.write_bytes(export(name, platforms))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of ours.
    FOLDER.mkdir(parents=True, exist_ok=True)
    add("kernel", ["cuda"])  # The stand-in's kernels are files of this process.
    with pytest.MonkeyPatch.context() as patch, stand_in.activate(patch):
        for name in PROGRAMS:
            add(name, ["cpu", "cuda"])
