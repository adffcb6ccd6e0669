"""Taking a Pax model's loss apart into terms, each with the number that it is divided by.

Pax's loss function returns only the sum of the terms, and under pmap only what the replicas have
in common. The terms are therefore read where the model makes them, with Flax's method interceptor.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from paxml import base_metrics, metric_utils
from praxis import base_layer, layers

from paxclip.learners import _weighing
from paxclip.optimizers._pax import Parts, Tree, trees

BALANCE_LOSS = "aux_moe_load_balance_loss"
# Praxis divides its z-loss as it does the cross-entropy. The other two read only the weights.
LIKE_CROSS_ENTROPY = ("aux_z_loss", "weight_quantizer/quant_loss", "weight_quantizer/kurt_loss")
# The balance loss is a mean over groups of one size, so like a mean over positions it weighs the
# same in every sub-batch.
_FIXED, _TOKENS = "a fixed number", "tokens"


class Term(NamedTuple):
    """A mean, and the number that it is a mean over."""

    value: jax.Array
    weight: Any
    divisor: str
    """Terms whose weights are always in proportion have the same name here."""


class _LanguageLoss(NamedTuple):
    """One call of the `compute_loss` of a Praxis language model or encoder-decoder."""

    output: Any
    cross_entropy: Term
    aux_losses: dict[str, Any]
    entropy_loss: jax.Array | None


@dataclasses.dataclass
class Returned:
    """What one replica's model made in one forward pass."""

    scalars: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    per_example: Tree = None
    language_losses: list[_LanguageLoss] = dataclasses.field(default_factory=list)

    def intercept(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Runs one method of a layer, and keeps what is needed of its result."""
        result, layer, method = call(*args, **kwargs), context.module, context.method_name
        is_language = isinstance(layer, layers.TransformerLm | layers.TransformerEncoderDecoder)
        if method == "__call__" and layer.scope is not None and not layer.scope.path:
            kinds = metric_utils.extract_weighted_scalars_and_clu_metrics(result[0])
            self.scalars, self.per_example = _weighing.pairs(*kinds), result[1]
        elif method == "compute_loss" and is_language and "aux_loss" in result:
            is_stock = context.orig_method.func.__module__ == layers.TransformerLm.__module__
            # A subclass that changes the loss may do so in place, so this keeps a copy.
            self.language_losses += [_language_loss(layer, result.copy())] if is_stock else []
        return result

    def terms(self, key: str) -> dict[str, Term]:
        """The terms of one scalar, by name. The one that has the scalar's name is the rest."""
        value, weight = self.scalars[key]
        for output, rest, aux_losses, entropy_loss in self.language_losses:
            if not any(value is output[name] for name in ("total_loss", "aux_loss", "avg_xent")):
                continue
            own = {
                name: Term(each.value, each.weight, _FIXED if name.endswith(BALANCE_LOSS) else name)
                for name, each in aux_losses.items()
                if value is not output.avg_xent and not name.endswith(LIKE_CROSS_ENTROPY)
            }
            if value is output.total_loss and entropy_loss is not None:
                own["entropy_loss"] = Term(entropy_loss, output.total_weight, _TOKENS)
            others = sum(trees.widen(term.value).sum() for term in own.values())
            return {key: rest._replace(value=trees.widen(value) - others)} | own
        return {key: Term(value, _weighing.unrounded(weight, self.scalars, replicas=1), key)}


def _language_loss(layer: Any, output: Any) -> _LanguageLoss:
    softmax = layer.softmax
    by_positions = getattr(softmax, "use_tgt_labels_size_as_loss_denominator", False)
    divisor = output.get("avg_xent_weight", output.total_weight)
    sown = traverse_util.flatten_dict(layer.variables.get(base_layer.AUX_LOSS, {}))
    entropy = output.get("avg_entropy_loss")
    return _LanguageLoss(
        output=output,
        cross_entropy=Term(output.avg_xent, divisor, _FIXED if by_positions else _TOKENS),
        aux_losses={"/".join((*layer.scope.path, *path)): each for path, each in sown.items()},
        entropy_loss=None if entropy is None else entropy * layer.entropy_loss_weight,
    )


@contextlib.contextmanager
def capturing() -> Iterator[Returned]:
    """Yields a record, which the call of a model inside the `with` block fills."""
    returned = Returned()
    with nn.intercept_methods(returned.intercept):
        yield returned


def added_keys(weighing: _weighing.Weighing) -> Sequence[str]:
    """The scalars whose plain sum is optimized. There are none under an unknown aggregator."""
    known = (base_metrics.LossAggregator, base_metrics.MultiLossAggregator)
    aggregate = getattr(type(weighing.aggregator), "aggregate", None)
    return weighing.loss_keys() if aggregate in [cls.aggregate for cls in known] else ()


def as_sum(value: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    """Turns a mean and its weight into a total and that weight. A mean of nothing may be NaN."""
    weight = trees.widen(weight * 1.0)
    return jnp.where(weight != 0, trees.widen(value) * weight, 0), weight


def presence(sums: Tree) -> jax.Array:
    """The weight of a sub-batch with these pairs of `as_sum`: 1, or 0 where all their weights are.

    No count of tokens would do. A sub-batch without tokens still has its place in a mean over rows.
    """
    weights = jnp.concatenate([jnp.ravel(each) for each in jax.tree.leaves(sums)[1::2]])
    return jnp.where(((weights < 0) | ~jnp.isfinite(weights)).any(), jnp.nan, weights.any() * 1.0)


@dataclasses.dataclass(frozen=True)
class SumOfTerms:
    """A loss that adds scalars up, and whose terms have divisors of their own."""

    keys: Sequence[str]

    def parts(self, returned: Returned) -> Parts:
        """Returns one sub-batch's parts."""
        found = {key: returned.terms(key) for key in self.keys}
        if "aux_loss" in returned.scalars and len(found.get("total_loss", ())) > 1:
            found["aux_loss"] = returned.terms("aux_loss")  # It is reported, if not optimized.
        sums = {
            key: {name: as_sum(term.value, term.weight) for name, term in terms.items()}
            for key, terms in found.items()
        }
        return Parts(sums, weight=presence(sums))

    def combine(self, params: Tree, whole: Parts) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the whole batch's loss, and the value of each of its scalars."""
        values = {
            key: sum(jnp.sum(total / jnp.where(n != 0, n, 1)) for total, n in terms.values())
            for key, terms in whole.sums.items()
        }
        return jnp.stack([values[key] for key in self.keys]).sum(), jax.tree.map(
            jnp.asarray, values
        )
