"""Running a few windows beside the big batch that they stand for.

Both runs step by SGD at rate 1, in float32, and every window starts from the first weights. A
step is then the clipped gradient plus the decay. Adam would blow rounding noise up to order 1.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
from fiddle import daglish
from numpy.typing import NDArray
from paxml import trainer_lib
from paxml.base_experiment import BaseExperiment
from praxis import base_layer, layers, optimizers, pax_fiddle, schedules

from paxclip import learners
from paxclip._cli import loading
from paxclip.configs import _learner_configs
from paxclip.configs._adopt import convert
from paxclip.configs._checkpoints.stock_state import is_ema
from paxclip.learners._learner import summaries
from paxclip.learners._stock.train_step import Batches, have_rows
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax.fields import SHARED_FIELDS

TOLERANCE = 1e-5
Arrays = list[NDArray[np.float64]]
_Change = Callable[[pax_fiddle.Config], pax_fiddle.Config]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """How far the accumulated step is from the big batch's, as a share of the latter's norm."""

    windows: int
    difference: float
    tolerance: float
    """`TOLERANCE`, plus the rounding of the weights from which the steps are read."""
    variable: str
    """The one that differs most."""
    uneven_weights: bool
    random: bool
    extra_ema_updates: int
    equal_sub_batches: bool
    """Whether the input repeats one batch or one row, as Pax's synthetic input does."""

    @property
    def matches(self) -> bool:
        """Whether the two runs agree to within rounding."""
        return self.difference <= self.tolerance and not self.extra_ema_updates


def configs_in(config: pax_fiddle.Config) -> Iterator[pax_fiddle.Config]:
    """Every config nested in `config`."""
    return (node for node, _ in daglish.iterate(config) if isinstance(node, fdl.Buildable))


def _as_sgd(optimizer: pax_fiddle.Config, *, wrapped: bool = False) -> pax_fiddle.Config:
    """The same clipping, decay and EMA, on the same configs, around SGD at rate 1."""
    if _learner_configs.is_accumulator(optimizer):
        probe = optimizer.clone().set(optimizer_tpl=_as_sgd(optimizer.optimizer_tpl, wrapped=True))
    else:
        shared = {field: getattr(optimizer, field) for field in SHARED_FIELDS}
        probe = pax_fiddle.Config(optimizers.ShardedSgd, **shared)
    is_optax = _learner_configs.is_a(optimizer, optimizers.OptaxOptimizer)
    rate = 1.0 if optimizer.learning_rate or is_optax else 0.0
    schedule = None if wrapped else pax_fiddle.Config(schedules.Constant)
    return probe.set(learning_rate=rate, lr_schedule=schedule)


def _change_optimizers(learner: pax_fiddle.Config, change: _Change) -> None:
    learner.optimizer = change(learner.optimizer)
    if auxiliary := _learner_configs.auxiliary_optimizers(learner):
        learner.auxiliary_optimizers = list(map(change, auxiliary))


def stepping_by_sgd(
    config: pax_fiddle.Config, *, without_dropout: bool = False
) -> pax_fiddle.Config:
    """A copy of the task in float32, whose step is its clipped gradient plus its decay."""
    config = config.clone()
    config.model.fprop_dtype = jnp.float32
    for layer in configs_in(config.model):
        for field in dir(layer):
            if field in ("dtype", "fprop_dtype") and getattr(layer, field, None) is not None:
                setattr(layer, field, jnp.float32)
            elif without_dropout and field.endswith("dropout_prob") and getattr(layer, field, None):
                setattr(layer, field, 0.0)
            elif without_dropout and field == "keep_prob":
                layer.keep_prob = 1.0
    learner = config.train.learner
    # A threshold on norms judges a sub-batch and the big batch differently, by design.
    learner.set(skip_step_gradient_norm_value=0.0)
    _change_optimizers(learner, _as_sgd)
    if _learner_configs.is_a(learner, learners.Learner):
        learner.guard = None
    config.train.set(variable_norm_summary=False, init_from_checkpoint_rules={})
    return config


def for_more_rows(config: pax_fiddle.Config, times: int) -> pax_fiddle.Config:
    """A copy of the task for `times` as many rows, in groups and microbatches of the same size."""
    config, routers = config.clone(), (layers.TransformerFeedForwardMoe, layers.StackedTransformer)
    pipelines = {
        layers.PipelinedTransformer: "num_pipeline_microbatches",
        layers.LayerwiseShardablePipelined: "num_microbatches",
    }
    in_pipelines: set[int] = set()
    for layer in list(configs_in(config.model)):
        for cls, field in pipelines.items():
            if _learner_configs.is_a(layer, cls):
                in_pipelines.update(map(id, configs_in(layer)))
                setattr(layer, field, getattr(layer, field) and getattr(layer, field) * times)
        if id(layer) not in in_pipelines and _learner_configs.is_a(layer, *routers):
            layer.num_groups *= times
    return config


def _big_batch(config: pax_fiddle.Config, length: int) -> pax_fiddle.Config:
    """The task for `length` batches at once, under Pax's own Learner where that can run it."""
    config = for_more_rows(config, length)
    learner = config.train.learner
    _change_optimizers(learner, _learner_configs.without_accumulator)
    if _learner_configs.is_a(learner.stochastic_gradient, learners.SubBatchGradient):
        learner.stochastic_gradient = learner.stochastic_gradient.per_sub_batch
    stock = {ours: theirs for theirs, ours in convert.LEARNERS.items()}
    if learner.cls in stock and learner.clipper is None:
        fdl.update_callable(learner, stock[learner.cls], drop_invalid_args=True)
    return config


