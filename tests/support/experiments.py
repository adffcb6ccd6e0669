"""Small experiments for the tests that run the launcher and the command line."""

import multiprocessing
import os
import signal
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorflow as tf
from paxml import experiment_registry, parameterized_experiment, sgf, tasks_lib
from paxml import learners as stock
from paxml.tasks.lm.params import lm_cloud
from praxis import base_input, base_layer, layers, pax_fiddle
from praxis import optimizers as praxis
from training import Config, Regression, accumulator, learner, optimizer, rows, stock_accumulator

from paxclip import configs, optimizers
from paxclip.configs import byte_lm
from paxclip.learners._stock import versions

GROUP = Config(optimizers.ClipGroup, name="weights", patterns=["/w$"], max_norm=0.5)


class Rows(base_input.BaseInput):
    """All hosts' rows together are one host's. A bad batch has a NaN in its last row."""

    bad: tuple[int, ...] = ()
    empty: tuple[int, ...] = ()
    all_bad: tuple[int, ...] = ()
    kill_at: int | None = None
    term_at: int | None = None

    def __post_init__(self):
        super().__post_init__()
        self._step = 0

    def get_next(self):
        if self._step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if self._step == self.term_at and self.infeed_host_index == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        batch = rows(self.batch_size * self.num_infeed_hosts, self._step)
        batch.x[-1] *= np.nan if self._step in self.bad else 1
        batch.x *= np.nan if self._step in self.all_bad else 1
        batch.mask *= self._step not in self.empty
        self._step += 1
        return jax.tree.map(
            lambda x: np.split(x, self.num_infeed_hosts)[self.infeed_host_index], batch
        )

    def _get_state_internal(self):
        return str(self._step).encode()

    def _set_state_internal(self, state):
        self._step = int(state)


class Unplaced(Rows):
    _get_state_internal = base_input.BaseInput._get_state_internal
    _set_state_internal = base_input.BaseInput._set_state_internal


class Forking(Rows):
    """Ends a worker as `multiprocessing` does at exit."""

    def get_next(self):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        worker.start()
        time.sleep(0.2)
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
        return super().get_next()


class Failing(Rows):
    def save(self, checkpoint_path):
        raise NotImplementedError("This pipeline has state of its own.")


class LikeSeqIO(Rows):
    """Saves a TensorFlow checkpoint, and takes no account of a batch that was peeked at."""

    def get_next(self):
        batch = super().get_next()
        batch.narrow = batch.mask.astype(jax.numpy.bfloat16)
        return batch

    def _get_state_internal(self):
        raise NotImplementedError

    def save(self, checkpoint_path):
        tf.train.Checkpoint(step=tf.Variable(self._step)).write(os.fspath(checkpoint_path))

    def restore(self, checkpoint_path):
        tf.train.Checkpoint(step=(step := tf.Variable(0))).read(os.fspath(checkpoint_path))
        self._peek, self._step = None, int(step)


