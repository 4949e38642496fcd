"""float64 and complex128 on integer tensor cores."""

import functools
import re
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutensor import _shim, contract, explain, options
from jax_cutensor._algorithms import emulation, target
from jax_cutensor._options import current_options
from jax_cutensor._pair import Subscripts
from jax_cutensor._primitive.definition import to_pair
from tests.helpers import (
    CONJUGATIONS,
    ROOT,
    abstract,
    assert_close,
    forget,
    has_cuda_graph,
    operands,
    output_of,
    reference,
    set_race,
    with_gradients,
)

pytestmark = pytest.mark.any_jax

EXTENTS = {"m": 9, "n": 4, "k": 5, "l": 3, "b": 3}
LAYOUTS = ["mk,kn->mn", "km,nk->mn", "mk,nk->nm", "bkm,bkn->bmn", "kmbl,lnkb->nbm"]
CALL = f"@{_shim.EMULATED_CALL_TARGET}"


@pytest.fixture
def cublas(request):
    """The real library if there is a GPU, and else the stand-in."""
    if not _shim.local_gpu():
        request.getfixturevalue("imitation")
    elif isinstance(reason := emulation._load(), str):
        pytest.skip(reason)


def emulated(subscripts, arrays, conjugate=(False, False), dtype=None):
    """The product as a function, which is emulated whether or not that is faster."""
    pair = to_pair(
        *arrays,
        subscripts=Subscripts(*subscripts.replace("->", ",").split(",")),
        conjugate=conjugate,
        dtype=np.dtype(dtype or np.result_type(*arrays)),
        precision="default",
    )
    plan = emulation.Emulation().default_plan(
        pair, target.Target.on([], current_options())
    )
    return jax.jit(functools.partial(plan.emit, pair, name=subscripts))


@pytest.mark.parametrize("conjugate", CONJUGATIONS)
@pytest.mark.parametrize("subscripts", LAYOUTS)
def test_layouts_and_conjugations(cublas, subscripts, conjugate):
    terms = subscripts.partition("->")[0].split(",")
    arrays = operands([[*map(EXTENTS.get, term)] for term in terms], "complex128")
    assert_close(
        emulated(subscripts, arrays, conjugate)(*arrays),
        reference(subscripts, *arrays, conjugate=conjugate),
    )


@pytest.mark.parametrize(
    ("dtypes", "out"),
    [
        (("float64", "float64"), "float64"),
        (("float32", "complex128"), "complex128"),
        (("complex128", "complex128"), "float64"),
    ],
)
def test_types_in_a_batch_of_odd_matrices(cublas, dtypes, out):
    arrays = operands([(2, 7, 5), (2, 5, 3)], dtypes)
    result = emulated("bmk,bkn->bmn", arrays, dtype=out)(*arrays)
    expected = reference("bmk,bkn->bmn", *arrays)
    assert result.dtype == out
    assert_close(result, expected.real if out == "float64" else expected)


@pytest.mark.parametrize(
    ("shapes", "changes", "message"),
    [
        ([(1, 2, 3), (1, 4, 2), (1, 2, 2)], {}, "shapes disagree"),
        ([(1, 2, 3), (1, 3, 2), (2, 2, 2)], {}, "shapes disagree"),
        ([(1, 2, 3), (1, 3, 2), (1, 2, 2)], {"lhs_operation": "T"}, "shapes disagree"),
        (
            [(1, 2, 3), (1, 3, 2), (1, 2, 2)],
            {"rhs_operation": "NT"},
            "unknown operation",
        ),
        ([(2, 3), (1, 3, 2), (1, 2, 2)], {}, "not a batch of matrices"),
    ],
)
def test_a_call_that_disagrees_with_its_buffers(imitation, shapes, changes, message):
    attributes = {"lhs_operation": "N", "rhs_operation": "N", **changes}
    lhs, rhs, out = *map(np.ones, shapes[:2]), abstract(shapes[2], "float64")
    with pytest.raises((RuntimeError, ValueError), match=message):
        _shim.call(
            _shim.EMULATED_CALL_TARGET, lhs, rhs, out, 0, name="", **attributes
        ).block_until_ready()


@pytest.fixture
def competing(imitation, nothing_modest, monkeypatch):
    """Small matrices stand for large ones, on which emulation takes 1 ms."""
    monkeypatch.setattr(emulation, "_SHORTEST_SIDE", 1)
    monkeypatch.setattr(emulation, "_least_ms", lambda *_: 0.0)
    set_race(monkeypatch, 2.0)
    forget()
    yield operands([(20, 20), (20, 20)], "complex128")
    forget()


