"""Plans that add their product to another tensor, in the same call."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor._addition import Addend, Addition
from jax_cutensor._algorithms import real_product
from jax_cutensor._algorithms.cutensor.plan import Plan as CutensorPlan
from jax_cutensor._algorithms.kernels import compiler
from jax_cutensor._algorithms.kernels.product import Product
from jax_cutensor._algorithms.tiled import algorithm as tiled
from jax_cutensor._algorithms.tiled import fitting, search
from tests.algorithms.pairs import by_hand, draw_pair, hardware, pair_of, plan_of
from tests.helpers import (
    assert_close,
    direct_plans,
    operands,
    reference,
    widen,
)

on_cutensor = pytest.mark.usefixtures("cutensor")
on_kernels = pytest.mark.usefixtures("kernels")


def integers(tensor, seed):
    """Small ones, whose sums are exact in any precision."""
    parts = np.random.default_rng(seed).integers(-2, 3, (2, *tensor.shape))
    values = parts[0] + 1j * parts[1] if tensor.is_complex else parts[0]
    return np.asarray(values).astype(tensor.dtype)


def check(pair, plan, overwrite="always"):
    """In place, an element that two tiles add to would get its product twice."""
    alpha = 2 - 1j if pair.out.is_complex else 2.0
    addition = Addition(alpha, -1.0, overwrite)
    if not plan.can_add(pair, addition):
        addition = addition._replace(alpha=2.0)
    if hasattr(plan, "launch"):
        # The host build would not notice what only NVIDIA's assembler refuses.
        assert compiler._image(plan.launch(pair, adds=True).variant, plan.architecture)
    lhs, rhs, addend = map(integers, pair.tensors, range(3))
    run = jax.jit(
        lambda a, b, c: plan.emit(pair, a, b, "pair", Addend(c, addition)),
        donate_argnums=2 if overwrite == "always" else (),
    )
    conjugate = pair.lhs.conjugate, pair.rhs.conjugate
    product = reference(str(pair.subscripts), lhs, rhs, conjugate=conjugate)
    product = product if pair.out.is_complex else product.real
    given = jnp.array(addend)
    address = given.unsafe_buffer_pointer()
    result = run(lhs, rhs, given)
    assert (result.unsafe_buffer_pointer() == address) == (overwrite == "always")
    np.testing.assert_allclose(
        widen(result),
        addition.alpha * product - widen(addend),
        rtol=2 * float(jnp.finfo(pair.out.dtype).eps),
        err_msg=f"{pair} by {plan!r}",
    )


# The batch, two modes of the rows and the columns all end in tiles that overlap.
RAGGED = {"z": 3, "a": 7, "b": 22, "k": 5, "n": 20}


TILE = (2, 3, 4, 5, 8)


STORES = {
    "direct": ("float32", "zabn", TILE, (2, 6, 2, 1), {"chunks": 3}),
    "one_tile": ("float64", "nzab", TILE, (2, 4, 3, 1), {"stages": 1, "chunks": 108}),
    "tensor_cores": (
        "complex64",
        "azbn",
        TILE,
        (2, 1, 1, 1),
        {"on_tensor_cores": True},
    ),
    "staged": ("bfloat16", "znab", TILE, (2, 6, 2, 1), {"is_staged": True}),
    "sliced": ("float16", "zabn", TILE, (2, 3, 2, 2), {"is_staged": True}),
    "split": (
        *("complex128", "zabn", (2, 3, 4, 2, 8), (2, 6, 2, 1)),
        {"is_staged": True, "is_split": True, "chunks": 2},
    ),
}


@on_kernels
@pytest.mark.parametrize("store", STORES)
@pytest.mark.any_jax
def test_overlapping_tiles_add_once(store):
    dtype, out, tile, workers, fields = STORES[store]
    pair = pair_of(f"zabk,zkn->{out}", RAGGED, dtype)
    for overwrite in ("always", "never"):
        check(pair, by_hand(tile, workers, **fields), overwrite)


@on_kernels
@pytest.mark.parametrize(
    ("subscripts", "extents", "dtype", "chunks"),
    [
        ("asb,ts->atb", {"a": 35, "s": 3, "b": 24, "t": 6}, "float16", 1),
        ("asb,ts->atb", {"a": 35, "s": 2, "b": 6, "t": 2}, "complex64", 1),
        ("zak,zbk->bza", {"z": 2, "a": 3, "b": 2, "k": 900}, "complex64", 1),
        ("zak,zbk->bza", {"z": 2, "a": 3, "b": 2, "k": 900}, "complex64", 2),
    ],
    ids=["apply_in_batches", "apply", "sum", "split_sum"],
)
def test_the_direct_kernels_add(subscripts, extents, dtype, chunks):
    pair = pair_of(subscripts, extents, dtype)
    plan = dataclasses.replace(direct_plans(pair, hardware())[0], chunks=chunks)
    assert plan.is_sum == ("k" in extents)
    for overwrite in ("always", "never"):
        check(pair, plan, overwrite)


@on_kernels
@pytest.mark.any_jax
def test_random_tilings_add_in_place(rare_seed):
    rng = random.Random(rare_seed)
    pair = draw_pair(rng)
    gpu = hardware()
    drafts = search.drafts(
        Product.of(pair),
        fitting.Limits(gpu, None),
        on_tensor_cores=bool(rare_seed % 2) and tiled.may_use_tensor_cores(pair, gpu),
        beam=search.QUICK.beam,
    )
    _, tiling = rng.choice(
        list(drafts[int(0.8 * len(drafts) * rng.random())].exactly())
    )
    check(pair, plan_of(tiling))


@on_cutensor
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex128"])
def test_cutensor_adds(dtype):
    pair = pair_of("asb,ts->bta", {"a": 5, "s": 3, "b": 4, "t": 2}, dtype)
    plan = CutensorPlan("64F" if pair.width == np.float64 else "32F")
    for overwrite in ("always", "never"):
        check(pair, plan, overwrite)


@on_cutensor
def test_a_real_product_adds():
    pair = pair_of("as,ts->at", {"a": 5, "s": 3, "t": 2}, "complex64")
    check(pair, real_product.ViewsPlan("32F"))


@on_cutensor
@pytest.mark.parametrize(
    ("addend", "alpha", "message"),
    [
        (np.ones((2, 2), "f"), 1.0, "the addend differs from the result"),
        (np.ones((2, 2), np.int64), 1.0, "the addend differs from the result"),
        (np.ones((2, 2)), 1j, "alpha is complex, but the result is real"),
    ],
)
def test_an_addend_must_suit_the_result(addend, alpha, message):
    pair = pair_of("ab,bc->ac", dict.fromkeys("abc", 2), "float64")
    added = Addend(jnp.asarray(addend), Addition(alpha))
    with pytest.raises((RuntimeError, ValueError), match=message):
        CutensorPlan("64F").emit(
            pair, *operands([(2, 2)] * 2), "", added
        ).block_until_ready()


@on_cutensor
def test_an_addend_that_is_also_an_operand_is_not_overwritten():
    pair = pair_of("ab,bc->ac", dict.fromkeys("abc", 6), "float64")
    x, y = operands([(6, 6)] * 2)

    def run(x, y):
        x = 2 * x
        return CutensorPlan("64F").emit(
            pair, x, y, "", Addend(x, Addition(1, 1, "always"))
        )

    assert_close(jax.jit(run)(x, y), 2 * x + 2 * x @ y)
