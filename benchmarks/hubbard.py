"""Times the effective Hamiltonian of two-site DMRG, on a Hubbard cylinder's sectors.

Each step runs on `route="cutensor"`, on the best of the libraries ("libraries", which
is `auto` without our kernels), and on `auto`. Their results are compared.
"""

import argparse
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from jax_cutensor import _shim, options, sparse
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.target import Target
from jax_cutensor._options import Options
from jax_cutensor._tuning import chooser
from jax_cutensor.sparse import BlockSparse, _algorithms
from jax_cutensor.sparse._algorithms import kernels

# The subscripts of each step, its operator, and whether that is the first operand.
_STEPS = [
    ("awb,bstc->awstc", 0, True),
    ("awstc,wxus->auxtc", 1, False),
    ("auxtc,xyvt->auvyc", 1, False),
    ("auvyc,dyc->auvd", 2, False),
]


class Case(NamedTuple):
    """A bond of about so many states, with charges up to `reach` either way.

    With no `reach`, nothing is conserved but the parity of the particles.
    """

    bond: int
    reach: int = 6
    dtype: str = "float64"
    is_gradient: bool = False
    shows_tiles: bool = False


_SIZES = {
    "full": {
        "1000": Case(1000, shows_tiles=True),
        "4000": Case(4000, shows_tiles=True),
        "gradient": Case(1000, is_gradient=True),
        "complex": Case(1000, dtype="complex128", shows_tiles=True),
        "large": Case(2000, reach=0, shows_tiles=True),
        "tiny": Case(60),
    },
    "tiny": {
        "value": Case(5, reach=1),
        "gradient": Case(4, reach=0, dtype="complex128", is_gradient=True),
    },
}


