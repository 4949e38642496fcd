"""Times whole networks beside jnp.einsum and cuQuantum, or checks their slicing."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Options, Report, Suite, agreement, overridden, timing
from benchmarks.programs import lattices
from benchmarks.suites import paths
from jax_cutensor import contract, explain


class Case(NamedTuple):
    """It is raced on `optimize`'s path too or, if it has a `limit` in bytes, sliced."""

    title: str
    network: lattices.Network
    optimize: str = "cuquantum"
    limit: int | None = None


_LARGE = Case("8 x 8 lattice of bond 8", lattices.square_lattice(8, 8))
_SMALL = Case("3 x 3 lattice of bond 4", lattices.square_lattice(3, 4), "greedy")
_AMPLITUDE = "amplitude of a 25-qubit circuit, 200 tensors"
_CASES = {
    "full": {
        "lattice": _LARGE,
        "circuit": Case(_AMPLITUDE, lattices.circuit_amplitude(5, 200)),
        "sliced": _LARGE._replace(limit=64 << 20),
    },
    "tiny": {
        "lattice": _SMALL,
        "circuit": Case("4 qubits", lattices.circuit_amplitude(2, 14), "greedy"),
        "sliced": _SMALL._replace(limit=256),
    },
}


def _operands(shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Scaled so that the mean square of the result is 1."""
    random = np.random.default_rng(0)
    return [
        jnp.asarray(
            random.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
            * np.float32(0.5**0.5 * np.prod(shape) ** -0.25)
        )
        for shape in shapes
    ]


def _cuquantum(
    subscripts: str, operands: list[jax.Array]
) -> tuple[timing.Batch, complex]:
    """Its own path, tuned, and in TF32 like the others."""
    import cupy
    from cuquantum import ComputeType, tensornet

    network = tensornet.Network(
        subscripts,
        *(cupy.asarray(np.asarray(x)) for x in operands),
        options={"compute_type": ComputeType.COMPUTE_TF32, "blocking": "auto"},
    )
    network.contract_path()
    network.autotune(iterations=3)

    def run(calls: int) -> None:
        for _ in range(calls):
            network.contract()
        cupy.cuda.runtime.deviceSynchronize()

    return run, complex(network.contract())


def _race(case: Case, report: Report) -> None:
    add_row = report.table(
        "network | `contract` | its search, s | `contract`, cuQuantum's path"
        " | `jnp.einsum`, cuQuantum's path | `jnp.einsum`, its own path | cuQuantum"
    )
    subscripts, shapes = case.network
    operands = _operands(shapes)
    _, _, seconds = paths.timed_search(case.network, "auto")
    path, *_ = paths.timed_search(case.network, case.optimize)
    ours, theirs = (functools.partial(f, subscripts) for f in (contract, jnp.einsum))
    functions = {
        "contract": ours,
        "contract, rival path": functools.partial(ours, optimize=path),
        "jnp.einsum, rival path": functools.partial(theirs, optimize=path),
        "jnp.einsum, own path": theirs,
    }
    compiled = timing.compile_all(functions.values(), *operands)
    programs = dict(zip(functions, compiled, strict=True))
    batches = {key: timing.jax_batch(f, *operands) for key, f in programs.items()}
    values = {key: complex(f(*operands)) for key, f in programs.items()}
    if jax.default_backend() == "gpu" and importlib.util.find_spec("cuquantum"):
        try:
            batches["cuQuantum"], values["cuQuantum"] = _cuquantum(subscripts, operands)
        except Exception as error:  # Its errors have no common base.
            report.note(f"{case.title}: cuQuantum failed: {error!r:.200}")
    times = timing.milliseconds(batches)
    first, *others = (times.get(x, "not measured") for x in [*programs, "cuQuantum"])
    add_row(case.title, first, f"{seconds:.1f}", *others)
    # Every step rounds to TF32, and the terms cancel.
    agree = np.allclose([*values.values()], values["contract"], atol=0, rtol=0.05)
    found = ", ".join(f"{x:.4g}" for x in values.values())
    report.check(agree, f"{case.title}: the values are {found}.", is_noted=True)


def _sliced_gradient(case: Case, report: Report) -> None:
    subscripts, shapes = case.network
    operands = _operands(shapes)

    def value(limit: int | None, *arrays: jax.Array) -> jax.Array:
        keywords: Any = {"precision": "highest", "max_intermediate_bytes": limit}
        return jnp.real(contract(subscripts, *arrays, **keywords))

    both = (functools.partial(value, bound) for bound in (None, case.limit))
    gradients = (jax.value_and_grad(f, range(len(shapes))) for f in both)
    programs = timing.compile_all(gradients, *operands)
    error = agreement.largest_error(*(f(*operands) for f in programs))
    slices = explain(
        subscripts, *operands, precision="highest", max_intermediate_bytes=case.limit
    ).slices
    whole, sliced = (f.memory_analysis().temp_size_in_bytes >> 20 for f in programs)
    note = (
        f"{case.title}: within {case.limit:,} bytes, it takes {slices} slices. Its "
        f"value and gradient then need {sliced} MiB of temporaries, against {whole} "
        f"without the limit, and agree to {error:.1e}."
    )
    report.check(error < 1e-3, note, is_noted=True)


def _run(cases: dict[str, Case], options: Options, report: Report) -> None:
    (case,) = cases.values()
    (_sliced_gradient if case.limit else _race)(overridden(case, options), report)


_OPTIONS = {"--optimize": {"help": "a search to stand in for cuQuantum's"}}
SUITE = Suite(_run, _CASES, _OPTIONS, is_isolated=True)
