"""The Learner beside stock Pax. Arguments name the sections to run."""

import sys
from typing import Any

import harness
import jax
import models
import numpy as np
import pax_runs
import steps
from harness import Contender, K, race, require_agreement, show, size
from models import matrices
from paxml import learners as stock
from praxis import base_layer, pax_fiddle, schedules
from praxis import optimizers as praxis
from praxis.py_utils import NestedMap

from paxclip import configs, learners, optimizers
from paxclip.configs import byte_lm

Config = pax_fiddle.Config


def learner(
    module: Any, length: int, *, auxiliary: bool = False, as_optax: bool = False, **fields: Any
) -> Any:
    """The same settings for either module's Learner. `as_optax` leaves Adam's update unclipped."""
    adam = Config(praxis.Adam, learning_rate=1e-3, lr_schedule=Config(schedules.Constant))
    if as_optax:
        adam.clip_threshold = 0.0

    def wrapped(optimizer: Any) -> Any:
        if length == 1:
            return optimizer
        if module is stock:
            return pax_runs.stock_accumulator(optimizer, length)
        return Config(
            optimizers.ShardedStaticAccumulator, optimizer_tpl=optimizer, num_sub_batches=length
        )

    main = wrapped(adam.clone().set(clip_gradient_norm_to_value=1.0))
    if auxiliary:
        fields |= {
            "auxiliary_optimizers": [wrapped(adam)],
            "auxiliary_regex": [".*aux"],
            "auxiliary_names": ["aux"],
        }
    cls = module.MultiOptimizerLearner if auxiliary else module.Learner
    return pax_fiddle.build(Config(cls, name="learner", optimizer=main, **fields))


def update_of(instance: Any, shapes: Any, summaries: bool) -> tuple[Any, Any]:
    """`update_states` and `apply_gradient` as one step, and what makes its first state."""
    hparams = NestedMap(
        {
            name: base_layer.WeightHParams(shape[-2:], repeat_prefix=list(shape[:-2]) or None)
            for name, shape in shapes.items()
        }
    )

    def step(state: Any, grads: Any) -> Any:
        with base_layer.JaxContext.new_context():
            updates, opt_state = instance.update_states(grads, state[1], state[0], hparams)
            variables = instance.apply_gradient(state[0], updates, hparams)
            return variables, opt_state, base_layer.all_global_summaries() if summaries else {}

    def init(params: Any) -> Any:
        state = (params, instance.get_grad_tx(hparams).init(params))
        # A function of its own, so that the step's trace is not cached before it is timed.
        found = jax.eval_shape(lambda: step(state, params)[2]) if summaries else {}
        return *state, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), found)

    return step, init


def stepping(instance: Any, shapes: Any, calls: int = K, summaries: bool = False) -> Contender:
    """The update on gradients that are not clipped, so that both Learners agree."""
    params, gradients = harness.problem(shapes, scale=1e-4)
    step, init = update_of(instance, shapes, summaries)
    return Contender(step, init(NestedMap(params)), list(map(NestedMap, gradients[:calls])))


def beside_stock(title: str, shapes: Any, length: int, others: Any = (), **options: Any) -> Any:
    """Races both Learners, and returns the times and our contender."""
    summaries = options.pop("summaries", False)
    own, peer = (
        stepping(learner(m, length, **options), shapes, length, summaries)
        for m in (learners, stock)
    )
    contenders = {"paxclip": own, "stock": peer} | dict(others)
    return race(title, contenders, lambda: require_agreement(own.state[0], peer.state[0])), own


def window() -> None:
    """The optimizer alone, over one window."""
    shapes = matrices(20, 1024)
    params, gradients = harness.problem(shapes)
    floor = harness.in_turn(*(step.on(params, gradients) for step in steps.floor()))
    time, own = beside_stock("One window: K=8, 21M weights, Adam", shapes, K, {"floor": floor})
    show("stock / paxclip", time["stock"] / time["paxclip"], least=8)
    show("paxclip / floor", time["paxclip"] / time["floor"], most=2)
    show("state beyond Adam's, in weights", size(own.state[1][-1]) / size(params), most=1.001)


