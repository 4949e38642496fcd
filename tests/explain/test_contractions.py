import dataclasses
import functools

import jax
import numpy as np
import pytest

from jax_cutensor import contract, explain, options
from tests.helpers import abstract, custom_calls, kernel_calls

APPLY = (
    "asb,ts->atb",
    abstract((2000, 4, 2000), "complex128"),
    abstract((4, 4), "float64"),
)


def test_the_counts_of_a_chain():
    shapes = [(10, 20), (20, 30), (30, 2, 2)]
    report = explain("ij,jk,kll->i", *map(abstract, shapes), optimize=[(1, 2), (0, 1)])
    assert [step.subscripts for step in report.steps] == [
        "kll->k",
        "jk,k->j",
        "ij,j->i",
    ]
    assert [step.flops for step in report.steps] == [120, 1200, 400]
    assert [step.bytes for step in report.steps] == [600, 2600, 920]
    assert (report.flops, report.largest_intermediate_bytes, report.slices) == (
        1720,
        120,
        1,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.flops = 0
    assert dataclasses.asdict(report)["steps"][1]["operands"] == (
        "float32[20,30]",
        "float32[30]",
    )


@pytest.mark.parametrize(
    ("dtypes", "precision", "flops", "arithmetic"),
    [
        (("float32", "float32"), "default", 48, "tf32"),
        (("float32", "complex64"), "highest", 96, "float32"),
        (("complex64", "complex128"), "default", 192, "float64"),
        (("float16", "float16"), "default", 48, "float32"),
        (("int32", "int32"), "default", 48, "int32"),
    ],
)
@pytest.mark.parametrize("name", ["xla", "cutensor"])
@pytest.mark.usefixtures("imitation")
def test_arithmetic(dtypes, precision, flops, arithmetic, name):
    with options(route=name):
        (step,) = explain(
            "ij,jk",
            abstract((2, 3), dtypes[0]),
            abstract((3, 4), dtypes[1]),
            precision=precision,
        ).steps
    assert (step.flops, step.arithmetic) == (flops, arithmetic)
    assert step.route == ("xla" if arithmetic == "int32" else name)


@pytest.mark.usefixtures("imitation")
@pytest.mark.parametrize(
    ("name", "calls"), [("kernel", kernel_calls), ("cutensor", custom_calls)]
)
def test_it_agrees_with_the_lowering(request, name, calls):
    if name == "cutensor":
        request.getfixturevalue("without_nvrtc")
    subscripts, *operands = APPLY
    with options(autotune=False):
        (step,) = explain(*APPLY).steps
        program = (
            jax.jit(functools.partial(contract, subscripts)).lower(*operands).as_text()
        )
    assert step.route == name
    assert f"tensor<{step.workspace_bytes}xui8>" in calls(program)[0]


def test_without_a_gpu_it_says_what_one_would_do(no_gpu):
    (step,) = explain(*APPLY).steps
    assert (step.route, step.timings_ms) == ("xla", {})
    assert "the rules say kernel" in step.reason
    with options(route="cutensor", workspace_limit=10**6):
        (step,) = explain(*APPLY).steps
    assert (step.route, step.workspace_bytes) == ("cutensor", 10**6)


@pytest.mark.usefixtures("imitation")
def test_sharded_operands():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    x = jax.device_put(np.ones((4, 4)), jax.NamedSharding(mesh, jax.P("x")))
    reports = [explain("ij,ik", x, x)]
    jax.make_jaxpr(lambda x: reports.append(explain("ij,ik", x, x)))(x)
    with jax.set_mesh(mesh):
        reports.append(explain("ij,ik", abstract((4, 4)), abstract((4, 4))))
    assert ["sharded" in report.steps[0].reason for report in reports] == [True] * 3


def test_xla_s_workspace_counts_the_cast_of_a_real_operand():
    with options(route="xla"):
        (step,) = explain(
            "ij,jk", abstract((8, 9), "complex64"), abstract((9, 10))
        ).steps
    assert step.workspace_bytes == 9 * 10 * 8


def test_arrays_scalars_and_tracers():
    expected = explain("i,,i", np.ones(3, np.float32), 2.0, abstract((3,)))
    seen = []
    jax.make_jaxpr(lambda x: seen.append(explain("i,,i", x, 2.0, x)))(abstract((3,)))
    assert seen == [expected]
    assert explain("i", np.ones(3)).steps == ()


def test_the_table():
    report = explain(np.ones((512, 512)), ["<b>", "j"], np.ones(512), ["j"])
    report = dataclasses.replace(
        report,
        steps=(
            dataclasses.replace(
                report.steps[0],
                reason="<script>",
                timings_ms={"cutensor(#1)": 2.0, "cutensor(#2)": 1.25, "xla": 3.0},
            ),
        ),
    )
    heading, row, totals = str(report).splitlines()
    assert row.index("2.008 MiB") == heading.index("bytes")
    assert "cutensor 1.25, xla 3 " in row
    assert totals.startswith("5.24e+05 FLOPs")
    assert "<td>aj,j-&gt;a</td>" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


@pytest.mark.usefixtures("route")
def test_steps_and_their_derivatives_carry_subscripts_into_the_profiler():
    gradient = jax.grad(lambda x: contract("pq,qr,rs->", x, x, x, optimize=False))
    program = jax.jit(gradient).lower(abstract((3, 3))).compile().as_text()
    assert "transpose(jvp(" in program
    assert "q,qr->r" in program
