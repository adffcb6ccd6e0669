"""Describing how a loss would be split."""

from collections.abc import Callable, Sequence

from paxclip.optimizers._api import arguments
from paxclip.optimizers._api.calls import Call
from paxclip.optimizers._base import checks, flags
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._split import report
from paxclip.optimizers._split.report import Explanation
from paxclip.optimizers._split.run import differentiable
from paxclip.optimizers._split.sizes import dropping


@flags.standard()
def explain(
    loss_fn: Callable[..., Tree],
    /,
    *args: Tree,
    num_sub_batches: int,
    batch_argnums: int | Sequence[int] | None = None,
    **kwargs: Tree,
) -> Explanation:
    """Tells how a loss is split: its passes, and what crosses rows, by file and line.

    >>> def loss_fn(w, x):
    ...     return jnp.var(w * x)
    >>> explain(loss_fn, jnp.ones(()), jnp.ones(8), num_sub_batches=4).passes
    2

    It runs nothing, and refuses no number of passes.

    Args:
        loss_fn: As in `sub_batched`. The first array that it returns is taken for the loss.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        num_sub_batches: As in `sub_batched`.
        batch_argnums: As in `sub_batched`.
        **kwargs: Its keywords.

    Returns:
        An `Explanation`.

    Raises:
        ValueError: An argument is not valid, or the batch has no rows.
        TypeError: `loss_fn` is no function.
    """
    arguments.require_function(loss_fn)
    checks.count("num_sub_batches", num_sub_batches)
    call = Call.of(loss_fn, args, kwargs, batch_argnums)
    plan = dropping.finished(call.planned(num_sub_batches).plan)
    return report.explanation(plan, differentiable.passes(plan))