def variations() -> None:
    """The same window with summaries, and with stacked layers and an auxiliary optimizer."""
    time, _ = beside_stock(
        "With the default summaries as outputs", matrices(20, 1024), K, summaries=True
    )
    show("stock / paxclip", time["stock"] / time["paxclip"], least=5)
    stacked = dict.fromkeys(("a", "b", "c", "aux"), (4, 1024, 1024)) | matrices(4, 1024)
    time, _ = beside_stock(
        "With those, stacked layers and an auxiliary optimizer",
        stacked,
        K,
        auxiliary=True,
        summaries=True,
    )
    show("stock / paxclip", time["stock"] / time["paxclip"], least=5)


def no_accumulation() -> None:
    """One optimizer step."""
    time, _ = beside_stock("No accumulation, with summaries", matrices(20, 1024), 1, summaries=True)
    show("paxclip / stock", time["paxclip"] / time["stock"], most=1)


def train_step() -> None:
    """The whole step of a transformer with 3.2M weights, forward and backward pass included."""
    for rows in (1, 8):
        settings = {"width": 256, "depth": 4, "sequence_length": 64, "pmap": True, "clip_norm": 1e6}
        plain = byte_lm.experiment(num_sub_batches=1, sub_batch_size=rows * K, **settings)
        # No decay, no padding and a large epsilon, so that the three agree to within rounding.
        plain.task.train.learner.set(guard=None).optimizer.set(
            decoupled_weight_decay=None,
            epsilon=1.0,
            lr_schedule=Config(schedules.Constant),
            learning_rate=1.0,
        )
        batch = pax_fiddle.build(plain.train_datasets[0]).get_next()
        batch.update(weights=np.ones_like(batch.weights), paddings=np.zeros_like(batch.weights))
        parts = [jax.tree.map(lambda x, i=i: x[i::K], batch) for i in range(K)]
        tasks = {"stock": (pax_runs.with_stock_learner(plain.task, K), parts)}
        for mode, inputs in (("across_steps", parts), ("in_step", [batch])):
            config = plain.clone()
            configs.adopt(config, num_sub_batches=K, mode=mode)
            tasks[mode] = (config.task, inputs)
        contenders = {name: training(*pair) for name, pair in tasks.items()}
        start = jax.device_get(contenders["stock"].state[0].mdl_vars)

        def agree(start: Any = start, contenders: Any = contenders) -> None:
            ends = (each.state[0].mdl_vars for each in contenders.values())
            require_agreement(*(jax.tree.map(np.subtract, end, start) for end in ends))

        time = race(
            f"Whole train step: K=8, sub-batches of {rows * 64} tokens", dict(contenders), agree, 5
        )
        print("  " + ", ".join(f"{k} {batch.ids.size / v:,.0f} tokens/s" for k, v in time.items()))
        for mode in ("across_steps", "in_step"):
            show(f"{mode} / stock, in tokens per second", time["stock"] / time[mode], least=1)


def training(task: Any, inputs: list[Any]) -> Contender:
    """Pax's train step, with its outputs kept."""
    run = pax_runs.Run(task, inputs[0])
    state = run.init()
    outputs = jax.eval_shape(run.step, state, inputs[0])[1]
    outputs = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), outputs)
    return Contender(lambda both, batch: run.step(both[0], batch), (state, outputs), inputs)


def scaling() -> None:
    """Ten times the variables."""
    sizes = {"small": matrices(5, 256), "large": matrices(50, 256)}
    pair = {name: stepping(learner(learners, K), shapes) for name, shapes in sizes.items()}
    time = race("Variables: 5 to 50", dict(pair), rounds=5)
    show("time, large / small", time["large"] / time["small"])


def compile_time() -> None:
    """Tracing and compiling the update. Without summaries, XLA prunes most of stock Pax's norms."""
    for title, shapes in (
        ("50 matrices", matrices(50, 256)),
        ("150 matrices", matrices(150, 256)),
        ("a transformer's 148 variables", models.transformer(256, 12, 256, 128).shapes),
    ):
        print(f"\nCompile time: {title}")
        for summaries in (True, False):
            own, peer = (
                stepping(learner(module, K), shapes, summaries=summaries).compile_seconds
                for module in (learners, stock)
            )
            label = f"{'with' if summaries else 'without'} summaries ({own:.0f} s) / stock's"
            show(label, own / peer, most=1.2)


if __name__ == "__main__":
    sections = [window, variations, no_accumulation, train_step, scaling, compile_time]
    harness.main(sections, sys.argv[1:])
