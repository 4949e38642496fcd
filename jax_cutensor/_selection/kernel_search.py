"""Times the likeliest tilings of our own kernels."""

import collections
import contextlib
import math

import jax

from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, kernel
from jax_cutensor._selection import costs, measurement
from jax_cutensor._selection.setbacks import Setbacks

_SHORTLIST = 7
_NO_CHANCE = 1.3  # Times the best estimate.
_HOPELESS = 5.0  # Times the floor, by the cost model. The other routes then do better.


def shortlist(pair: Pair, gpu: jax.Device, options: Options) -> list[kernel.Plan]:
    """The plans to time, whose kernels start to compile."""
    candidates = kernel.candidates(
        pair, kernel.hardware_of(gpu), options.workspace_limit
    )
    has_rivals = options.route == "auto"
    if has_rivals and candidates[0].nominal_ms > _HOPELESS * costs.floor_ms(pair):
        raise RefusedError("no tiling should come near the floor")
    # The model errs alike on tilings of one kind, so each kind gets a turn first.
    seen: collections.Counter[object] = collections.Counter()
    ranks = {}
    for plan, nominal_ms in candidates:
        tiling = plan.tiling
        kind = tiling.on_tensor_cores, tiling.stages == 1
        shape = *kind, tiling.is_staged, tiling.threads, tiling.blocks_per_processor
        if nominal_ms < _NO_CHANCE * candidates[0].nominal_ms:
            ranks[plan] = seen[kind] > 0, seen[shape]
            seen.update([kind, shape])
    plans = sorted(ranks, key=ranks.__getitem__)[:_SHORTLIST]
    for plan in plans:
        plan.prefetch(pair)
    return plans


def prepare(pair: Pair, gpu: jax.Device, options: Options) -> None:
    """Starts what `time_plans` would wait for."""
    with contextlib.suppress(RefusedError):
        shortlist(pair, gpu, options)


def time_plans(
    pair: Pair, gpu: jax.Device, options: Options, setbacks: Setbacks
) -> dict[kernel.Plan, float]:
    plans = shortlist(pair, gpu, options)
    workspace = max(plan.workspace(pair) for plan in plans)
    bench = measurement.Bench(gpu, pair.tensors, workspace)
    times: dict[kernel.Plan, float] = {}

    def time(plan: kernel.Plan) -> None:
        with setbacks.skipping(plan):
            to_beat = min(times.values(), default=math.inf)
            times[plan] = bench.milliseconds(plan, pair, to_beat)

    for plan in plans:
        time(plan)
    if not times:
        raise RefusedError(
            f"every kernel failed, the last with: {setbacks.messages[-1]}"
        )
    # The number of blocks needs no compile, and the model is least sure of it.
    for plan in min(times, key=times.__getitem__).with_other_grids(pair, gpu):
        time(plan)
    return times