def linear(
    length=1, steps=12, bad=(), kill_at=None, pmap=False, save=100, ema_decay=0.9, position=True
):
    """Stock Pax throughout, with its own accumulator where `length` is above 1."""
    fields = {"learning_rate": 0.1, "clip_gradient_norm_to_value": 0.5, "ema_decay": ema_decay}
    main = optimizer(praxis.Adam, **fields)
    if length > 1:
        main = stock_accumulator(length, **fields).set(optimizer_tpl=Config(praxis.Adam))
    task = Config(tasks_lib.SingleTask, name="task", model=Config(Regression, name="model"))
    if not pmap:
        mesh = {"ici_mesh_shape": [jax.device_count()], "mesh_axis_names": ["replica"]}
        task.model.set(**mesh)
    frozen = {"bprop_variable_exclusion": [".*rows"]}  # Praxis's accumulator fails on integers.
    task.train.set(
        learner=Config(stock.Learner, loss_name="total_loss", optimizer=main, **frozen),
        num_train_steps=steps,
        save_interval_steps=save,
        summary_interval_steps=1,
        eval_interval_steps=steps,
        eval_skip_train=True,
        enable_input_checkpointing=position,
    )
    data = Config(Rows, batch_size=16 // jax.process_count())
    return Config(
        parameterized_experiment.ParameterizedExperiment,
        task=task,
        train_datasets=[data.clone().set(is_training=True, bad=tuple(bad), kill_at=kill_at)],
        eval_datasets=[data.clone().set(name="held_out")],
    )


def ours(num_sub_batches=4, mode="across_steps", stop_after=None, everything=False, **options):
    config = linear(**options)
    if everything:
        config.task.train.learner.optimizer.clip_gradient_norm_to_value = 0.0
    settings = {"num_sub_batches": num_sub_batches, "mode": mode, "stop_after": stop_after}
    configs.adopt(config, scale_steps=False, **settings)
    if everything:
        own = config.task.train.learner
        # These are the settings of the release that wrote the stored checkpoints.
        spikes = Config(optimizers.skip_spikes, history=4, strict=True, sigmas=6)
        guards = [spikes, Config(optimizers.noise_scale)]
        own.guard = [*(own.guard or ()), *guards]
        own.clipper = [
            Config(optimizers.clip_by_group, [GROUP], rest="others"),
            Config(optimizers.zclip),
            Config(optimizers.autoclip, history=4),
        ]
    return config


def stock_sgd(**options):
    """The linear model under clipped SGD, for which `training.big_batches` is the oracle."""
    config = linear(**options)
    main = optimizer(learning_rate=0.1, clip_gradient_norm_to_value=0.5)
    config.task.train.learner.optimizer = main
    return config


def sgd(mode="whole_windows", steps=6, source=(), adopt=(), learner=(), kind="Rows", **options):
    config = stock_sgd(steps=steps, **options)
    pax_fiddle.update_callable(config.train_datasets[0], globals()[kind])
    config.train_datasets[0].set(**dict(source))
    configs.adopt(config, mode=mode, **dict(adopt) or {"num_sub_batches": 4})
    config.task.train.learner.set(**dict(learner))
    return config


def like_seqio(**options):
    config = sgd(kind="LikeSeqIO", position=False, **options)
    config.task.train.set(eval_skip_train=False, eval_interval_steps=2)
    return config


def warm_from(folder, source=None, config=None):
    source, config = source or ours(2), config or ours(2, "whole_windows", steps=3)
    specs = Config(base_input.DatasetInputSpecsProvider, input_p=source.train_datasets[0])
    rules = tasks_lib.CheckpointLoadingRules(
        source.task, [("(.*)", "{}")], load_step=True, input_specs_provider_p=specs
    )
    config.task.train.init_from_checkpoint_rules = {str(folder): rules}
    return config


class WithTable(Regression):
    def setup(self):
        super().setup()
        sharded = {"mesh_shape": self.mesh_shape, "tensor_split_dims_mapping": ["replica", None]}
        self.create_variable("table", base_layer.WeightHParams([1001, 5], **sharded))

    def compute_predictions(self, batch):
        return super().compute_predictions(batch) + self.theta.table.mean()


def uneven():
    config = linear(steps=2)
    pax_fiddle.update_callable(config.task.model, WithTable)
    return config


def tiny_lm(**options):
    config = byte_lm.experiment(**{"width": 16, "sequence_length": 32, "steps": 3} | options)
    config.eval_datasets[0].set(reset_for_eval=False, eval_loop_num_batches=1)
    return config


def die_while_saving(config, step):
    """A fiddler: SIGKILL once the checkpoint's files are written, before it is committed."""
    module = ocp._src.path.atomicity if versions.IS_MAIN else ocp.utils
    commit = module.on_commit_callback

    def die_or_commit(temporary, *args, **kwargs):
        final = temporary.get_final() if versions.IS_MAIN else args[0]
        if final.name.endswith(f"{step:08d}"):
            os.kill(os.getpid(), signal.SIGKILL)
        return commit(temporary, *args, **kwargs)

    module.on_commit_callback = die_or_commit


def with_stock_accumulator(config):
    """A fiddler: the language model as one would configure it without paxclip."""
    ours = config.task.train.learner.optimizer
    inner = ours.optimizer_tpl
    fields = ("learning_rate", "lr_schedule", "decoupled_weight_decay")
    outer = {field: getattr(inner, field) for field in fields} | {
        "clip_gradient_norm_to_value": 1.0
    }
    main = accumulator(
        ours.num_sub_batches, Config(praxis.Adam), praxis.ShardedStaticAccumulator, **outer
    )
    config.task.train.learner = Config(stock.Learner, loss_name="total_loss", optimizer=main)


def with_sgd(config):
    config.task.train.learner.optimizer.optimizer_tpl = optimizer()


def with_groups(config):
    """A fiddler: an auxiliary optimizer, and clip groups."""
    main = config.task.train.learner.optimizer
    main.optimizer_tpl.clip_gradient_norm_to_value = 0.0
    clipper = Config(optimizers.clip_by_group, [GROUP], rest="others")
    config.task.train.learner = learner(main, optimizer(learning_rate=0.1), clipper=clipper)


def with_stock_auxiliary(config, length=4):
    """A fiddler: Pax's MultiOptimizerLearner, with Praxis's accumulator on both optimizers."""
    old = config.task.train.learner
    frozen = {"bprop_variable_exclusion": [*old.bprop_variable_exclusion, ".*amax"]}
    auxiliary = stock_accumulator(length, learning_rate=0.1)
    config.task.train.learner = learner(old.optimizer, auxiliary, module=stock, **frozen)


def multi():
    config = linear(4, steps=10)
    with_stock_auxiliary(config)
    return config


def two_optimizers(**options):
    config = linear(steps=4, save=2, **options)
    old = config.task.train.learner
    frozen = {"bprop_variable_exclusion": [*old.bprop_variable_exclusion, ".*amax"]}
    auxiliary = optimizer(learning_rate=0.1)
    config.task.train.learner = learner(old.optimizer, auxiliary, module=stock, **frozen)
    return config


def with_private_cores(config):
    gradient = Config(sgf.PercoreClippedDpSgdGradient, l2_norm_clip=1.0, noise_multiplier=0.1)
    config.task.train.learner.stochastic_gradient = gradient


def with_batch_norm(config):
    config.task.model.lm_tpl.final_ln_tpl = Config(layers.BatchNorm)


class SmallCloudSpmd(lm_cloud.LmCloudSpmdTest):
    PERCORE_BATCH_SIZE, MAX_SEQ_LEN, VOCAB_SIZE, MODEL_DIMS, HIDDEN_DIMS = 1, 16, 128, 16, 32

    def task(self):
        task = super().task()
        task.train.set(num_train_steps=3, summary_interval_steps=1)
        return task


class SmallCloudPmap(lm_cloud.LmCloudTransformerAdamTest):
    PERCORE_BATCH_SIZE, MAX_SEQ_LEN, VOCAB_SIZE, MODEL_DIMS, HIDDEN_DIMS = 4, 16, 128, 16, 32
    NUM_LAYERS, NUM_HEADS = 1, 2

    def task(self):
        task = super().task()
        task.train.set(num_train_steps=3, summary_interval_steps=1)
        return task


class Mixed(configs.PaxclipMixin, SmallCloudPmap):
    PAXCLIP_NUM_SUB_BATCHES = 2
    PAXCLIP_MODE = "in_step"
    PAXCLIP_CLIP_NORM = 0.5


experiment_registry.register(Mixed, allow_overwrite=True)


def cloud():
    """Pax's `lm_cloud` experiment as a Fiddle config."""
    experiment = SmallCloudSpmd()
    return Config(
        parameterized_experiment.ParameterizedExperiment,
        task=experiment.task(),
        train_datasets=experiment.train_datasets(),
    )
