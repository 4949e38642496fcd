"""`contract`, the einsum."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jax_cutensor import _compat, _meshes
from jax_cutensor._api import arguments
from jax_cutensor._network import memory
from jax_cutensor._network.evaluation import Evaluator, Result
from jax_cutensor._network.paths import Optimize
from jax_cutensor._network.request import Request
from jax_cutensor._network.slices import evaluate_in_slices


class Keywords(TypedDict, total=False):
    optimize: Optimize
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: NamedSharding | PartitionSpec | None
    conjugate: Sequence[bool] | None
    max_intermediate_bytes: float | str | None


@overload
def contract(
    subscripts: Any,
    /,
    *operands: Any,
    strip_exponent: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> jax.Array: ...


@overload
def contract(
    subscripts: Any,
    /,
    *operands: Any,
    strip_exponent: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[jax.Array, jax.Array]: ...


def contract(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Optimize = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    conjugate: Sequence[bool] | None = None,
    max_intermediate_bytes: float | str | None = None,
    strip_exponent: bool = False,
) -> Result:
    """Contracts tensors as `jax.numpy.einsum` does, but by the fastest means.

    The operands are contracted two at a time. Each such pair runs on cuTENSOR, on our
    own kernels or on XLA, and `explain` shows which. It works under `jit`, `vmap` and
    `grad`. `einsum` is another name for this function.

    Args:
      subscripts: a string such as `"ij,jk->ik"`. Or the first operand, if operands
        alternate with lists of labels: `contract(a, [0, 1], b, [1, 2], [0, 2])`.
      *operands: arrays or scalars, of any mix of dtypes.
      optimize: how to find the path, which is the order of the pairs. `"auto"` searches
        for the path that takes least time. You may also give the name of an opt_einsum
        algorithm, `"cuquantum"`, an opt_einsum or cotengra optimiser, a cotengra tree,
        a path such as `[(1, 2), (0, 1)]`, `True` for `"optimal"`, or `False` for no
        search.
      precision: as in `jax.lax.dot_general`. By default, a GPU may multiply float32 and
        complex64 in TF32, which keeps about three digits. `"highest"` forbids that.
      preferred_element_type: the result's dtype, by default the operands' promoted one.
      out_sharding: the result's sharding over the mesh's explicit axes.
      conjugate: one bool for each operand, which says whether to use its complex
        conjugate. This saves the copy that `x.conj()` makes.
      max_intermediate_bytes: a limit on the size of each intermediate tensor, as a
        number of bytes or a text such as `"2 GiB"`. To meet it, the contraction loops
        over slices of some axes, which costs more arithmetic. Under `vmap`, the limit
        is for one member of the batch.
      strip_exponent: whether to rescale at each step that needs it and return the scale
        apart, so that the value may be too large or too small for a float.

    Returns:
      An array with the shape, dtype and weak type that `jax.numpy.einsum` gives.
      With `strip_exponent`, the tuple `(mantissa, exponent)`, which stands for
      `mantissa * 10**exponent`. The exponent is a whole-valued scalar with no
      derivative.

    Raises:
      ValueError: if the subscripts do not fit the operands, a keyword's value is not
        valid, or a route that `options` asked for cannot run a pair. Also if an
        intermediate, the path search or the number of slices would be too large.
      TypeError: if an operand is not an array or a scalar, a keyword has the wrong
        type, or `preferred_element_type` is real while an operand is complex.

    Example:
      >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> contract("ij,jk->ik", a, a).tolist()
      [[7.0, 10.0], [15.0, 22.0]]

      The squared norm of a complex state:

      >>> psi = jnp.array([3.0, 4.0j])
      >>> float(contract("i,i->", psi, psi, conjugate=(True, False)).real)
      25.0

      A value beyond the range of float32:

      >>> x = jnp.full(10, 1e30, jnp.float32)
      >>> mantissa, exponent = contract("i,i->", x, x, strip_exponent=True)
      >>> round(float(exponent + jnp.log10(mantissa)))
      61
    """
    request, arrays = arguments.read(
        (subscripts, *operands),
        optimize=optimize,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
        conjugate=conjugate,
        max_intermediate_bytes=max_intermediate_bytes,
        strip_exponent=strip_exponent,
    )
    result: Result = _contract(request, *arrays)
    return result


# An eager call then runs one cached executable, and a traced call is traced once.
@functools.partial(jax.jit, static_argnums=0, inline=_compat.INLINE)
def _contract(request: Request, *operands: jax.Array) -> Result:
    sharding = request.out_sharding
    with _meshes.on_their_mesh(*operands, out_sharding=sharding):
        itemsize = arguments.widest_itemsize(
            operands, request.preferred_dtype, request.strip_exponent
        )
        memory.check(request.schedule, itemsize)
        if request.schedule.cuts and sharding is None:
            sharding = _explicit_sharding(request, operands)
        if sharding is None or not request.leaves_shardings_to_xla:
            return evaluate_in_slices(request, *operands)
        request = dataclasses.replace(request, out_sharding=None)
        evaluate_all = functools.partial(evaluate_in_slices, request)
        # An exponent is a scalar, which every device holds.
        others = [sharding.update(spec=jax.P())] * request.strip_exponent
        return _meshes.with_auto_axes(evaluate_all, sharding, *others)(*operands)


def _explicit_sharding(
    request: Request, operands: Sequence[jax.Array]
) -> NamedSharding | None:
    """The one that the result would have without slicing, if any operand has one."""
    if not any(any(jax.typeof(x).sharding.spec.partitions) for x in operands):
        return None
    result, *_ = jax.make_jaxpr(Evaluator(request, operands).whole)(operands).out_avals
    sharding: NamedSharding = result.sharding
    return sharding
