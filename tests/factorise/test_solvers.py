"""JAX's factorisations under `accelerate`, and the solvers that then run them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from jax_cutensor import _shim, accelerate, accelerating, explain, options, sparse, svd
from tests.helpers import (
    abstract,
    assert_close,
    cuda_program,
    equations,
    primitives,
    random,
)
from tests.random_factorisations import solvers
from tests.random_factorisations.drawing import with_singular_values
from tests.random_factorisations.solvers import Setting

thin_svd = functools.partial(jnp.linalg.svd, full_matrices=False)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("kernel", Setting("svd", (11, 7), "float64")),
        ("kernel", Setting("svd", (6, 18), "complex64")),
        ("kernel", Setting("qr", (20, 7), "float32")),
        ("kernel", Setting("qr", (7, 20), "complex128")),
        ("kernel", Setting("eigh", (9, 9), "complex128")),
        ("kernel", Setting("eigh", (8, 8), "float32")),
        ("products", Setting("svd", (12, 9), "float32")),
        ("products", Setting("svd", (8, 70), "complex128")),
        ("products", Setting("qr", (30, 20), "float64")),
        ("products", Setting("qr", (15, 25), "complex64")),
        ("jax", Setting("svd", (40, 34), "complex64")),
        ("jax", Setting("qr", (12, 9), "float64")),
        ("jax", Setting("eigh", (40, 40), "float64")),
    ],
    ids=str,
)
@pytest.mark.any_jax
def test_each_solver_is_as_accurate_as_lapack(gpu, family, setting):
    stride = len(solvers.SETTINGS)
    with solvers.forcing(family):
        assert solvers.check(
            setting, range(0, stride * len(solvers.KINDS), stride)
        ).any()


@pytest.mark.parametrize("family", ["kernel", "products"])
def test_jax_s_shapes_orders_and_triangles_are_kept(gpu, family):
    def factorise(x):
        square = x[..., :3]
        u, s, vh = jnp.linalg.svd(x)
        v, w = lax.linalg.eigh(square, lower=False, symmetrize_input=False)
        q, r = jnp.linalg.qr(x.mT, "complete")
        products = (u * s[..., None, :]) @ vh[..., :3, :], q @ r, vh @ vh.conj().mT
        return jnp.linalg.svdvals(x), (v * w[..., None, :]) @ v.conj().mT, w, *products

    batch = random((2, 1, 3, 5), "complex128")
    with solvers.forcing(family):
        assert_close(jax.jit(accelerate(factorise))(batch), factorise(batch))


@pytest.mark.parametrize("family", ["kernel", "products"])
@pytest.mark.mostly_any_jax
def test_jax_s_derivatives_run_on_our_solvers_too(gpu, family):
    def loss(x):
        u, s, vh = thin_svd(x)
        q, r = jnp.linalg.qr(x)
        w, v = jnp.linalg.eigh(x.T @ x)
        return jnp.sum(u @ vh) + s[1] + jnp.sum(q**4) + jnp.sum(r**4) + w @ v[0] ** 2

    batch, gradient = random((2, 5, 3)), jax.vmap(jax.grad(accelerate(loss)))
    assert {"svd", "qr", "eigh"}.isdisjoint(primitives(gradient, batch))
    with solvers.forcing(family):
        found = jax.jit(gradient)(batch)
    assert_close(found, jax.jit(jax.vmap(jax.grad(loss)))(batch), 1e-11)


def test_rules_and_control_flow_are_reached_and_a_program_s_own_rule_stays():
    @jax.custom_jvp
    def values(x):
        return jnp.linalg.svdvals(x)

    @jax.custom_vjp
    def triangle(x):
        return abs(jnp.linalg.qr(x)[1])

    values.defjvp(lambda xs, dxs: (values(*xs), 7 * jnp.diagonal(*dxs)))
    triangle.defvjp(
        lambda x: (triangle(x), x), lambda x, y: (y * jnp.linalg.eigvalsh(x)[0],)
    )

    def loss(x):
        x = lax.scan(lambda x, _: (triangle(x), None), x, length=2)[0]
        return lax.cond(x[0, 0] > 0, values, jnp.linalg.eigvalsh, x).sum()

    matrix, gradient = random((3, 3)), jax.grad(accelerate(loss))
    assert {"svd", "qr", "eigh"}.isdisjoint(primitives(gradient, matrix))
    assert_close(gradient(matrix), jax.grad(loss)(matrix))


def test_accelerating_reaches_a_bare_primitive_and_a_jitted_one():
    def factorise(x):
        with accelerating():
            return lax.linalg.qr(x, full_matrices=False), thin_svd(x)

    assert primitives(factorise, np.eye(3)).count("cutensor_solve") == 2
    assert_close(factorise(np.eye(3))[1][1], np.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(lax.linalg.svd, algorithm=lax.linalg.SvdAlgorithm.QR),
        functools.partial(
            lax.linalg.eigh, implementation=lax.linalg.EighImplementation.QR
        ),
        functools.partial(lax.linalg.qr, pivoting=True),
    ],
)
def test_a_method_that_the_caller_named_is_left_alone(function):
    assert "cutensor_solve" not in primitives(accelerate(function), np.eye(3))


def test_the_route_xla_a_limit_and_an_export_leave_jax_s_solver(gpu):
    def calls(shape, **settings):
        with options(**settings):
            text = cuda_program(accelerate(thin_svd), abstract(shape, "float64"))
        return {
            x for x in ("cutensor_solver", "cutensor_product", "gesvd") if x in text
        }

    assert calls((8, 8)) == calls((8, 8), route="cutensor") == {"cutensor_solver"}
    assert calls((300, 300)) == {"cutensor_product"}
    assert (
        calls((8, 8), route="xla") == calls((300, 300), workspace_limit=0) == {"gesvd"}
    )
    export = jax.export.export(jax.jit(accelerate(thin_svd)), platforms=["cuda"])
    assert "@jax_cutensor" not in export(abstract((8, 8))).mlir_module()


@pytest.mark.parametrize("family", ["kernel", "products"])
def test_each_device_of_a_shard_map_solves_its_own_batch(imitation, family):
    def rebuilt(x):
        u, s, vh = thin_svd(x)
        return jnp.matmul(*jnp.linalg.qr((u * s[:, None]) @ vh))

    mesh = jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])
    batch = jax.device_put(random((4, 4, 3)), jax.NamedSharding(mesh, P("i")))
    mapped = jax.shard_map(rebuilt, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    with solvers.forcing(family):
        assert_close(jax.jit(accelerate(mapped))(batch), batch)


@pytest.mark.parametrize("family", ["kernel", "products"])
@pytest.mark.any_jax
def test_sectors_are_solved_in_batches_and_keep_out_of_their_padding(gpu, family):
    legs = sparse.Leg([0, 1, 2], [3, 5, 2]), sparse.Leg([0, 1, 2], [4, 2, 2], -1)
    array = np.array(sparse.random(jax.random.key(0), legs).todense())
    array[:3, 1:4], array[8:] = array[:3, :1], 0
    tensor = sparse.symmetric(array, legs)

    def factorise(x):
        return sparse.svd("ab->ax,xb", x, absorb="right")[::2], sparse.qr(
            "ab->ax,xb", x
        )

    solved = [x for x in equations(factorise, tensor) if "original" in x.params]
    assert (
        max(x.invars[0].aval.shape[0] for x in solved if x.invars[0].aval.ndim > 2) == 3
    )
    with solvers.forcing(family):
        for left, right in jax.jit(factorise)(tensor):
            left, right = left.todense(), right.todense()
            assert_close((left @ right, left.T @ left), (array, np.eye(len(right))))


SIDE, RANK = 160, 5
FALLING = with_singular_values(np.arange(1.0, SIDE + 1) ** -2, (SIDE, SIDE))


def leading_part(matrix):
    u, s, vh = jnp.linalg.svd(matrix)
    return (u[..., :RANK] * s[..., None, :RANK] / s[..., :1, None]) @ vh.mT[
        ..., :RANK
    ].mT


def iterates(function, *arguments):
    return "while" in primitives(function, *arguments)


def test_an_svd_whose_leading_part_alone_is_read_is_truncated():
    def loss(matrix):
        step = lambda x, _: (jax.jit(leading_part)(x), None)  # noqa: E731
        return jnp.sum(lax.scan(step, matrix, length=1)[0] * random(matrix.shape))

    ours, theirs = (jax.value_and_grad(f) for f in (accelerate(loss), loss))
    assert iterates(ours, FALLING)
    assert_close(jax.jit(ours)(FALLING), jax.jit(theirs)(FALLING), 1e-9)
    assert iterates(accelerate(jax.vmap(leading_part)), np.stack([FALLING] * 2))


@pytest.mark.any_jax
def test_the_unread_values_of_a_truncation_do_not_spoil_a_gradient():
    def loss(matrix):
        s = jnp.linalg.svdvals(matrix)
        return jnp.sqrt(s / s[0])[:RANK].sum()

    assert iterates(accelerate(loss), FALLING)
    assert_close(
        jax.jit(jax.grad(accelerate(loss)))(FALLING), jax.grad(loss)(FALLING), 1e-9
    )


def with_a_gap(gap):
    values = np.r_[1, 0.5 + gap, 0.5, 0.1 / np.arange(1.0, SIDE - 2) ** 2]
    return with_singular_values(values, (SIDE, SIDE))


@pytest.mark.any_jax
def test_a_truncation_has_jax_s_gradient_or_nan_at_nearly_equal_values():
    def loss(matrix):
        return jnp.sum(leading_part(matrix) * random(matrix.shape))

    matrix, gradient = with_a_gap(1e-12), jax.jit(jax.grad(accelerate(loss)))
    assert iterates(accelerate(loss), matrix)
    assert_close(gradient(matrix), jax.grad(loss)(matrix), 1e-3)
    assert np.isnan(gradient(with_a_gap(0))).all()


def test_a_truncation_has_jax_s_change_or_nan_at_nearly_equal_values():
    ours = jax.jit(lambda x, dx: jax.jvp(accelerate(leading_part), [x], [dx])[1])
    near, equal, change = with_a_gap(1e-12), with_a_gap(0), random((SIDE, SIDE))
    assert_close(ours(near, change), jax.jvp(leading_part, [near], [change])[1], 1e-4)
    assert np.isnan(ours(equal, change)).all()
    # Scaling the matrix keeps the multiplet, and leaves the result as it is.
    assert_close(ours(equal, equal), np.zeros_like(equal), 1e-12)


def test_two_calls_under_accelerating_find_the_same_vectors():
    left = jax.jit(lambda x: thin_svd(x)[0][:, :RANK])
    u, _, vh = np.linalg.svd(FALLING)
    with accelerating():
        found = left(FALLING) @ thin_svd(FALLING)[2][:RANK]
    assert_close(found, u[:, :RANK] @ vh[:RANK], 1e-9)


def test_an_svd_can_be_exported_for_a_cpu():
    values = jax.jit(lambda x: svd("ab->ax,xb", x)[1])
    export = jax.export.export(values, platforms=["cpu"])(abstract((8, 8), "float64"))
    matrix = jax.device_put(random((8, 8), "float64"), jax.devices("cpu")[0])
    assert_close(export.call(matrix), np.linalg.svd(matrix, compute_uv=False))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.linalg.svd(x)[0][:RANK],
        lambda x: jnp.linalg.svdvals(x)[-RANK:],
        lambda x: (leading_part(x), jnp.linalg.svd(x)[0]),
        lambda x: (lambda u, s, vh: (u[:, :RANK], s.sum()))(*jnp.linalg.svd(x)),
        jax.grad(lambda x: jax.checkpoint(leading_part)(x).sum() ** 2),
    ],
    ids=["rows", "the end", "a second one", "all values", "recomputed"],
)
def test_an_svd_of_which_more_may_be_read_stays_whole(function):
    assert not iterates(accelerate(function), FALLING)


def test_a_reverse_pass_that_is_bound_apart_recomputes_the_same_vectors():
    gradient = jax.grad(lambda x: jax.checkpoint(jax.jit(leading_part))(x).sum() ** 2)
    with accelerating():
        found = gradient(FALLING)
    assert_close(found, gradient(FALLING), 1e-9)


def test_explain_shows_each_factorisation_s_solver_and_time():
    def program(large, small):
        return thin_svd(large), jnp.linalg.qr(small), svd("ab->ax,xb", large[:, :40])

    report = explain(program, abstract((800, 800), "float64"), abstract((9, 16, 8)))
    found = {(x.kind, x.matrices): x for x in report.factorisations}
    large = found["SVD", "float64[1,800,800]"]
    assert (large.solver, found["QR", "float32[9,16,8]"].solver) == (
        "products",
        "kernel",
    )
    assert found["SVD", "float64[1,800,40]"].solver.endswith(", then kernel")
    assert large.ms < large.jax_ms / 4
    assert report.speedup > 3
    assert "float64[1,800,800]" in repr(report)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routine": "lu"}, "not svd, qr or eigh"),
        ({"routine": "eigh"}, "square"),
        ({"routine": "svd"}, "do not suit"),
        ({"type": "float32"}, "another type"),
        ({"threads": np.uint32(1024)}, "512 threads"),
    ],
)
def test_a_call_that_disagrees_with_its_buffers_is_refused(imitation, change, message):
    attributes = {
        "routine": "qr",
        "type": "float64",
        "threads": np.uint32(32),
        **change,
    }
    results = abstract((2, 4, 3), "float64"), abstract((2, 3, 3), "float64")
    call = jax.ffi.ffi_call(_shim.SOLVER_CALL_TARGET, results)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        call(*[np.ones((2, 4, 3))] * 2, version=np.int64(1), image=b"", **attributes)[
            0
        ].block_until_ready()
