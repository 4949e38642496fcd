"""What we need from JAX that has no stable spelling.

It holds for JAX 0.10.2 to 0.12.2. Check it for each new JAX, together with
`_program/hijax.py` and `_explain/gradients.py`. Where it reads JAX's private state, it
has a safe answer and a warning for a JAX that has moved that state, and
`tests/project/test_jax_internals.py` fails on such a JAX.
"""

import inspect
import logging
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.layout import Format
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, primitives
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jax_cutensor._dtypes import DType
from jax_cutensor._errors import warn_once

# The `inline=` with which a `jit` leaves no trace in the enclosing jaxpr.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# The parameters that trace a custom derivative rule on demand, and return its jaxpr.
RULE_TRACERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk")
# The parameter that holds a `custom_vjp`'s backward rule, as a Python function.
BACKWARD_RULE = "bwd"

_JITTED = type(jax.jit(lambda: None))
_JIT_KEYWORDS = set(inspect.signature(jax.jit).parameters) - {"fun"}

# The module and the name of the function that lowers a whole program.
_LOWERING_MODULE, _LOWERING = "jax._src.interpreters.pxla", "lower_sharding_computation"

# Reading JAX's private state raises one of these if that state has moved.
_MOVED = (AttributeError, ImportError, LookupError, TypeError, ValueError)

with jax.core.eval_context():
    _EVALUATING = core.find_top_trace(())

_logger = logging.getLogger("jax_cutensor")


def warn_of_a_move(error: Exception) -> None:
    """The warning never names the cause, so that several moves give only one."""
    _logger.info("Could not read JAX's private state: %r", error)
    warn_once(
        f"jax_cutensor does not recognise the internals of JAX {jax.__version__}. "
        "Results are still right, but may take more time and memory. Upgrade "
        "jax_cutensor, or install an earlier JAX."
    )


def is_staging() -> bool:
    """Whether primitives are being recorded in a jaxpr, as under `jit`, and not run."""
    if core.find_top_trace(()) is _EVALUATING:  # That is far quicker to tell.
        return False
    return bool(core.unsafe_am_i_under_a_jit_DO_NOT_USE())  # type: ignore[attr-defined]


def evaluates_constants() -> bool:
    """Whether work on known arrays gives known arrays, as it does outside `jit`."""
    return not is_staging() or bool(jax.config.values["eager_constant_folding"])


def is_debugging() -> bool:
    """Whether a flag asks JAX to show or to check each value as it is computed."""
    config: Any = jax.config
    return bool(
        config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    )


def is_for_one_device(sharding: Any) -> bool:
    """Whether a concrete array's sharding names one device, and no mesh."""
    if test := getattr(jax.sharding, "is_single_device_sharding", None):
        return bool(test(sharding))
    return isinstance(sharding, jax.sharding.SingleDeviceSharding)


def trace_of(tracer: Any) -> Any:
    """The trace that made a tracer, or `None` if this JAX does not say."""
    try:
        return tracer._trace
    except _MOVED as error:
        warn_of_a_move(error)
        return None


