"""Running a few windows beside the big batch that they stand for.

Both runs step by SGD at rate 1, in float32, and every window starts from the first weights. A
step is then the clipped gradient plus the decay. Adam would blow rounding noise up to order 1.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
from fiddle import daglish
from paxml import trainer_lib
from praxis import base_layer, layers, optimizers, pax_fiddle, schedules

from paxclip import learners
from paxclip._cli import loading
from paxclip.configs import _convert, _learner_configs
from paxclip.learners import _summaries
from paxclip.optimizers._pax import SHARED_FIELDS, Tree, trials
from paxclip.optimizers._pax import batches as rows

TOLERANCE = trials.TOLERANCE


class NothingToCompareError(Exception):
    """The big batch made no usable step."""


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

    @property
    def matches(self) -> bool:
        """Whether the two runs agree to within rounding."""
        return self.difference <= self.tolerance and not self.extra_ema_updates


def configs_in(config: Any) -> Iterator[Any]:
    """Every config nested in `config`."""
    return (node for node, _ in daglish.iterate(config) if isinstance(node, fdl.Buildable))


def _as_sgd(optimizer: Any, *, wrapped: bool = False) -> Any:
    """The same clipping, decay and EMA, on the same configs, around SGD at rate 1."""
    if _learner_configs.is_accumulator(optimizer):
        probe = optimizer.clone().set(optimizer_tpl=_as_sgd(optimizer.optimizer_tpl, wrapped=True))
    else:
        shared = {field: getattr(optimizer, field) for field in SHARED_FIELDS}
        probe = pax_fiddle.Config(optimizers.ShardedSgd, **shared)
    has_rate = optimizer.learning_rate or _learner_configs.is_a(
        optimizer, optimizers.OptaxOptimizer
    )
    schedule = None if wrapped else pax_fiddle.Config(schedules.Constant)
    return probe.set(learning_rate=float(bool(has_rate)), lr_schedule=schedule)


def stepping_by_sgd(config: Any, *, without_dropout: bool = False) -> Any:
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
    learner.optimizer = _as_sgd(learner.optimizer)
    if hasattr(learner, "auxiliary_optimizers"):
        learner.auxiliary_optimizers = list(map(_as_sgd, learner.auxiliary_optimizers))
    if _learner_configs.is_a(learner, learners.Learner):
        learner.guard = None
    config.train.set(variable_norm_summary=False, init_from_checkpoint_rules={})
    return config


def with_more_groups(config: Any, times: int) -> Any:
    """A copy of the task whose experts route `times` as many rows in groups of the same size."""
    config, routers = config.clone(), (layers.TransformerFeedForwardMoe, layers.StackedTransformer)
    for layer in list(configs_in(config.model)):
        if any(_learner_configs.is_a(layer, cls) for cls in routers):
            layer.num_groups *= times
    return config


def big_batch(config: Any) -> Any:
    """The same task without accumulation, under Pax's own Learner where that can run it."""
    config = with_more_groups(config, _learner_configs.sub_batches_per_step(config.train.learner))
    learner = config.train.learner
    learner.optimizer = _learner_configs.without_accumulator(learner.optimizer)
    if hasattr(learner, "auxiliary_optimizers"):
        learner.auxiliary_optimizers = list(
            map(_learner_configs.without_accumulator, learner.auxiliary_optimizers)
        )
    if _learner_configs.is_a(learner.stochastic_gradient, learners.SubBatchGradient):
        learner.stochastic_gradient = learner.stochastic_gradient.per_sub_batch
    stock = {ours: theirs for theirs, ours in _convert.LEARNERS.items()}
    if learner.cls in stock and learner.clipper is None:
        fdl.update_callable(learner, stock[learner.cls], drop_invalid_args=True)
    return config


