import jax
import numpy as np
import pytest

from jax_cutensor import contract, options
from jax_cutensor._options import current_options
from tests.helpers import custom_calls, output_of, run_python


def square(x):
    return contract("ij,jk->ik", x, x)


def test_nested_contexts_inherit_and_restore():
    before = current_options()
    with options(route="xla"):
        with options():
            assert current_options().route == "xla"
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


def test_an_unknown_route():
    with pytest.raises(ValueError, match=r"route must be one of .* but is 'cublas'"):
        options(route="cublas")


def test_the_default_comes_from_the_environment():
    code = "from jax_cutensor._options import current_options as c; print(c().route)"
    assert output_of(code, JAX_CUTENSOR_ROUTE="xla") == "xla"
    assert (
        "JAX_CUTENSOR_ROUTE: route must"
        in run_python(code, JAX_CUTENSOR_ROUTE="?").stderr
    )