@pytest.mark.parametrize("ratio", [2.0, 0.5])
def test_it_is_taken_where_it_measures_faster(competing, monkeypatch, ratio):
    set_race(monkeypatch, ratio)
    product = jax.jit(with_gradients(functools.partial(contract, "ij,jk")))
    (step,) = explain("ij,jk", *competing).steps
    assert step.arithmetic == ("float64, emulated in int8" if ratio > 1 else "float64")
    assert product.lower(*competing).as_text().count(CALL) == (3 if ratio > 1 else 0)
    assert_close(product(*competing), with_gradients(jnp.matmul)(*competing))


@pytest.mark.parametrize(("limit", "size"), [(None, 2256), (2256, 2256), (2255, 0)])
def test_its_workspace_is_xla_s_and_obeys_the_limit(competing, limit, size):
    with options(workspace_limit=limit):
        (step,) = explain("ij,jk", *competing).steps
        program = jax.jit(functools.partial(contract, "ij,jk")).lower(*competing)
    assert step.workspace_bytes == size
    assert ("tensor<2256xui8>" in program.as_text()) == bool(size)


def test_a_small_pool_decides_nothing_for_a_large_one(competing, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(emulation, "_most_workspace", lambda _: 1000)
        assert explain("ij,jk", *competing).steps[0].route == "xla"
    forget()
    assert explain("ij,jk", *competing).steps[0].route == "cutensor"


def test_it_needs_a_measurement_and_a_library_that_offers_it(competing, monkeypatch):
    with options(autotune=False):
        assert explain("ij,jk", *competing).steps[0].route == "xla"
    monkeypatch.setattr(emulation, "_load", lambda: "cuBLASLt offers no emulation")
    assert explain("ij,jk", *competing).steps[0].route == "xla"


OVERRIDES = {
    "CUBLAS_FIXEDPOINT_EMULATION_MANTISSA_BIT_COUNT": "7",
    "CUBLAS_EMULATION_SPECIAL_VALUES_SUPPORT_MASK": "0",
    "CUBLAS_ENABLE_EXPERIMENTAL_ESC": "1",
    "CUBLAS_ENABLE_LEGACY_ESC": "1",
}


@pytest.mark.parametrize("variable", OVERRIDES)
def test_a_variable_that_could_lower_the_accuracy_turns_it_off_for_as_long_as_it_is_set(
    competing, monkeypatch, variable
):
    for _ in range(2):  # The second time, the cache says that emulation is faster.
        with monkeypatch.context() as patch:
            patch.setenv(variable, OVERRIDES[variable])
            (step,) = explain("ij,jk", *competing).steps
        assert (step.route, variable in step.reason) == ("xla", True)
        forget()
        assert explain("ij,jk", *competing).steps[0].route == "cutensor"
        forget()


@pytest.mark.parametrize("variable", OVERRIDES)
def test_a_program_that_was_compiled_without_such_a_variable_keeps_its_accuracy(
    imitation, monkeypatch, variable
):
    a, b = operands([(20, 20)] * 2)
    a[1, 2] = np.inf
    compiled = emulated("ij,jk->ik", (a, b)).lower(a, b).compile()
    monkeypatch.setenv(variable, OVERRIDES[variable])
    np.testing.assert_allclose(compiled(a, b), np.einsum("ij,jk", a, b), atol=1e-13)


@pytest.mark.gpu
def test_the_real_library_keeps_its_accuracy_under_those_variables(cublas):
    """It may read them only once, so they need a process of their own."""
    code = """
        import jax, numpy as np
        from jax_cutensor import _shim
        from jax_cutensor._algorithms import emulation

        jax.config.update("jax_enable_x64", True)
        emulation._load()
        x, y = np.random.default_rng(0).standard_normal((2, 2, 1, 512, 512))
        infinite = x[0].copy()
        infinite[0, 1, 2] = np.inf
        for a, b in (infinite, x[1]), x + 1j * y:
            out = jax.ShapeDtypeStruct(a.shape, a.dtype)
            product = _shim.call(
                _shim.EMULATED_CALL_TARGET, a, b, out, 1 << 29,
                name="", lhs_operation="N", rhs_operation="N",
            )
            expected = np.einsum("zij,zjk->zik", a, b)
            np.testing.assert_allclose(product, expected, atol=1e-11, rtol=0)
    """
    output_of(code, CUBLAS_EMULATE_DOUBLE_PRECISION="1", **OVERRIDES)


def test_the_declared_numbers_are_those_of_nvidia_s_headers():
    folder = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
    if not (folder / "cublasLt.h").exists():
        pytest.skip("needs the wheel of cuBLAS")
    text = "".join(
        (folder / name).read_text() for name in ("cublasLt.h", "cublas_api.h")
    )
    theirs = dict(re.findall(r"(CUBLAS\w+) = (\d+)", text))
    ours = dict(re.findall(r"(k\w+) = (\d+)", (ROOT / "cuda" / "cublas.h").read_text()))
    del ours["kDynamic"]  # That one is in the CUDA runtime's headers.
    names = {
        "kSuccess": "_STATUS_SUCCESS",
        "kAllocFailed": "_STATUS_ALLOC_FAILED",
        "kNotSupported": "_STATUS_NOT_SUPPORTED",
        "kFloat32": "_COMPUTE_32F",
        "kFloat64": "_COMPUTE_64F",
        "kBatchCount": "LT_MATRIX_LAYOUT_BATCH_COUNT",
        "kBatchStride": "LT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET",
        "kPedantic": "_COMPUTE_64F_PEDANTIC",
        "kEmulatedFixedPoint": "_COMPUTE_64F_EMULATED_FIXEDPOINT",
        "kTransposeA": "LT_MATMUL_DESC_TRANSA",
        "kTransposeB": "LT_MATMUL_DESC_TRANSB",
        "kEmulation": "LT_MATMUL_DESC_EMULATION_DESCRIPTOR",
        "kStrategy": "LT_EMULATION_DESC_STRATEGY",
        "kEager": "_EMULATION_STRATEGY_EAGER",
        "kMantissaControl": "LT_EMULATION_DESC_FIXEDPOINT_MANTISSA_CONTROL",
        "kMostWorkspace": "LT_MATMUL_PREF_MAX_WORKSPACE_BYTES",
        "kAlignmentA": "LT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES",
        "kAlignmentD": "LT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES",
        "kEmulates": "LT_ALGO_CAP_FLOATING_POINT_EMULATION_SUPPORT",
    }
    assert ours == {short: theirs[f"CUBLAS{long}"] for short, long in names.items()}


def spread(decades, shape):
    return 10.0 ** np.random.default_rng(0).uniform(-decades, decades, shape)


def term_by_term(a, b):
    """The matrix product, as running sums of real products in float64."""
    total = 0
    for column, row in zip(a.T, b, strict=True):
        total = total + np.outer(column.real, row)
        total = total + np.outer(1j * column.imag, row)
    return total


SIDE = 1024
SCALINGS = {
    "none": lambda a, b: (a, b),
    "rows and columns": lambda a, b: (
        a * spread(100, (SIDE, 1)),
        b * spread(100, SIDE),
    ),
    "terms, mildly": lambda a, b: (a * spread(2, SIDE), b / spread(2, (SIDE, 1))),
    "terms, wildly": lambda a, b: (a * spread(60, SIDE), b / spread(60, (SIDE, 1))),
    "entries": lambda a, b: (a * spread(10, a.shape), b * spread(10, b.shape).T),
    "near the ends of the range": lambda a, b: (a * 1e300, b * 1e-300),
    "triangular": lambda a, b: (np.triu(a) * np.logspace(0, -40, SIDE), np.tril(b)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_it_is_as_accurate_as_native_arithmetic_however_scaled(cublas, scaling, dtype):
    a, b = SCALINGS[scaling](*operands([(SIDE, SIDE)] * 2, dtype))
    rows, columns = a[::64].astype(np.clongdouble), b[:, ::64].astype(np.clongdouble)

    def error(product):
        """Each entry's, relative to the sum of its terms' sizes."""
        return np.max(abs(product - rows @ columns) / (abs(rows) @ abs(columns)))

    # Native errors depend on the order of the sum. cuBLASLt falls back on the second.
    natives = np.array(a @ jnp.array(b))[::64, ::64], term_by_term(a[::64], b[:, ::64])
    ours = np.array(emulated("ij,jk->ik", (a, b))(a, b))[::64, ::64]
    assert error(ours) <= max(1.5 * max(map(error, natives)), 2.3e-16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_in_a_cuda_graph_with_operands_of_every_kind(cublas, tmp_path, dtype):
    a, b = operands([(SIDE, SIDE)] * 2, dtype)

    def chain(multiply, x, y):
        return functools.reduce(multiply, [y / 32] * 6, x)

    lowered = jax.jit(functools.partial(chain, emulated("ij,jk->ik", (a, b)))).lower(
        a, b
    )
    compiled = lowered.compile({"xla_dump_to": str(tmp_path)})
    assert has_cuda_graph(tmp_path)
    infinite, undefined = a.copy(), a.copy()
    infinite[1, 2], undefined[5, 3] = np.inf, np.nan
    # The graph is captured once, but each of these needs other arithmetic.
    for x in (a, a * spread(60, SIDE), infinite, undefined, 0 * a, a):
        result, expected = np.array(compiled(x, b)), np.array(chain(jnp.matmul, x, b))
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(result), is_finite)
        assert_close(result[is_finite], expected[is_finite])


@pytest.mark.gpu
def test_infinities_keep_their_signs(cublas):
    a, b = operands([(SIDE, SIDE)] * 2)
    a[1, 2], b[7, 9], b[2, 5] = np.inf, -np.inf, 0
    result, expected = emulated("ij,jk->ik", (a, b))(a, b), jnp.matmul(a, b)
    np.testing.assert_allclose(result, expected, atol=1e-11, rtol=0)
