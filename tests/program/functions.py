"""Functions whose dots are hard to reach."""

import jax
from jax.experimental import pallas


@jax.custom_jvp
def square_jvp(x):
    return x @ x


square_jvp.defjvps(lambda t, _, x: 3 * t @ x)  # Wrong, to tell if it is used.


@jax.custom_vjp
def square_vjp(x):
    return x @ x


square_vjp.defvjp(lambda x: (x @ x, x), lambda x, c: (3 * c @ x,))


def in_pallas(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(kernel, out_shape=out, interpret=True)(x)