class Runner:
    """Pax's train step for one task, on one device."""

    def __init__(self, config: pax_fiddle.Config, batch: Tree, variables: Tree = None) -> None:
        self.task = task = loading.build_task(config)
        self.hparams = hparams = task.model.abstract_init_with_metadata(batch)
        if variables is None:
            key = jax.random.PRNGKey(config.train.random_seed)
            state, _ = trainer_lib.initialize_model_state(
                task, key, batch, discard_opt_states=True, var_weight_hparams=hparams
            )
            variables = state.mdl_vars
        self.start = variables
        self.state = jax.jit(lambda v: task.create_train_state(v, hparams))(variables)
        self._step = jax.jit(
            lambda state, key, batch: trainer_lib.train_step_single_learner(
                task, state, key, batch, jnp.float32, hparams
            )
        )

    def window(self, batches: list[Tree]) -> tuple[Arrays, list[trainer_lib.StepFnOutput]]:
        """How the trained variables changed, and each step's outputs."""
        # Counters and statistics go on, so that a schedule inside the model is compared too.
        variables = self.state.mdl_vars | {base_layer.PARAMS: self.start[base_layer.PARAMS]}
        self.state, outputs = self.state.replace(mdl_vars=variables), []
        for batch in batches:
            self.state, output = self._step(self.state, jax.random.PRNGKey(0), batch)
            outputs.append(output)
        pairs = zip(self.trained(self.start), self.trained(self.state.mdl_vars), strict=True)
        return [np.asarray(new, float) - np.float64(old) for old, new in pairs], outputs

    def trained(self, tree: Tree) -> list[Tree]:
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(self.hparams), strict=True)
        untrained = (base_layer.var_not_trainable, base_layer.var_overwrite_with_gradient)
        return [leaf for leaf, h in pairs if not any(test(h) for test in untrained)]

    def is_random(self, batch: Tree) -> bool:
        first, second = (self._step(self.state, jax.random.PRNGKey(i), batch)[1] for i in (0, 1))
        return bool(first.loss != second.loss)

    def ema_updates(self) -> int:
        nodes = filter(is_ema, jax.tree.leaves(self.state.opt_states, is_leaf=is_ema))
        return max((int(np.max(node["count"])) for node in nodes), default=0)


def _norm(arrays: Arrays) -> float:
    return float(np.linalg.norm([np.linalg.norm(np.float64(x)) for x in arrays]))


def joined(batches: Sequence[Tree], group_size: int) -> Tree:
    """The big batch in which these take turns, each with this many adjacent rows."""

    def join(has_rows: bool, *parts: NDArray[np.generic]) -> NDArray[np.generic]:
        if not has_rows:
            return parts[0]
        groups = [np.reshape(x, (-1, group_size, *x.shape[1:])) for x in parts]
        return np.stack(groups, 1).reshape(-1, *parts[0].shape[1:])

    flags = jax.tree.unflatten(jax.tree.structure(batches[0]), have_rows(batches[0]))
    return jax.tree.map(join, flags, *batches)


def distance(change: Arrays, expected: Arrays) -> float:
    """The norm of the difference between two steps, as a share of the expected one's."""
    errors = [a - b for a, b in zip(change, expected, strict=True)]
    return float(np.nan_to_num(_norm(errors) / _norm(expected), nan=1.0))


def compare(
    experiment: BaseExperiment, config: pax_fiddle.Config, windows: int, length: int, group: int
) -> Comparison | str:
    """Runs a task of `stepping_by_sgd` beside the big batch, or says why that shows nothing.

    A window takes `length` of the experiment's batches, which take turns with `group` rows each.
    """
    learner = config.train.learner
    is_whole = _learner_configs.mode_of(learner).draws_batches
    source = pax_fiddle.build(loading.train_input(experiment))
    data = [[source.get_next() for _ in range(length)] for _ in range(windows)]
    ours = Runner(config, data[0][0])
    whole = Runner(_big_batch(config, length), data[0][0], ours.start)
    names = ours.trained(summaries.pax_names(ours.hparams))
    rounding = float(np.finfo(np.float32).eps) * _norm(ours.trained(ours.start))
    results, uneven = [], False
    for batches in data:
        change, outputs = ours.window([Batches(tuple(batches))] if is_whole else batches)
        expected, _ = whole.window([joined(batches, group if length > 1 else 1)])
        if not np.isfinite(scale := _norm(expected)) or not scale:
            return (
                f"The big batch's step has the norm {scale}, so there is nothing to compare: "
                "its rate is 0, or it was skipped as an anomaly."
            )
        errors = [np.linalg.norm(a - b) for a, b in zip(change, expected, strict=True)]
        variable = names[int(np.argmax(errors))]
        results.append((distance(change, expected), TOLERANCE + rounding / scale, variable))
        losses = [o.weighted_scalars.get(learner.loss_name) for o in outputs]
        uneven |= len({float(loss[1]) for loss in losses if loss}) > 1

    difference, tolerance, variable = max(results)
    first, *others = map(jax.tree.leaves, data[0])
    if not others:
        first, others = [x[:1] for x in first if x.ndim], [[x[-1:] for x in first if x.ndim]]
    return Comparison(
        windows=windows,
        difference=difference,
        tolerance=tolerance,
        variable=variable,
        uneven_weights=uneven,
        random=whole.is_random(joined(data[0], 1)),
        extra_ema_updates=ours.ema_updates() - whole.ema_updates(),
        equal_sub_batches=all(all(map(np.array_equal, first, other)) for other in others),
    )