def concrete_value(array: Any) -> Any:
    """An array's value, even under an eager `grad`. It is `None` if it is not known."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array


def with_equations(closed: Any, equations: list[JaxprEqn]) -> Any:
    """A jaxpr, with or without constants, that has other equations."""
    if isinstance(closed, Jaxpr):
        return closed.replace(eqns=equations)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=equations))


class Jitted(NamedTuple):
    """What `jax.jit` was given."""

    function: Callable[..., Any]
    signature: inspect.Signature | None
    keywords: dict[str, Any]


def as_jitted(fn: Any) -> Jitted | None:
    """The arguments that made `fn`, if `jax.jit` made it and they can be read."""
    if type(fn) is not _JITTED:
        return None
    try:
        return _read_jitted(fn)
    except _MOVED as error:
        warn_of_a_move(error)
        return None


def _read_jitted(jitted: Any) -> Jitted | None:
    info = jitted._jit_info
    if info.use_resource_env:  # It is the older `pjit`, which reads another mesh.
        return None
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    names_of_flags = ("keep_unused", "device", "backend", "inline")
    keywords = {name: getattr(info, name) for name in names + names_of_flags}
    keywords["compiler_options"] = dict(info.compiler_options_kvs)
    for side in ("in", "out"):
        layouts = getattr(info, f"{side}_layouts_leaves")
        shardings = getattr(info, f"{side}_shardings_leaves")
        tree = getattr(info, f"{side}_shardings_treedef")
        keywords[f"{side}_shardings"] = tree.unflatten(
            sharding if layout is None else Format(layout, sharding)
            for layout, sharding in zip(layouts, shardings, strict=True)
        )
    if keywords.keys() != _JIT_KEYWORDS:  # A copy would lose an argument that is new.
        raise TypeError(f"jit's keywords differ by {keywords.keys() ^ _JIT_KEYWORDS}")
    return Jitted(jitted._fun, info.fun_signature, keywords)


def convert(x: jax.Array, dtype: DType, *, weak_type: bool) -> jax.Array:
    """`x.astype(dtype)`, but able to make a weak type."""
    if (x.dtype, jax.typeof(x).weak_type) == (dtype, weak_type):
        return x
    converted: jax.Array = primitives.convert_element_type_p.bind(
        x, new_dtype=dtype, weak_type=weak_type, sharding=None
    )
    return converted


def as_cast(equation: JaxprEqn, source: Var) -> JaxprEqn:
    """An equation that defines the same variable, by converting `source`."""
    out: Any = equation.outvars[0].aval
    cast: JaxprEqn = equation.replace(
        primitive=primitives.convert_element_type_p,
        invars=[source],
        params={"new_dtype": out.dtype, "weak_type": out.weak_type, "sharding": None},
    )
    return cast


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, makes each array vary over all the axes that any does.

    The transpose of this cast is the `psum` that a replicated operand's gradient needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if axes == union else lax.pcast(x, tuple(sorted(union - axes)), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def are_placed_alike(lhs: Any, rhs: Any) -> bool:
    """Whether two abstract values are undivided, on the active mesh, in one memory."""
    mesh = jax.sharding.get_abstract_mesh()
    return (
        lhs.sharding.mesh == rhs.sharding.mesh == mesh
        and not any(lhs.sharding.spec.partitions + rhs.sharding.spec.partitions)
        and lhs.manual_axis_type == rhs.manual_axis_type
        and lhs.memory_space == rhs.memory_space
    )


def has_pending_reduction(
    lhs: jax.Array, rhs: jax.Array, out_sharding: NamedSharding | None
) -> bool:
    """Whether a type is `reduced` or `unreduced`, which needs the dot's own rules."""
    specs = [] if out_sharding is None else [out_sharding.spec]
    return _is_pending([jax.typeof(lhs), jax.typeof(rhs)], *specs)


def _is_pending(types: list[Any], *specs: Any) -> bool:
    parts = [part for t in types for part in (t.sharding.spec, t.manual_axis_type)]
    return any(part.reduced or part.unreduced for part in (*parts, *specs))


def compiles_apart(primitive: Primitive) -> bool:
    """Whether the primitive's jaxprs are for a kernel compiler or for the host."""
    return primitive.name in ("pallas_call", "core_map", "mpmd_map", "compute_on")


def is_compiled_apart(equation: JaxprEqn) -> bool:
    """Whether the equation, with any jaxpr in it, is for a kernel compiler or host."""
    place = getattr(equation.ctx, "compute_type", None)
    return compiles_apart(equation.primitive) or place not in (None, "device")


def is_on_the_host(equation: JaxprEqn) -> bool:
    """Whether `compute_on` sends the equation, with any jaxpr in it, to the CPU."""
    places = (
        equation.params.get("compute_type"),
        getattr(equation.ctx, "compute_type", None),
    )
    return "device_host" in places


def is_plain_dot(dot: JaxprEqn) -> bool:
    """Whether a `dot_general` asks nothing about where and in what order it sums."""
    types: list[Any] = [x.aval for x in (*dot.invars, *dot.outvars)]
    return not (
        is_compiled_apart(dot)
        or dot.params.get("reduction_order") is not None
        or _is_pending(types)
    )


def cotangent_type(primal: Any) -> Any:
    """The abstract value of the cotangent of a transpose rule's linear argument."""
    return primal.aval.to_ct_aval()


