"""Times the kernels' plans on a GPU, and fits the cost models' constants to them.

`time` needs a GPU, and adds its rows to a file. `fit` needs none, and takes the rows of
any number of GPUs. The constants that it prints go in each family's `model.Constants`.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.programs import case as cases
from jax_cutensor import _shim
from jax_cutensor._algorithms.bench import Bench
from jax_cutensor._algorithms.direct import algorithm as direct
from jax_cutensor._algorithms.direct import launch as direct_launch
from jax_cutensor._algorithms.direct import model as direct_model
from jax_cutensor._algorithms.kernels.plan import KernelPlan
from jax_cutensor._algorithms.kernels.product import Product
from jax_cutensor._algorithms.plans import RefusedError
from jax_cutensor._algorithms.tiled import algorithm as tiled
from jax_cutensor._algorithms.tiled import model, search
from jax_cutensor._algorithms.tiled.layout import Layout
from jax_cutensor._hardware import Hardware
from jax_cutensor._pair import Pair, Subscripts
from jax_cutensor._primitive.definition import to_pair

# This pulls a constant that the timings say little of back towards its present value.
_PRIOR = 0.05


def _pair(row: dict[str, Any]) -> Pair:
    lhs, rhs = map(jax.ShapeDtypeStruct, row["shapes"], map(jnp.dtype, row["dtypes"]))
    return to_pair(
        lhs,
        rhs,
        subscripts=Subscripts(*row["subscripts"].replace("->", ",").split(",")),
        conjugate=(False, False),
        dtype=jnp.dtype(jnp.promote_types(lhs.dtype, rhs.dtype)),
        precision="default",
    ).canonical()


def _direct_plans(pair: Pair, hardware: Hardware) -> list[KernelPlan]:
    return [plan for _, plan in direct.ranked(Product.of(pair), hardware, None)]


def _direct_estimator(
    product: Product, fields: dict[str, Any], hardware: Hardware
) -> Callable[[direct_model.Constants], float]:
    plan = direct_launch.Plan(**fields)
    return functools.partial(direct_model.milliseconds, product, plan, hardware)


def _tiled_plans(pair: Pair, hardware: Hardware) -> list[KernelPlan]:
    if hardware.arithmetic_ms(pair) <= 2 * hardware.memory_ms(pair.bytes):
        with contextlib.suppress(RefusedError):
            return [
                x.plan for x in tiled.candidates(pair, hardware, None, search.THOROUGH)
            ]
    return []  # They do not compete for it.


def _tiled_estimator(
    product: Product, fields: dict[str, Any], hardware: Hardware
) -> Callable[[model.Constants], float]:
    tiling = tiled.Tiled().restore(fields).tiling
    layout = Layout(product, tiling)
    parts = model.Traffic.of(product, layout.tile), layout.share, layout.footprint()

    def milliseconds(constants: model.Constants) -> float:
        costs = model.Costs(product, tiling, *parts, hardware, constants)
        cycles = costs.cycles(tiling.blocks_per_processor, tiling.stages, tiling.chunks)
        return model.milliseconds(cycles, hardware)

    return milliseconds


class Family(NamedTuple):
    plans: Callable[[Pair, Hardware], list[KernelPlan]]
    estimator: Callable[[Product, dict[str, Any], Hardware], Callable[[Any], float]]
    constants: Any


FAMILIES = {
    "direct": Family(_direct_plans, _direct_estimator, direct_model.FITTED),
    "tiled": Family(_tiled_plans, _tiled_estimator, model.FITTED),
}


def _timings(
    case: cases.Case, family: Family, gpu: jax.Device, most: int
) -> Iterator[dict[str, Any]]:
    row: dict[str, Any] = {
        "subscripts": case.subscripts,
        "shapes": case.shapes,
        "dtypes": [jnp.dtype(dtype).name for dtype in case.dtypes],
    }
    pair, hardware = _pair(row), Hardware.of(gpu)
    plans: list[Any] = family.plans(pair, hardware)[:most]
    if not plans:
        return
    for plan in plans:
        plan.prefetch(pair)
    bench = Bench(pair, gpu, leader=None)
    bench.allocate(pair.tensors, max(plan.workspace(pair) for plan in plans))
    for plan in plans:
        bench.times.clear()  # Or a slow plan would be timed with less care.
        bench.time(plan)
        if plan in bench.times:
            yield row | {
                "plan": dataclasses.asdict(plan),
                "hardware": dataclasses.asdict(hardware),
                "ms": bench.times[plan],
            }


def fit(rows: Sequence[dict[str, Any]], family: Family) -> tuple[Any, float, float]:
    """The best constants, and the typical relative error before and with them."""
    estimators = [
        family.estimator(
            Product.of(_pair(row)), row["plan"], Hardware(**row["hardware"])
        )
        for row in rows
    ]
    measured = np.array([row["ms"] for row in rows])

    def constants(changes: Any) -> Any:
        return family.constants._make((np.exp(changes) * family.constants).tolist())

    def errors(changes: Any) -> Any:
        tried = constants(changes)
        return np.log([estimate(tried) for estimate in estimators] / measured)

    start = np.zeros(len(family.constants))
    best = scipy.optimize.least_squares(
        lambda x: np.concatenate([errors(x), _PRIOR * x]), start, max_nfev=30
    ).x
    before, after = (float(np.sqrt(np.mean(errors(x) ** 2))) for x in (start, best))
    return constants(best), before, after


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    parser.epilog = __doc__
    add = parser.add_argument
    add("what", choices=["time", "fit"])
    add("rows", type=Path, help="the timings, as JSON lines")
    add("cases", type=Path, nargs="*", help="the files of pairs to time")
    add("--tilings", type=int, default=20, help="the most for one pair")
    add("--family", choices=FAMILIES, default="tiled", help="each needs its own rows")
    arguments = parser.parse_args(argv)
    family = FAMILIES[arguments.family]
    if arguments.what == "fit":
        rows = [*map(json.loads, arguments.rows.read_text().splitlines())]
        found, before, after = fit(rows, family)
        print(*(f"{name} = {x:.3g}" for name, x in found._asdict().items()), sep="\n")
        print(f"{len(rows)} timings, off by {before:.0%} before and {after:.0%} now")
        return 0
    if (gpu := _shim.local_gpu()) is None or not arguments.cases:
        parser.error("timing needs an NVIDIA GPU, and a file of cases")
    with jax.enable_x64(True), arguments.rows.open("a") as file:
        for case in (case for path in arguments.cases for case in cases.load(path)):
            for row in _timings(case, family, gpu, arguments.tilings):
                print(json.dumps(row), file=file, flush=True)
    return 0
