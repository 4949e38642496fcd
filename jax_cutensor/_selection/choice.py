"""Chooses the plan for a canonical pair: by the options, the rules, or measurement."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator

import jax

from jax_cutensor import _shim
from jax_cutensor._options import Options
from jax_cutensor._pair import Pair
from jax_cutensor._routes import RefusedError, cutensor, kernel, xla
from jax_cutensor._selection import rules, tuning
from jax_cutensor._selection.decision import Contest, Decision


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a pair will run.

    Attributes:
      gpu: the device to plan and measure on, or `None` to decide without one.
      is_imagined: whether the decision is only to be explained, for a nominal GPU.
      obstacle: why it cannot be run shard by shard, if that is so.
      runs_here: whether the program is for a GPU of this process.
    """

    is_cuda: bool
    gpu: jax.Device | None
    is_imagined: bool = False
    obstacle: str | None = None
    runs_here: bool = False

    @classmethod
    def of_program(cls, is_cuda: bool, is_exported: bool) -> "Target":
        runs_here = is_cuda and not is_exported
        gpu = _shim.local_gpu() if runs_here else None
        # Other processes must lower the same program as this one.
        is_alone = gpu is not None and jax.process_count() == 1
        return cls(is_cuda, gpu if is_alone else None, runs_here=gpu is not None)

    def require_usable(self, options: Options) -> None:
        """Raises `RefusedError` if only XLA can run anything there."""
        if not self.is_cuda:
            raise RefusedError("the program is not for an NVIDIA GPU")
        if self.obstacle:
            raise RefusedError(self.obstacle)
        if options.route == "auto" and self.gpu is not None:
            _require_cutensor()

    def load_cutensor(self) -> None:
        """Raises if it is missing: one process of many may not turn to XLA alone."""
        if self.runs_here:
            _shim.load_cutensor()


def choose(pair: Pair, options: Options, target: Target) -> Decision:
    if pair.is_empty:
        return Decision(xla.Plan(fuse=True), "a tensor is empty")
    if options.route == "xla":
        return Decision(xla.Plan(fuse=True), "route='xla'")
    try:
        target.require_usable(options)
        return _on_one_gpu(pair, options, target)
    except RefusedError as refusal:
        require_auto(options, refusal)
        return Decision(xla.Plan(fuse=True), str(refusal))


def require_auto(options: Options, refusal: RefusedError) -> None:
    """A route that was named never falls back."""
    if options.route != "auto":
        raise ValueError(
            f"route={options.route!r} cannot run this contraction: {refusal}. "
            "route='auto' would leave it to XLA."
        ) from None


def whole_to_xla(
    pair: Pair, options: Options, target: Target, *, knows_shards: bool
) -> str | None:
    """Why a pair that is yet to be divided among devices is XLA's, if it is.

    Where the shards are not known, finding them costs the persistent cache. So what
    the rules leave to XLA as a whole is not looked at again.
    """
    if pair.is_empty or options.route == "xla":
        return choose(pair, options, target).reason
    try:
        target.require_usable(options)
    except RefusedError as refusal:
        return str(refusal)
    if not pair.is_static:
        return "its extents are symbolic"
    screened = None if knows_shards else rules.screen(pair, options)
    return screened.reason if isinstance(screened, Decision) else None


def _on_one_gpu(pair: Pair, options: Options, target: Target) -> Decision:
    contest = rules.screen(pair, options)
    if isinstance(contest, Decision):
        return contest
    by_rule = functools.partial(_by_rule, pair, options, target)
    if target.gpu is None or options.is_repeatable or rules.is_small(pair):
        return by_rule(contest)
    return tuning.decide(pair, target.gpu, options, contest, by_rule)


def _by_rule(
    pair: Pair, options: Options, target: Target, contest: Contest
) -> Decision:
    """The first route that is favoured and can run. One that was named must."""
    limit, reason = options.workspace_limit, contest.without_xla

    def on_kernel(plan: kernel.Plan, why: str) -> Decision:
        if not target.is_imagined:
            plan.image(pair)
        return Decision(plan, why)

    def on_cutensor(why: str) -> Decision:
        plan = cutensor.default_plan(pair, target.gpu, limit)
        may_widen = plan.widen or (target.gpu is None and not target.is_imagined)
        if options.route == "auto" and pair.width.name == "bfloat16" and may_widen:
            if not reason:  # Widening would cost more than the rules expect to gain.
                raise RefusedError("cuTENSOR may lack this layout in bfloat16")
            plan = dataclasses.replace(plan, widen=True)
        return Decision(plan, why)

    obstacle = "only a measurement could favour another route"

    @contextlib.contextmanager
    def unless_refused() -> Iterator[None]:
        nonlocal obstacle
        try:
            yield
        except RefusedError as refusal:
            if options.route != "auto":
                raise
            obstacle = str(refusal)

    attempts = []
    if contest.cutensor and (why := reason or rules.favours_cutensor(pair)):
        attempts.append(functools.partial(on_cutensor, why))
    if contest.kernel:
        with unless_refused():
            hardware = _hardware(options, target)
            plan, nominal_ms = kernel.candidates(pair, hardware, limit)[0]
            if why := reason or rules.favours_kernel(pair, nominal_ms):
                place = 0 if rules.is_near_the_floor(pair, nominal_ms) else 1
                attempts.insert(place, functools.partial(on_kernel, plan, why))
    for attempt in attempts:
        with unless_refused():
            return attempt()
    return Decision(xla.Plan(), obstacle)


def _hardware(options: Options, target: Target) -> kernel.Hardware:
    if target.is_imagined:
        return kernel.NOMINAL
    if target.gpu is None and options.route == "auto":
        raise RefusedError("a kernel would tie the program to this process's GPU")
    return kernel.hardware_of(target.gpu)


def _require_cutensor() -> None:
    try:
        _shim.load_cutensor()
    except _shim.MissingCutensorError as error:
        _warn_once(f"{error}. Until then, jax_cutensor runs everything through XLA.")
        raise RefusedError("cuTENSOR is not installed") from None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