def devices_to_divide_among(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices share the operation being lowered, outside any `shard_map`."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    sizes = context.mesh.shape
    return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)


def is_in_shard_map(ctx: mlir.LoweringRuleContext) -> bool:
    return not isinstance(ctx.module_context.axis_context, mlir.ShardingContext)


def has_shardy() -> bool:
    return bool(jax.config.values.get("jax_use_shardy_partitioner", True))


def has_devices(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program is to be compiled for devices that exist."""
    backend = None if is_exporting(ctx) else ctx.module_context.backend
    return backend is not None and backend.device_count() >= devices_to_divide_among(
        ctx
    )


def with_named_devices(
    ctx: mlir.LoweringRuleContext,
) -> tuple[mlir.LoweringRuleContext, tuple[jax.Device, ...]]:
    """The context that `custom_partitioning` needs, and the devices that it names.

    They only stand for positions, since JAX may reuse the lowering for other devices.
    """
    module: Any = ctx.module_context
    count = module.axis_context.num_devices
    devices = tuple(module.backend.devices()[:count])
    module = module.replace(axis_context=mlir.ShardingContext(count, devices))
    return ctx.replace(module_context=module), devices


class Program(NamedTuple):
    """A program that is being lowered.

    Attributes:
      devices: those that it will run on. There are none on an abstract mesh.
      donations: for each input of the jaxpr, whether the caller donates it.
      is_known: false if this JAX hides the program. The jaxpr is then empty, and the
        devices are all that it might run on.
    """

    jaxpr: Any
    devices: Sequence[jax.Device]
    donations: tuple[bool, ...] = ()
    is_known: bool = True


def program_being_lowered() -> Program | None:
    """The whole program, of which a lowering rule is shown only one equation.

    JAX names the devices only to a primitive that cannot be lowered without them, which
    would rule out abstract meshes. So both are read from the frame of JAX's caller.
    There is no such frame in a callback of `custom_partitioning`.
    """
    try:
        return _read_program()
    except _MOVED as error:
        warn_of_a_move(error)
    empty = jax.make_jaxpr(lambda: None)().jaxpr
    return Program(empty, jax.devices(), is_known=False)


def _read_program() -> Program | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != _LOWERING:
        frame = frame.f_back
    if frame is None:
        # Only if JAX still has the function does this mean that it was not called.
        function = pkgutil.resolve_name(f"{_LOWERING_MODULE}:{_LOWERING}")
        if inspect.unwrap(function).__code__.co_name != _LOWERING:
            raise LookupError(f"{_LOWERING} stands for another function")
        return None
    variables = frame.f_locals
    jaxpr, flags = variables["jaxpr"], variables["donated_invars"]
    # Constants that JAX passes as arguments come first, and are no inputs of the jaxpr.
    constants = len(flags) - len(jaxpr.invars)
    if constants < 0:
        raise ValueError("donated_invars does not cover the jaxpr's inputs")
    devices = tuple(variables["device_assignment"] or ())
    return Program(jaxpr, devices, tuple(flags[constants:]))


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_only_for_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program will run on this process's CPU, and is not an export."""
    return tuple(ctx.module_context.platforms) == ("cpu",) and not is_exporting(ctx)


def is_divided(aval: Any) -> bool:
    """Whether a type says that devices share its value, other than by `shard_map`."""
    return any(aval.sharding.spec.partitions) or _is_pending([aval])


def donations_being_lowered() -> tuple[bool, ...]:
    """For each input of `program_being_lowered`, whether the caller donates it."""
    program = program_being_lowered()
    assert program is not None
    return program.donations


def carried_variables(equation: JaxprEqn) -> Sequence[Var]:
    """For a loop, the inputs of its body that one trip hands on to the next."""
    params = equation.params
    if equation.primitive is primitives.while_p:
        return list(params["body_jaxpr"].jaxpr.invars[params["body_nconsts"] :])
    if equation.primitive is not primitives.scan_p:
        return []
    if "num_carry" in params:
        constants, carried = params["num_consts"], params["num_carry"]
    else:
        constants, carried, _ = map(len, params["ft_in"].unpack())
    return list(params["jaxpr"].jaxpr.invars[constants : constants + carried])
