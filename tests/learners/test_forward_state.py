"""Counters and statistics inside the model move as they do under the big batch."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, distance
from paxml import tasks_lib
from praxis import base_layer, base_model, layers
from praxis.base_layer import WeightHParams, WeightInit
from praxis.base_layer import WeightHParamsCollection as Collection
from praxis.layers import flax_adapter
from training import (
    Config,
    Regression,
    Trainer,
    accumulating,
    optimizer,
    rows,
    stock_learner,
    traced_warnings,
)

MODES = ["across_steps", "in_step", "whole_windows"]
BATCHES = [rows(32, seed) for seed in range(2)]
MEAN, SUM = [Collection.REQUIRES_MEAN_SYNC], [Collection.REQUIRES_SUM_SYNC]
SGD = optimizer(learning_rate=0.1)


def create(layer, name, flags):
    zero = WeightHParams([], WeightInit.Constant(0), collections=list(flags))
    layer.create_variable(name, zero, trainable=False)


class Scheduled(Regression):
    """Its loss follows a count of steps."""

    def setup(self):
        super().setup()
        create(self, "steps", MEAN)

    def compute_predictions(self, batch):
        steps = self.get_var("steps")
        self.update_var("steps", steps + 1)
        return super().compute_predictions(batch) * (1 + steps)


@pytest.mark.sample("across_steps-4", "whole_windows-None", "in_step-layout")
@pytest.mark.parametrize(
    ("mode", "layout"),
    [(mode, layout) for mode in MODES for layout in (None, 4)] + [("in_step", (2, 2, 1))],
)
def test_a_counter_ticks_once_and_a_total_adds_up(mode, layout):
    main = SGD.clone().set(ema_decay=0.5)
    model = Config(Scheduled, is_running=mode != "across_steps")
    whole = Trainer(stock_learner(main), model, BATCHES[0]).feed(*BATCHES)
    run = Trainer(accumulating(mode, 4, main), model, BATCHES[0], layout)
    state = run.windows(mode, 4, *BATCHES).variables["non_trainable"]
    assert (state["steps"], state["rows"]) == (2, 64)
    assert distance(run.change, whole.change) < 1e-5
    ours, theirs = (
        tasks_lib.extract_ema(each.on_host(each.state)).mdl_vars["non_trainable"]["steps"]
        for each in (run, whole)
    )
    close(ours, theirs)
    close(state["mean"], whole.variables["non_trainable"]["mean"], 1e-5)


@pytest.mark.sample
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("policy", "steps"), [("drop", 1), ("skip_window", 0)])
def test_a_counter_follows_the_optimizer_through_an_anomaly(mode, policy, steps):
    batch = BATCHES[0].copy()
    batch.x = np.where(np.arange(32)[:, None] == 3, np.nan, batch.x).astype("f")
    run = Trainer(accumulating(mode, 4, SGD, on_anomaly=policy), Config(Scheduled), batch)
    assert run.windows(mode, 4, batch).variables["non_trainable"]["steps"] == steps


class OneVariable(base_model.BaseModel):
    flags: tuple = ()
    kind: str = "maximum"
    is_read: bool = False

    def setup(self):
        self.create_variable("w", WeightHParams([3], WeightInit.Constant(0.5)))
        create(self, "v", self.flags)

    def compute_predictions(self, batch):
        old = self.get_var("v")
        new = {"maximum": jnp.maximum(old, batch.x.max()), "counter": old + 1, "constant": old}
        self.update_var("v", new[self.kind])
        return batch.x @ self.theta.w + (old if self.is_read else 0)

    def compute_loss(self, predictions, batch):
        return {"total_loss": (jnp.square(predictions).mean(), jnp.float32(len(batch.x)))}, {}


@pytest.mark.parametrize("mode", MODES)
def test_a_variable_without_a_flag_goes_on_from_sub_batch_to_sub_batch(mode):
    run = Trainer(accumulating(mode, 4, SGD), Config(OneVariable), BATCHES[0])
    assert run.windows(mode, 4, BATCHES[0]).variables["non_trainable"]["v"] == BATCHES[0].x.max()


@pytest.mark.parametrize("flags", [(), SUM, MEAN])
def test_state_that_the_loss_reads_and_the_batch_changes(flags):
    model = Config(OneVariable, is_read=True, flags=flags)
    with pytest.raises(ValueError, match="reads non_trainable/v, which every batch changes"):
        traced_warnings(accumulating("across_steps", 4, SGD), model, BATCHES[0])
    ours, whole = (
        Trainer(config, model, BATCHES[0]).windows(mode, 4, *BATCHES)
        for config, mode in (
            (accumulating("whole_windows", 4, SGD), "whole_windows"),
            (stock_learner(SGD), None),
        )
    )
    close(ours.variables, whole.variables, 1e-5)


def test_across_steps_a_running_mean_is_refused_and_a_counter_is_not():
    config = accumulating("across_steps", 4, SGD)
    with pytest.raises(ValueError, match=r"running mean non_trainable/v.*exact=False"):
        traced_warnings(config, Config(OneVariable, flags=MEAN), BATCHES[0])
    counter = Config(OneVariable, kind="counter", is_read=True)
    assert traced_warnings(config, counter, BATCHES[0]) == []


def summed_in_turn(x):
    return jax.lax.scan(lambda total, row: (total + row.sum(), total), 0.0, x)


UPDATES = {
    "sum": lambda v, x: v.old + jnp.square(x).sum() / 8,
    "sum and count": lambda v, x: jax.nn.relu(x).sum(0).sum() * 2 + (v.old - len(x)),
    "product of rows": lambda v, x: v.old + x[:, 0] @ x[:, 1] + jnp.ones_like(x).sum(),
    "histogram": lambda v, x: v.old + jnp.zeros(3).at[x.argmax(1)].add(1.0)[1:2].sum(),
    "sum by a schedule": lambda v, x: v.old + (x * v.steps).sum(),
    "maximum": lambda v, x: jnp.maximum(jnp.maximum(x.max(0).max(), 0.5), v.old),
    "minimum": lambda v, x: jnp.minimum(v.old, x.mean(1).min()),
    "maximum of mapped rows": lambda v, x: jnp.maximum(v.old, jax.lax.map(jnp.sum, x).max()),
}
UNPROVED = {
    "moving mean": lambda v, x: 0.9 * v.old + 0.1 * x.mean(),
    "added mean": lambda v, x: v.old + x.mean(),
    "last sum": lambda v, x: x.sum(),
    "decaying sum": lambda v, x: 0.9 * v.old + x.sum(),
    "decaying maximum": lambda v, x: jnp.maximum(0.9 * v.old, x.max()),
    "sum and one": lambda v, x: v.old + x.sum() + 1,
    "sum less the old": lambda v, x: x.sum() - v.old,
    "added maximum": lambda v, x: v.old + x.max(),
    "largest sum": lambda v, x: jnp.maximum(v.old, x.sum()),
    "largest minimum": lambda v, x: jnp.maximum(v.old, x.min()),
    "square of a sum": lambda v, x: v.old + x.sum() * x.sum(),
    "rounded sum": lambda v, x: v.old + x.sum().astype(int),
    "centred rows": lambda v, x: v.old + jnp.abs(x - x.mean()).sum(),
    "rows that read it": lambda v, x: v.old + (x - v.old).sum(),
    "rows that read a total": lambda v, x: v.old + (x * v.rows).sum(),
    "first row": lambda v, x: v.old + x[0].sum(),
    "pairs of rows": lambda v, x: v.old + (x @ x.T).sum(),
    "numbered rows": lambda v, x: v.old + x[:, 0] @ jnp.arange(len(x)),
    "power of the rows' number": lambda v, x: v.old + (x ** len(x)).sum(),
    "square of the rows' number": lambda v, x: v.old + len(x) ** 2,
    "copy of a total": lambda v, x: v.rows,
    "a turn for each row": lambda v, x: jax.lax.scan(lambda c, _: (c / 2 + 1, c), v.old, x)[0],
    "largest sum in turns": lambda v, x: jnp.maximum(v.old, summed_in_turn(x)[0]),
    "largest partial sum in turns": lambda v, x: jnp.maximum(v.old, summed_in_turn(x)[1].max()),
    "largest number of turns": lambda v, x: jnp.maximum(
        v.old, jax.lax.fori_loop(0, len(x), lambda _, turns: turns + 1, 0.0)
    ),
}


class Updating(base_layer.BaseLayer):
    kind: str = "sum"
    flags: tuple = ()

    def setup(self):
        for name, flags in {"old": self.flags, "steps": MEAN, "rows": SUM}.items():
            create(self, name, flags)

    def __call__(self, x):
        v = types.SimpleNamespace(**{k: self.get_var(k) for k in ("old", "steps", "rows")})
        others = {"count of rows": lambda v, x: v.old + len(x), "count": lambda v, x: v.old + 1}
        self.update_var("old", (UPDATES | UNPROVED | others)[self.kind](v, x))
        self.update_var("steps", v.steps + 1)
        self.update_var("rows", v.rows + len(x))
        return jnp.sin(x)


class WithUpdates(OneVariable):
    kinds: tuple = ()
    is_stacked: bool = False

    def setup(self):
        super().setup()
        configs = [Config(Updating, kind=kind, flags=self.flags) for kind in self.kinds]
        if self.is_stacked:
            configs = [Config(layers.Repeat, sub_tpl=layer, x_times=2) for layer in configs]
        self.create_children(f"layers_{len(configs)}_{self.is_stacked}", configs)

    def compute_predictions(self, batch):
        updating = getattr(self, f"layers_{len(self.kinds)}_{self.is_stacked}")
        return sum(layer(batch.x) for layer in updating) @ self.theta.w


@pytest.mark.parametrize(
    ("is_stacked", "flags", "layout"), [(False, (), None), (True, (), None), (False, SUM, 2)]
)
def test_across_steps_a_running_reduction_is_the_big_batch_s(is_stacked, flags, layout):
    kinds = tuple(UPDATES)[: 5 if layout else None]  # Under pmap, Pax can only merge sums.
    model = Config(WithUpdates, kinds=kinds, flags=flags, is_stacked=is_stacked)
    whole = Trainer(stock_learner(SGD), model, BATCHES[0]).feed(*BATCHES)
    ours = Trainer(accumulating("across_steps", 4, SGD), model, BATCHES[0], layout)
    close(ours.windows("across_steps", 4, *BATCHES).variables, whole.variables, 1e-5)


@pytest.mark.parametrize(
    ("kind", "fields", "replicas"),
    [(kind, {}, None) for kind in UNPROVED]
    + [
        ("moving mean", {"is_stacked": True}, None),
        ("added mean", {"flags": SUM}, None),
        ("count", {"flags": SUM}, None),
        ("count of rows", {"flags": MEAN}, None),
        ("maximum", {"flags": SUM}, 2),
    ],
)
def test_across_steps_any_other_update_is_refused(kind, fields, replicas):
    model = Config(WithUpdates, kinds=(kind,), **fields)
    place = "" if kind == "copy of a total" else r"at \S*test_forward_state\.py:\d+ "
    with pytest.raises(ValueError, match=rf"update of non_trainable/\S*/old {place}.*exact=False"):
        traced_warnings(accumulating("across_steps", 4, SGD), model, rows(8), replicas)


class WithFlaxBatchNorm(OneVariable):
    def setup(self):
        super().setup()
        norm = Config(
            flax_adapter.FlaxModuleAdapter,
            module_factory_method=lambda: nn.BatchNorm(use_running_average=False),
        )
        self.create_child("norm", norm)

    def compute_predictions(self, batch):
        return self.norm(batch.x) @ self.theta.w


@pytest.mark.parametrize("exact", [True, False])
def test_the_mean_of_flax_s_batch_norm_is_the_big_batch_s(exact):
    model, batch = Config(WithFlaxBatchNorm), BATCHES[0]
    run = Trainer(accumulating("in_step", 4, SGD, exact=exact), model, batch).feed(batch)
    close(run.variables["batch_stats"]["norm"]["cld"]["mean"], 0.01 * batch.x.mean(0), 1e-4)


class Stage(base_layer.BaseLayer):
    def setup(self):
        # Praxis's main branch cannot initialize a stage without weights.
        self.create_variable("scale", WeightHParams([1], WeightInit.Constant(1)))
        create(self, "steps", MEAN)

    def __call__(self, x):
        self.update_var("steps", self.get_var("steps") + 1)
        return x * self.theta.scale * self.get_var("steps")


class Pipelined(OneVariable):
    def setup(self):
        super().setup()
        stages = {"num_stages": 2, "single_stage_body": Config(Stage), "microbatch_size": 2}
        self.create_child("pipeline", Config(layers.LayerwiseShardablePipelined, **stages))

    def compute_predictions(self, batch):
        return self.pipeline(batch.x) @ self.theta.w


@pytest.mark.filterwarnings("ignore:paxclip. the result is right")
def test_a_counter_inside_a_pipeline_counts_the_big_batch_s_microbatches():
    ours, whole = (
        Trainer(config, Config(Pipelined), BATCHES[0]).feed(BATCHES[0])
        for config in (accumulating("in_step", 4, SGD), stock_learner(SGD))
    )
    close(ours.variables, whole.variables, 1e-5)
    with pytest.raises(ValueError, match="whole_windows"):
        traced_warnings(accumulating("across_steps", 4, SGD), Config(Pipelined), BATCHES[0])


class Total(OneVariable):
    def setup(self):
        super().setup()
        total = WeightHParams([], WeightInit.Constant(257), collections=SUM)
        self.create_variable("total", total, trainable=False)

    def compute_predictions(self, batch):
        self.update_var("total", self.get_var("total") + len(batch.x))
        return batch.x @ self.theta.w


def test_the_rounding_of_a_total_to_bfloat16_is_not_counted_as_a_change():
    model = Config(Total, fprop_dtype=jnp.bfloat16)
    run = Trainer(accumulating("in_step", 4, SGD, exact=False), model, BATCHES[0])
    with jax.disable_jit():  # A compiled program may leave the rounding out.
        run.feed(BATCHES[0])
    assert run.variables["non_trainable"]["total"] == 257 + 32