def _axes(case: Case) -> list[tuple[list[int], list[int]]]:
    """The charges and extents of a bond, a site and an MPO's bond."""
    if not case.reach:
        return [([0, 1], [case.bond // 2] * 2), ([0, 1], [2, 2]), ([0, 1], [2, 4])]
    span = np.arange(-case.reach, case.reach + 1)
    particles, spin = (x.ravel() for x in np.meshgrid(span, span, indexing="ij"))
    weights = np.exp(-(particles**2) / 6 - spin**2 / 7) * ((particles + spin) % 2 == 0)
    extents = np.round(case.bond * weights / weights.sum()).astype(int)
    # One integer holds both charges: thousands of particles, and twice the spin.
    charges = (1000 * particles + spin)[extents > 0]
    return [
        (charges.tolist(), extents[extents > 0].tolist()),
        ([-1000, 1, -1, 1000], [1] * 4),
        ([0, 1001, 999, -999, -1001], [2, 4, 4, 4, 4]),
    ]


def tensors(case: Case) -> Iterator[BlockSparse]:
    """The left environment, the MPO's tensor, the right environment, and the state."""
    bond, site, mpo = _axes(case)
    noise = np.random.default_rng(0).standard_normal((2, 100_003))
    values = noise[0] + 1j * noise[1] if "complex" in case.dtype else noise[0]
    for axes, signs in [
        ([bond, mpo, bond], [1, 1, -1]),
        ([mpo, mpo, site, site], [-1, 1, 1, -1]),
        ([bond, mpo, bond], [-1, -1, 1]),
        ([bond, site, site, bond], [1, 1, 1, -1]),
    ]:
        charges, sections = zip(*axes, strict=True)
        keys = sparse.allowed_blocks(charges, signs, modulus=None if case.reach else 2)
        blocks = {}
        for index, key in enumerate(keys):
            shape = [s[i] for s, i in zip(sections, key, strict=True)]
            blocks[key] = np.resize(values[index:][: np.prod(shape)], shape)
        yield BlockSparse.from_blocks(sections, blocks)


def _step(subscripts: str, is_gradient: bool) -> Callable[..., Any]:
    def product(lhs: BlockSparse, rhs: BlockSparse) -> Any:
        return sparse.contract(subscripts, lhs, rhs)

    def gradients(lhs: BlockSparse, rhs: BlockSparse) -> Any:
        result, pull_back = jax.vjp(product, lhs, rhs)
        return result, pull_back(result)

    return gradients if is_gradient else product


def _whole(*operands: BlockSparse) -> BlockSparse:
    *operators, state = operands
    for subscripts, index, is_first in _STEPS:
        pair = (operators[index], state) if is_first else (state, operators[index])
        state = sparse.contract(subscripts, *pair)
    return state


@contextlib.contextmanager
def _contending(name: str, choices: list[Any]) -> Iterator[None]:
    """Traces and lowers as that contender, and lists the problems and their plans."""
    algorithms, choose = _algorithms.FOR_PAIRS, chooser.choose
    if name == "libraries":
        algorithms = tuple(each for each in algorithms if each.route != "kernel")

    def noted(problem: Any, *arguments: Any) -> Any:
        decision = choose(problem, *arguments)
        choices.append((problem, decision.plan))
        return decision

    with (
        options(route="cutensor" if name == "cutensor" else "auto"),
        mock.patch.object(_algorithms, "FOR_PAIRS", algorithms),
        mock.patch.object(chooser, "choose", noted),
    ):
        yield


@jax.jit
def _difference(one: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.abs(one - other).max() / jnp.abs(other).max()


def _error(result: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    return float(np.max([_difference(*pair) for pair in pairs]))


def _race(
    label: str, function: Callable[..., Any], operands: Sequence[Any]
) -> tuple[dict[str, float], float, Any, list[Any]]:
    """The times, the largest disagreement, `auto`'s result, and its choices."""
    names = ["cutensor"] * bool(_shim.local_gpu()) + ["libraries", "auto"]
    programs = {}
    for name in names:
        choices: list[Any] = []
        with _contending(name, choices):
            lowered = jax.jit(functools.partial(function)).lower(*operands)
        programs[name] = lowered.compile()
    result = programs["auto"](*operands)
    error = float(np.max([_error(programs[n](*operands), result) for n in names[:-1]]))
    ms = timing.milliseconds(
        {name: timing.jax_batch(run, *operands) for name, run in programs.items()}
    )
    print(f"  {label:18}", _columns(ms), f"  differ by {error:.0e}", flush=True)
    return ms, error, result, choices


def _columns(ms: dict[str, float]) -> str:
    times = "  ".join(f"{name} {each:8.3f}" for name, each in ms.items())
    return f"{times} ms  {next(iter(ms.values())) / ms['auto']:5.1f}x"


def _show_tiles(problem: Any, operands: Sequence[Any], expected: Any) -> float:
    """Times each candidate of the best kernel by itself, beside its estimate."""
    target = Target.on([], Options())
    ranked = min(
        filter(None, (each.candidates(problem, target) for each in kernels.KERNELS)),
        key=lambda candidates: candidates[0][0],
    )
    arrays, errors = [operand.data for operand in operands], []
    for _, plan in ranked:
        compiler.prefetch(plan.variant(problem), plan.architecture)
    for estimate, plan in ranked:
        run = jax.jit(functools.partial(plan.emit, problem, name=str(plan)))
        errors.append(_error(run(*arrays), expected))
        ms = timing.milliseconds({"": timing.jax_batch(run, *arrays)})[""]
        print(
            f"      {ms:8.3f} ms, estimated {estimate:8.3f}, {errors[-1]:.0e}: {plan}"
        )
    return float(np.max(errors))


def _run(case: Case, shows_tiles: bool) -> float:
    """Prints a case's times, and returns its largest disagreement."""
    *operators, state = operands = list(tensors(case))
    steps, errors = [], []
    for number, (subscripts, index, is_first) in enumerate(_STEPS):
        pair = (operators[index], state) if is_first else (state, operators[index])
        ms, error, result, choices = _race(
            subscripts, _step(subscripts, case.is_gradient), pair
        )
        state = result[0] if case.is_gradient else result
        for problem, plan in choices:
            print(f"    {problem.dense.subscripts} on {plan}")
        if shows_tiles and case.shows_tiles and number != 2:  # That is like the second.
            errors.append(_show_tiles(choices[0][0], pair, state))
        steps.append(ms)
        errors.append(error)
    print(f"  {'their sum':18}", _columns({n: sum(s[n] for s in steps) for n in ms}))
    if not case.is_gradient and case.reach:
        errors.append(_race("as one program", _whole, operands)[1])
    return float(np.max(errors))


def _time_new_structures(case: Case) -> None:
    for growth in (1.1, 1.2, 1.3):
        *operators, state = tensors(case._replace(bond=int(growth * case.bond) + 1))
        seconds = []
        for subscripts, index, is_first in _STEPS:
            pair = (operators[index], state) if is_first else (state, operators[index])
            start = time.perf_counter()
            state = jax.block_until_ready(sparse.contract(subscripts, *pair))
            seconds.append(f"{time.perf_counter() - start:.3f}")
        print(f"a new structure, bond {state.shape[0]}: {', '.join(seconds)} s a step")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=_SIZES, default="full")
    parser.add_argument("--case", action="append", help="run only those so named")
    parser.add_argument(
        "--tiles", action="store_true", help="also time each candidate of a kernel"
    )
    parsed = parser.parse_args(arguments)
    cases = _SIZES[parsed.size]
    if unknown := set(parsed.case or ()) - set(cases):
        parser.error(f"there is no case {min(unknown)!r}, only {', '.join(cases)}")
    if parsed.tiles and not _shim.local_gpu():
        parser.error("--tiles needs an NVIDIA GPU")
    errors = []
    with jax.enable_x64(True):
        print(jax.devices()[0].device_kind)
        for name in parsed.case or cases:
            print(f"{name}: {cases[name]}", flush=True)
            errors.append(_run(cases[name], parsed.tiles))
        _time_new_structures(next(iter(cases.values())))
    return 0 if np.max(errors) < 1e-11 else 1


if __name__ == "__main__":
    sys.exit(main())