class Runner:
    """Pax's train step for one task, on one device."""

    def __init__(self, config: Any, batch: Tree, variables: Tree = None) -> None:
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

    def window(self, batches: list[Tree]) -> tuple[list[Any], list[Any]]:
        """How the trained variables changed, and each step's outputs."""
        # Counters and statistics go on, so that a schedule inside the model is compared too.
        variables = self.state.mdl_vars | {base_layer.PARAMS: self.start[base_layer.PARAMS]}
        self.state, outputs = self.state.replace(mdl_vars=variables), []
        for batch in batches:
            self.state, output = self._step(self.state, jax.random.PRNGKey(0), batch)
            outputs.append(output)
        old, new = (self.trained(tree) for tree in (self.start, self.state.mdl_vars))
        return [np.float64(b) - np.float64(a) for a, b in zip(old, new, strict=True)], outputs

    def trained(self, tree: Tree) -> list[Any]:
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(self.hparams), strict=True)
        untrained = (base_layer.var_not_trainable, base_layer.var_overwrite_with_gradient)
        return [leaf for leaf, h in pairs if not any(test(h) for test in untrained)]

    def is_random(self, batch: Tree) -> bool:
        first, second = (self._step(self.state, jax.random.PRNGKey(i), batch)[1] for i in (0, 1))
        return bool(first.loss != second.loss)

    def ema_updates(self) -> int:
        def is_ema(node: Any) -> bool:
            return isinstance(node, dict) and "ema" in node

        nodes = filter(is_ema, jax.tree.leaves(self.state.opt_states, is_leaf=is_ema))
        return max((int(np.max(node["count"])) for node in nodes), default=0)


def _norm(arrays: list[Any]) -> float:
    return float(np.linalg.norm([np.linalg.norm(np.float64(x)) for x in arrays]))


def joined(batches: Sequence[Tree]) -> Tree:
    """The big batch that these stand for."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def distance(found: list[Any], expected: list[Any]) -> float:
    """The norm of the difference between two steps, as a share of the expected one's."""
    errors = [a - b for a, b in zip(found, expected, strict=True)]
    return float(np.nan_to_num(_norm(errors) / _norm(expected), nan=1.0))


class Compared(NamedTuple):
    """A comparison, and what it takes to look further into its worst window."""

    comparison: Comparison
    runner: Runner
    sub_batches: list[Tree]

    def has_equal_sub_batches(self) -> bool:
        """Whether that window repeats one sub-batch, as Pax's synthetic input does."""
        first, *others = map(jax.tree.leaves, self.sub_batches)
        return all(all(map(np.array_equal, first, other)) for other in others)


def compare(experiment: Any, config: Any, *, windows: int, without_dropout: bool) -> Compared:
    """Runs the experiment's own learner and data on one device, beside the big batch."""
    config = stepping_by_sgd(config, without_dropout=without_dropout)
    learner = config.train.learner
    length = _learner_configs.steps_per_window(learner)
    source = pax_fiddle.build(loading.train_input(experiment))
    data = [[source.get_next() for _ in range(length)] for _ in range(windows)]
    ours = Runner(config, data[0][0])
    whole = Runner(big_batch(config), data[0][0], ours.start)
    names = ours.trained(_summaries.pax_names(ours.hparams))
    rounding = float(np.finfo(np.float32).eps) * _norm(ours.trained(ours.start))
    results, uneven = [], False
    for index, batches in enumerate(data):
        (found, outputs), (expected, _) = ours.window(batches), whole.window([joined(batches)])
        if not np.isfinite(scale := _norm(expected)) or not scale:
            raise NothingToCompareError(
                f"The big batch's step has the norm {scale}, so there is nothing to compare: "
                "its rate is 0, or it was skipped as an anomaly."
            )
        errors = [np.linalg.norm(a - b) for a, b in zip(found, expected, strict=True)]
        variable = names[int(np.argmax(errors))]
        results.append((distance(found, expected), TOLERANCE + rounding / scale, variable, index))
        losses = [o.weighted_scalars.get(learner.loss_name) for o in outputs]
        uneven |= len({float(loss[1]) for loss in losses if loss}) > 1

    difference, tolerance, variable, index = max(results)
    comparison = Comparison(
        windows=windows,
        difference=difference,
        tolerance=tolerance,
        variable=variable,
        uneven_weights=uneven,
        random=ours.is_random(data[0][0]),
        extra_ema_updates=ours.ema_updates() - whole.ema_updates(),
    )
    inside = _learner_configs.sub_batches_per_step(learner)
    group_size = learner.stochastic_gradient.group_size if inside > 1 else 1
    arranged = [rows.split(batch, inside, group_size) for batch in data[index]]
    sub_batches = [rows.take(each, start) for each in arranged for start in range(inside)]
    return Compared(comparison, ours, sub_batches)
