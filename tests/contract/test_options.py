import concurrent.futures

import jax
import numpy as np
import pytest

from jax_cutensor import contract, dot_general, options
from jax_cutensor._options import Options, _from_environment, current_options
from tests.helpers import custom_calls, output_of


def square(x):
    return contract("ij,jk->ik", x, x)


def test_nested_contexts_inherit_and_restore():
    before = current_options()
    with options(route="xla"):
        with options(workspace_limit=0), options(autotune=False):
            assert current_options() == Options("xla", False, 0)
        with pytest.raises(KeyError), options(route="cutensor"):
            raise KeyError
        assert current_options().route == "xla"
    assert current_options() == before


@pytest.mark.usefixtures("cutensor")
def test_a_change_retraces_jit():
    function = jax.jit(square)
    for name in ("xla", "cutensor", "xla"):
        with options(route=name):
            program = function.lower(np.eye(2)).as_text()
        assert len(custom_calls(program)) == (name == "cutensor")


@pytest.mark.usefixtures("cutensor")
def test_derivatives_keep_the_options_of_their_call():
    def loss(x):
        with options(route="cutensor"):
            return square(x).sum()

    with options(route="xla"):
        program = jax.jit(jax.value_and_grad(loss)).lower(np.eye(2)).as_text()
    assert len(custom_calls(program)) == 3


def test_cutensor_never_falls_back_off_cuda():
    with jax.default_device(jax.devices("cpu")[0]), options(route="cutensor"):
        with pytest.raises(ValueError, match="not for an NVIDIA GPU"):
            square(np.eye(2))
        assert contract("ii", np.eye(2)) == 2
        assert square(np.eye(2, dtype=int))[0, 0] == 1
        assert square(np.eye(0)).shape == (0, 0)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"route": "cublas"}, ValueError, "route must be one of .* but is 'cublas'"),
        ({"autotune": "no"}, TypeError, "autotune must be a bool"),
        ({"workspace_limit": -1}, ValueError, "whole number of bytes"),
        ({"workspace_limit": 0.5}, ValueError, "whole number of bytes"),
        ({"workspace_limit": "1G"}, ValueError, "such as MB for 10.6 bytes, or MiB"),
        ({"workspace_limit": True}, TypeError, "whole number of bytes"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        options(**settings)


def test_defaults_come_from_the_environment():
    code = "from jax_cutensor._options import current_options as c; print(c())"
    settings = {"ROUTE": "xla", "AUTOTUNE": "0", "WORKSPACE_LIMIT": "1e9"}
    printed = output_of(code, **{f"JAX_CUTENSOR_{k}": v for k, v in settings.items()})
    assert printed == "Options(route='xla', autotune=False, workspace_limit=1000000000)"


@pytest.mark.parametrize("name", ["ROUTE", "AUTOTUNE", "WORKSPACE_LIMIT"])
def test_a_bad_variable_is_named(name, monkeypatch):
    monkeypatch.setenv(f"JAX_CUTENSOR_{name}", "lots")
    with pytest.raises(ValueError, match=f"JAX_CUTENSOR_{name}: .*'lots'"):
        _from_environment()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("route", " cuTENSOR ", "cutensor"),
        ("autotune", "0 ", False),
        ("autotune", "Off", False),
        ("autotune", " ", True),
        ("workspace_limit", "1GiB", 2**30),
        ("workspace_limit", " 1.5 mb ", 1_500_000),
        ("workspace_limit", "2e3B", 2000),
    ],
)
def test_settings_as_people_type_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"JAX_CUTENSOR_{name.upper()}", text)
    assert getattr(_from_environment(), name) == value
    if name != "autotune":
        with options(**{name: text}):
            assert getattr(current_options(), name) == value


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" Highest", "highest"),
        (["HIGH", "Default "], ("high", "default")),
        ("f32_f32_f32 ", "F32_F32_F32"),
    ],
)
def test_precisions_as_people_type_them(typed, clean):
    def traced(precision):
        def products(x):
            numbers = ((1,), (0,)), ((), ())
            first = contract("ij,jk", x, x, precision=precision)
            return first, dot_general(x, x, numbers, precision)

        return str(jax.make_jaxpr(products)(np.eye(2, dtype="float32")))

    assert traced(typed) == traced(clean) != traced("default")


def test_one_context_may_be_entered_again_nested_and_on_other_threads():
    on_xla, before = options(route="xla"), current_options()

    @on_xla
    def route(_):
        with on_xla:
            return current_options().route

    for _ in range(2):
        with on_xla, concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert set(pool.map(route, range(100))) == {"xla"}
            assert route(0) == current_options().route
        assert current_options() == before
