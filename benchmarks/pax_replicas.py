"""What Pax's train step costs on replicas, beside stock Pax's. Arguments name the sections."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import harness
import jax
import links
import numpy as np
import pax_runs
import traffic
from harness import K, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from praxis import pax_fiddle, schedules
from praxis.py_utils import NestedMap

from paxclip import configs, optimizers
from paxclip.configs import byte_lm
from paxclip.learners._stock.train_step import Batches

AXES = ("replica", "data", "mdl")
OURS = ("whole_windows", "in_step")


class Way(NamedTuple):
    """A task, and the inputs of the steps that make one window."""

    run: pax_runs.Run
    inputs: Sequence[Any]


def _ways(mesh: Mesh) -> dict[str, Way]:
    """A transformer of 3.2M weights, with 256 tokens a sub-batch on each device."""
    plain = byte_lm.experiment(
        num_sub_batches=1,
        sub_batch_size=2 * K * mesh.size,
        width=256,
        depth=4,
        clip_norm=1e6,
        mesh_shape=mesh.devices.shape,
    )
    # No decay, no padding and a large epsilon, so that all agree to within rounding.
    plain.task.train.learner.set(guard=pax_fiddle.Config(optimizers.skip_spikes)).optimizer.set(
        decoupled_weight_decay=None,
        epsilon=1.0,
        lr_schedule=pax_fiddle.Config(schedules.Constant),
        learning_rate=1.0,
    )
    ids = np.random.default_rng(0).integers(1, 256, (2 * K * mesh.size, 129), np.int32)
    ones = np.ones(ids[:, 1:].shape, np.float32)
    batch = NestedMap(ids=ids[:, :-1], labels=ids[:, 1:], weights=ones, paddings=1 - ones)
    parts = [jax.tree.map(lambda x, i=i: x[i::K], batch) for i in range(K)]

    def adopted(mode: str) -> Any:
        config = plain.clone()
        configs.adopt(config, num_sub_batches=K, mode=mode)
        return config.task

    return {
        "big batch": Way(pax_runs.Run(pax_runs.with_stock_learner(plain.task, 1), batch), [batch]),
        "stock": Way(pax_runs.Run(pax_runs.with_stock_learner(plain.task, K), parts[0]), parts),
        "whole_windows": Way(
            pax_runs.Run(adopted("whole_windows"), parts[0]), [Batches(tuple(parts))]
        ),
        "in_step": Way(pax_runs.Run(adopted("in_step"), batch), [batch]),
    }


def _compiled(way: Way, mesh: Mesh) -> tuple[Any, Any, Any]:
    """The step, which keeps its outputs, and the shardings of its state and its input."""
    specs = way.run.task.create_train_state_partition_specs(way.run.hparams)
    of_state = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    of_input = NamedSharding(mesh, P(AXES[:2]))
    shardings = {"in_shardings": (of_state, of_input), "out_shardings": (of_state, None)}
    step = jax.jit(way.run.step, donate_argnums=0, **shardings)
    shapes = jax.eval_shape(lambda: (way.run.init(), way.inputs[0]))
    return step.lower(*shapes).compile(), of_state, of_input


def bytes_sent() -> None:
    """The bytes that cross between replicas in one window."""
    for title, shape in {
        "Four replicas": (4, 1, 1),
        "Two slices, with the weights sharded within each": (2, 2, 1),
    }.items():
        with Mesh(np.reshape(jax.devices(), shape), AXES) as mesh:
            sent = {
                name: len(way.inputs) * traffic.sent(_compiled(way, mesh)[0].as_text(), shape[1])
                for name, way in _ways(mesh).items()
            }
        whole = sent.pop("big batch")
        print(f"\n{title}: bytes between replicas, against the big batch's {whole / 1e6:.1f} MB")
        for name, each in sent.items():
            show(name, each / whole, most=1.15 if name in OURS else None)


class Training:
    """Each call makes one window."""

    def __init__(self, way: Way, mesh: Mesh) -> None:
        self._step, of_state, of_input = _compiled(way, mesh)
        self.state = jax.jit(way.run.init, out_shardings=of_state)()
        self._inputs = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, of_input, x.__getitem__), way.inputs
        )

    def __call__(self) -> None:
        for each in self._inputs:
            self.state, _ = self._step(self.state, each)
        jax.block_until_ready(self.state)

    @property
    def weights(self) -> Any:
        """A copy on the host."""
        return jax.tree.map(lambda x: np.array(x.addressable_data(0)), self.state.mdl_vars)


def link() -> None:
    """The time of a window on two processes."""
    if links.HOST is None:
        links.start("link")
        return
    with Mesh(np.reshape(jax.devices(), (2, 1, 1)), AXES) as mesh:
        contenders = {name: Training(way, mesh) for name, way in _ways(mesh).items()}
    start = contenders["big batch"].weights
    harness.in_turn(*contenders.values())()
    ends = (each.weights for each in contenders.values())
    harness.require_agreement(*(jax.tree.map(np.subtract, end, start) for end in ends))
    links.race(dict(contenders), "stock", OURS)


if __name__ == "__main__":
    links.set_up(devices=4)
    harness.main([bytes_sent, link], sys.argv[1:])
