"""The parts of a model are pytrees."""

import jax
import jax.numpy as jnp
import numpy as np

from harness.models.module import Module


class Power(Module):
    static = ("exponent",)

    def __init__(self, exponent, weight, inner=None):
        self.exponent, self.weight, self.inner = exponent, jnp.asarray(weight), inner

    def __call__(self):
        assert isinstance(self.exponent, int)  # Not traced.
        return self.weight**self.exponent + (self.inner() if self.inner else 0)


def test_gradients_reach_nested_modules():
    gradient = jax.grad(Power.__call__)(Power(2, 3.0, Power(3, 2.0)))
    np.testing.assert_allclose([gradient.weight, gradient.inner.weight], [6, 12])
    assert (gradient.exponent, gradient.inner.exponent) == (2, 3)


def test_only_a_static_attribute_makes_jit_trace_again():
    traced = []
    call = jax.jit(lambda module: traced.append(module.exponent) or module())
    assert [call(Power(*arguments)) for arguments in [(2, 3.0), (2, 4.0), (3, 2.0)]] == [9, 16, 8]
    assert traced == [2, 3]


def test_a_mapped_copy_may_hold_what_the_constructor_would_refuse():
    paths = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), Power(2, 3.0, Power(3, 2.0)))
    assert (paths.weight, paths.inner.weight) == (".weight", ".inner.weight")
