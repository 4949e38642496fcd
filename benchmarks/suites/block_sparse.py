"""Times the effective Hamiltonian of two-site DMRG, on a Hubbard cylinder's sectors.

Each step runs on `route="cutensor"`, on the best of the libraries ("libraries", which
is `auto` without our kernels), and on `auto`. Their results are compared.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutensor
from benchmarks.harness import Options, Report, Suite, timing
from benchmarks.programs.hubbard import Case as Model
from benchmarks.programs.hubbard import tensors
from jax_cutensor import _options, _shim, sparse
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.target import Target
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
_LARGEST_DISAGREEMENT = 1e-11


class Case(NamedTuple):
    title: str
    model: Model
    is_gradient: bool = False


_CASES = {
    "full": {
        "1000": Case("χ = 1000", Model(1000)),
        "4000": Case("χ = 4000", Model(4000)),
        "gradient": Case("χ = 1000, value and gradient", Model(1000), is_gradient=True),
        "complex": Case("χ = 1000, complex128", Model(1000, dtype="complex128")),
        "two-sectors": Case("χ = 2000 in only two sectors", Model(2000, reach=0)),
        "60": Case("χ = 60, whose blocks are tiny", Model(60)),
    },
    "tiny": {
        "value": Case("χ = 5", Model(5, reach=1)),
        "gradient": Case(
            "χ = 4, gradient", Model(4, 0, "complex128"), is_gradient=True
        ),
    },
}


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
        jax_cutensor.options(route="cutensor" if name == "cutensor" else "auto"),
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
    function: Callable[..., Any], operands: Sequence[Any]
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
    return ms, error, result, choices


def _show_tiles(
    problem: Any, operands: Sequence[Any], expected: Any, report: Report
) -> float:
    """Times each candidate of the best kernel by itself, beside its estimate."""
    target = Target.on([], _options.Options())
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
        report.note(
            f"{plan}: {ms:.3f} ms, estimated {estimate:.3f}, off by {errors[-1]:.0e}"
        )
    return float(np.max(errors))


def _measure(
    name: str, case: Case, shows_tiles: bool, report: Report
) -> dict[str, float]:
    """The times of the four steps as one program or, failing that, their sums."""
    add_step = report.table(
        "case | step | ms | the best library's | cuTENSOR's | they differ by | plans"
    )

    def record(step: str, ms: dict[str, float], error: float, plans: str) -> None:
        times = (ms.get(x, "") for x in ("auto", "libraries", "cutensor"))
        add_step(name, step, *times, f"{error:.0e}", plans)
        report.check(error < _LARGEST_DISAGREEMENT, f"{name}, {step}: they differ")

    *operators, state = operands = list(tensors(case.model))
    steps = []
    for number, (subscripts, index, is_first) in enumerate(_STEPS):
        pair = (operators[index], state) if is_first else (state, operators[index])
        ms, error, result, choices = _race(_step(subscripts, case.is_gradient), pair)
        state = result[0] if case.is_gradient else result
        record(f"`{subscripts}`", ms, error, "; ".join(str(x) for _, x in choices))
        # The third step is like the second.
        if shows_tiles and not case.is_gradient and number != 2:
            report.note(f"The candidates for {name}, `{subscripts}`:")
            error = _show_tiles(choices[0][0], pair, state, report)
            report.check(error < _LARGEST_DISAGREEMENT, f"{name}: a candidate differs")
        steps.append(ms)
    if case.is_gradient or not case.model.reach:
        return {contender: sum(x[contender] for x in steps) for contender in ms}
    ms, error, *_ = _race(_whole, operands)
    record("as one program", ms, error, "")
    return ms


def _run(cases: dict[str, Case], options: Options, report: Report) -> None:
    if options.tiles and not _shim.local_gpu():
        report.skip("--tiles needs an NVIDIA GPU.")
        return
    add_case = report.table("case | ms | cuTENSOR's | speed")
    with jax.enable_x64(True):
        for name, case in cases.items():
            ms = _measure(name, case, options.tiles, report)
            theirs = ms.get("cutensor")
            rivalry = (theirs, theirs / ms["auto"]) if theirs else ("", "")
            add_case(case.title, ms["auto"], *rivalry)


_TILES = {"action": "store_true", "help": "also time each candidate of a kernel"}
SUITE = Suite(_run, _CASES, {"--tiles": _TILES})
