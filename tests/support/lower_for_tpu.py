"""Lowers a pod config through Pax's partitioner. The CPU devices only lend the mesh its size."""

import math
import sys

import jax
from paxml import partitioning, trainer_lib

from paxclip._cli import loading
from paxclip.learners._stock.train_step import Batches

if hasattr(jax, "export"):
    from jax import export

    FIELD = "platforms"
else:
    from jax.experimental import export

    FIELD = "lowering_platforms"

slices = int(sys.argv[2])
for mode in ("whole_windows", "in_step"):
    with loading.quiet():
        experiment = loading.load(
            f"paxclip.configs.pods.{sys.argv[1]}(mode={mode!r}, num_slices={slices})"
        )
        built, key = loading.build(experiment), jax.random.PRNGKey(0)
        task, batch = built.task, built.batch
        partitioner = partitioning.create_partitioner(task)
        partitioner.setup(task, key, train_inputs_shape_dtype=batch)
        state = partitioner.get_train_state_metadata().padded_global_shapes
        rows = trainer_lib.BaseStepFnStaticArgs(len(batch.ids))
        batch = Batches((batch,) * 8) if mode == "whole_windows" else batch
        step, _ = partitioner.partition(trainer_lib.train_step_single_learner, batch, False)
        with partitioner.global_mesh:
            whole = jax.jit(lambda *inputs, step=step, rows=rows: step(*inputs, rows))
            lowered = export.export(whole, **{FIELD: ["tpu"]})(state, key, batch)
    weights = sum(math.prod(x.shape) for x in jax.tree.leaves(state.mdl_vars))
    where = f"{getattr(lowered, FIELD)[0]}, {lowered.nr_devices} devices"
    # Where each slice has a sum of its own, the loop carries the widest variable once for each.
    widest = max(jax.tree.leaves(state.mdl_vars), key=lambda x: math.prod(x.shape))
    sums = f"tensor<{'x'.join(map(str, (slices, *widest.shape)))}xf32>"
    loops = [line for line in lowered.mlir_module().splitlines() if "stablehlo.while" in line]
    count = slices if any(sums in line for line in loops) else 1
    print(f"{mode}: {where}, {weights / 1e9:.1f}B weights, {count} sums")
