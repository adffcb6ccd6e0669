"""Which of a Pax model's variables are trained, and which are overwritten."""

import dataclasses

import jax
import jax.numpy as jnp
from praxis import base_layer, py_utils

from paxclip.optimizers._base import trees
from paxclip.optimizers._base.trees import Tree


def mask(tree: Tree, masked: Tree) -> Tree:
    """Returns `tree` without the leaves where `masked` holds. Only their order has to agree."""
    hidden = iter(jax.tree.leaves(masked))
    return jax.tree.map(lambda leaf: py_utils.BpropMaskedNode() if next(hidden) else leaf, tree)


def without_fp8(tree: Tree, hparams: Tree) -> Tree:
    """Masks the variables whose "gradient" is their next value. Pax uses these for FP8 scales."""
    if not hparams:
        return tree
    return mask(tree, jax.tree.map(base_layer.var_overwrite_with_gradient, hparams))


def only_fp8(tree: Tree, hparams: Tree) -> Tree:
    """Masks all the other variables."""
    return mask(
        tree, jax.tree.map(lambda h: not base_layer.var_overwrite_with_gradient(h), hparams)
    )


@dataclasses.dataclass(frozen=True)
class Trained:
    """Picks the trained variables out of those that the base optimizer knows.

    Only these are judged, summed and clipped. The base optimizer sees zeros for the others.
    """

    untrained: Tree
    """True for each variable that is not trained. `None` means that all are."""

    @classmethod
    def of(cls, hparams: Tree, frozen: Tree = None) -> "Trained":
        """Reads Pax's descriptions of the variables, and the learner's mask of frozen ones."""

        def is_untrained(variable: base_layer.WeightHParams, is_frozen: bool = False) -> bool:
            return bool(
                is_frozen
                or base_layer.var_not_trainable(variable)
                or base_layer.var_overwrite_with_gradient(variable)
                or (variable.dtype is not None and not trees.is_gradient(variable))
            )

        masks = () if frozen is None else (frozen,)
        return cls(jax.tree.map(is_untrained, hparams, *masks) if hparams else None)

    def __call__(self, tree: Tree) -> Tree:
        """Masks the variables that are not trained."""
        return tree if self.untrained is None else mask(tree, self.untrained)

    def padded(self, values: Tree, variables: Tree) -> Tree:
        """Returns a tree like `variables`, of the trained ones' `values` and otherwise zeros."""
        leaves, structure = jax.tree.flatten(variables)
        positions = jax.tree.leaves(self(jax.tree.unflatten(structure, range(len(leaves)))))
        known = dict(zip(positions, jax.tree.leaves(values), strict=True))
        filled = [known[i] if i in known else jnp.zeros_like(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, filled)
