"""The base class that makes the parts of a model JAX pytrees."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self

import jax

Structure = tuple[tuple[str, ...], tuple[Hashable, ...]]  # The names of the children, and the static values.


class Module:
    """A part of a model that can be passed to `jax.jit`, `jax.grad` and `jax.tree.map`.

    Every attribute is a child of the pytree, except those named in `static`. These must be hashable, and a jitted
    function compiles again when they change. JAX rebuilds a module without calling `__init__`, so a mapped copy may
    hold shapes or shardings in place of arrays.
    """

    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[list[Any], Structure]:
        attributes = vars(self)
        names = tuple(sorted(attributes.keys() - self.static))
        return [attributes[name] for name in names], (names, tuple(attributes[name] for name in self.static))

    def _flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Any]], Structure]:
        children, structure = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, structure[0]), children, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: Structure, children: Iterable[Any]) -> Self:
        names, static_values = structure
        module = object.__new__(cls)
        vars(module).update(zip((*names, *cls.static), (*children, *static_values), strict=True))
        return module
