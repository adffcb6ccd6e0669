import dataclasses
import logging.handlers
import re

import fiddle as fdl
import pytest
from experiments import Mixed, SmallCloudPmap, linear
from launching import last, launch
from paxml import learners as stock
from paxml import programs, sgf, tasks_lib
from paxml.tasks.lm import model_params
from praxis import optimizers as praxis
from praxis import pax_fiddle
from training import Config, optimizer, stock_accumulator, stock_learner

from paxclip import configs, learners, optimizers
from paxclip.configs._adopt import convert

UNSAVED = "--noenable_checkpoint_saving"
UNSCALED = {
    "train.summary_accumulate_interval_steps": "It is the share of batches that summaries sample.",
    "train.max_inflight_steps": "It is how far the host runs ahead of the devices.",
    "decode.profiler_capture_step": "It counts batches of decoding.",
    "decode.profiler_num_steps": "It counts batches of decoding.",
    "infer_writer.restore_checkpoint_step": "It names a checkpoint.",
    "train.init_from_checkpoint_rules.step": "It names a checkpoint of another run.",
    "train.init_from_checkpoint_rules.load_step": "`Task` rescales the step when it is loaded.",
}
"""The other fields that speak of steps, and why each stays as it is."""


def adopted(config, **options):
    handler, logger = logging.handlers.BufferingHandler(100), logging.getLogger("absl")
    logger.addHandler(handler)
    try:
        configs.adopt(config, **options)
    finally:
        logger.removeHandler(handler)
    return config.task.train, " ".join(record.getMessage() for record in handler.buffer)


def test_every_setting_is_kept_and_step_counts_are_scaled():
    config = linear(length=2, steps=20, save=6)
    config.task.train.learner.set(skip_step_gradient_norm_value=7.0, bprop_variable_exclusion=["x"])
    before = fdl.ordered_arguments(config.task.train.learner.clone())
    train, notes = adopted(config, num_sub_batches=8)
    after = fdl.ordered_arguments(train.learner)
    old, new = (fdl.ordered_arguments(each.pop("optimizer")) for each in (before, after))
    assert (after, new) == (before, old | {"num_sub_batches": 8})
    assert (train.learner.cls, train.learner.optimizer.cls) == (
        learners.Learner,
        optimizers.ShardedStaticAccumulator,
    )
    assert (train.num_train_steps, train.save_interval_steps, train.eval_interval_steps) == (
        80,
        24,
        80,
    )
    assert "num_train_steps goes from 20 to 80" in notes
    assert isinstance(pax_fiddle.build(config).train_programs()[0], learners.TrainProgram)


def named_steps(cls, prefix=""):
    """The fields of one of Pax's config classes that speak of steps, in name or in docstring."""
    names = cls._fields if issubclass(cls, tuple) else [f.name for f in dataclasses.fields(cls)]
    described = dict(re.findall(r"^ +(\w+): (.*(?:\n +(?!\w+: ).+)*)", cls.__doc__ or "", re.M))
    numbers = [n for n in names if re.search("int|float", str(cls.__annotations__.get(n)))]
    counted = [n for n in numbers if re.search(r"\bsteps?\b", described.get(n, ""))]
    return {prefix + name for name in names if "step" in name or name in counted}


def test_every_step_field_of_pax_s_task_is_classified():
    task = tasks_lib.SingleTask
    found = named_steps(task) | named_steps(
        tasks_lib.CheckpointLoadingRules, "train.init_from_checkpoint_rules."
    )
    prefixes = {"VariationalNoise": "vn", "InferWriter": "infer_writer"}
    for name, cls in vars(task).items():
        if isinstance(cls, type) and dataclasses.is_dataclass(cls):
            found |= named_steps(cls, prefixes.get(name, name.lower()) + ".")
    found.discard("train.gc_interval_steps")  # The main branch's, which concerns the host alone.
    assert found == {*convert.STEP_FIELDS, *UNSCALED}


def test_the_scaled_fields_keep_their_meaning_in_optimizer_steps():
    config = linear()
    config.task.vn.vn_start_step = 500
    config.task.train.set(summary_interval_steps=2, summary_accumulate_interval_steps=1)
    train, _ = adopted(config, num_sub_batches=8, mode="across_steps")
    assert (config.task.vn.vn_start_step, train.summary_interval_steps) == (4000, 16)
    train.summary_accumulate_interval_steps = 4
    train, _ = adopted(config, mode="in_step")
    assert (config.task.vn.vn_start_step, train.summary_accumulate_interval_steps) == (500, 2)


@pytest.mark.parametrize("is_class", [False, True])
@pytest.mark.parametrize(
    ("program", "is_whole"),
    [
        (programs.SingleTaskTrainProgram, True),
        (learners.TrainProgram, True),
        (type("Own", (programs.SingleTaskTrainProgram,), {}), False),
    ],
)
def test_whole_windows_are_the_default_where_the_train_program_allows(program, is_whole, is_class):
    def train_programs(self):
        assert self.task()
        return [program()]

    if is_class:
        own = type("Own", (SmallCloudPmap,), {"train_programs": train_programs})
        task = type("A", (configs.PaxclipMixin, own), {"PAXCLIP_NUM_SUB_BATCHES": 2})().task()
    else:
        config = linear()
        fdl.update_callable(config, type("Own", (config.cls,), {"train_programs": train_programs}))
        configs.adopt(config, num_sub_batches=2)
        task = config.task
    assert task.train.learner.optimizer.whole_windows == is_whole


def test_an_accumulator_keeps_its_mode_and_one_batch_needs_none():
    assert not adopted(linear(length=2))[0].learner.optimizer.whole_windows
    assert adopted(linear(), num_sub_batches=1)[0].learner.optimizer.cls is praxis.Adam


def test_step_counts_may_be_left():
    train, notes = adopted(linear(), num_sub_batches=4, mode="across_steps", scale_steps=False)
    assert train.num_train_steps == 12
    assert "Step counts are left" in notes


def test_pax_finds_the_ema_of_a_wrapped_optimizer():
    config = linear()
    adopted(config, num_sub_batches=4)
    assert tasks_lib.has_ema(pax_fiddle.build(config.task))


def test_modes_threshold_and_guards():
    config = linear(length=4)
    train, _ = adopted(config, mode="in_step", clip_norm=2.0, stop_after=9)
    learner = train.learner
    assert (learner.optimizer.cls, learner.optimizer.learning_rate) == (praxis.Adam, 0.1)
    assert learner.optimizer.clip_gradient_norm_to_value == 2
    assert (learner.stochastic_gradient.num_sub_batches, train.num_train_steps) == (4, 3)
    train, _ = adopted(config, mode="across_steps", stop_after=100)
    assert (train.learner.stochastic_gradient, train.learner.optimizer.num_sub_batches) == (None, 4)
    assert (len(train.learner.guard), train.learner.guard[0].limit) == (2, 9)


def test_auxiliary_accumulators_and_fields_that_praxis_ignored():
    config, main = linear(), stock_accumulator(2)
    main.optimizer_tpl.decoupled_weight_decay = 0.1
    config.task.train.learner = stock_learner(main, stock_accumulator(2))
    train, notes = adopted(config, num_sub_batches=3)
    assert train.learner.cls is learners.MultiOptimizerLearner
    assert train.learner.auxiliary_optimizers[0].cls is praxis.ShardedSgd
    assert "decoupled_weight_decay, which Praxis ignored, now takes effect" in notes


class Custom(stock.Learner):
    pass


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (Config(Custom, optimizer=optimizer()), {}, "Custom, whose own behaviour would be lost"),
        (stock_learner(optimizer(), stock_accumulator(4)), {}, "make them equal"),
        (stock_learner(optimizer()), {"mode": "inside"}, "mode='inside'"),
        (stock_learner(optimizer()), {"num_sub_batches": 0}, "num_sub_batches=0"),
        (
            stock_learner(optimizer(), stochastic_gradient=Config(sgf.DpSgdStochasticGradient)),
            {"mode": "in_step"},
            "DP-SGD",
        ),
    ],
)
def test_refusals_leave_the_config_as_it_was(learner, options, message):
    config = linear()
    config.task.train.learner = learner.clone()
    with pytest.raises(ValueError, match=message):
        configs.adopt(config, **options)
    assert config.task.train.learner == learner


@pytest.mark.parametrize("mode", ["across_steps", "whole_windows", "in_step"])
@pytest.mark.parametrize("kind", [sgf.DpSgdStochasticGradient, sgf.PercoreClippedDpSgdGradient])
def test_dp_sgd_is_refused_in_every_mode(kind, mode):
    config = linear()
    config.task.train.learner.stochastic_gradient = Config(kind, l2_norm_clip=1.0)
    with pytest.raises(ValueError, match=r"DP-SGD.*inner_batch_size"):
        configs.adopt(config, mode=mode, num_sub_batches=4)


def derived(edit, **attributes):
    """A class below the mixin that edits the task, and one below that which does not."""
    base = type("Base", (configs.PaxclipMixin, SmallCloudPmap), {"PAXCLIP_NUM_SUB_BATCHES": 8})

    class Editing(base):
        def task(self):
            task = super().task()
            edit(task)
            return task

    return type("Last", (Editing,), {f"PAXCLIP_{k.upper()}": v for k, v in attributes.items()})


@pytest.mark.parametrize("mode", ["across_steps", "whole_windows", "in_step"])
def test_edits_below_the_mixin_hold(mode):
    def edit(task):
        model_params.set_default_adam(task, 0.5, 0.0)
        learner = task.train.learner
        learner.optimizer.learning_rate /= 2
        learner.optimizer.beta2 = 0.75
        learner.guard = learner.guard[:1]
        task.train.num_train_steps = 40

    task = derived(edit, mode=mode, stop_after=9, steps=7, clip_norm=0.1)().task()
    learner = pax_fiddle.build(task.train.learner.set(name="learner"))
    holder = learner.stochastic_gradient if mode == "in_step" else learner.optimizer
    adam = getattr(learner.optimizer, "base_optimizer", learner.optimizer)
    assert (holder.num_sub_batches, adam.learning_rate, adam.beta2) == (8, 0.25, 0.75)
    assert (adam.clip_gradient_norm_to_value, len(learner.guard)) == (5, 1)
    assert task.train.num_train_steps == (320 if mode == "across_steps" else 40)


def test_the_task_is_converted_once_however_it_is_asked_for():
    cls = derived(lambda task: None, steps=100)
    experiment = cls()
    task = cls.task(experiment)
    assert task.train.learner.optimizer.num_sub_batches == 8
    task.train.num_train_steps = 7
    experiment.task = lambda: task
    assert experiment.task().train.num_train_steps == 7


def test_the_mixin_s_own_settings_hold_where_nothing_edits_them():
    def replace(task):
        task.train.learner = SmallCloudPmap().task().train.learner

    for edit in (lambda task: None, replace):
        train = derived(edit, steps=7, clip_norm=0.1, skip_spikes=True, max_passes=9)().task().train
        assert pax_fiddle.build(train.learner.optimizer).clip_gradient_norm_to_value == 0.1
        assert (train.num_train_steps, len(train.learner.guard), train.learner.max_passes) == (
            7,
            1,
            9,
        )


def test_adopt_has_the_last_word_over_the_mixin():
    config = Config(derived(lambda task: None))
    configs.adopt(config, num_sub_batches=2)
    train = pax_fiddle.build(config).task().train
    assert (train.learner.optimizer.num_sub_batches, train.num_train_steps) == (2, 3)


def test_a_misspelt_attribute_or_a_flag_in_words_is_refused():
    with pytest.raises(TypeError, match=r"PAXCLIP_NUM_SUBBATCHES .* use PAXCLIP_NUM_SUB_BATCHES,"):
        derived(None, num_subbatches=8)
    for flag in ("skip_spikes", "scale_steps"):
        with pytest.raises(ValueError, match=f"{flag}='no' is not valid"):
            configs.adopt(linear(), **{flag: "no"})


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="list PaxclipMixin first"):
        type("Wrong", (SmallCloudPmap, configs.PaxclipMixin), {})
    preset = type("Preset", (configs.PaxclipMixin,), {"PAXCLIP_NUM_SUB_BATCHES": 3})
    assert (
        type("Right", (preset, SmallCloudPmap), {})().task().train.learner.optimizer.num_sub_batches
        == 3
    )
    assert Mixed().task().train.learner.repeat_prefix_sep == "_"


@pytest.mark.slow
def test_the_mixin_on_lm_cloud(tmp_path):
    log = launch(tmp_path / "run", "--exp=experiments.Mixed", UNSAVED, devices=2)
    assert "paxclip: Each batch is now split into 2 sub-batches" in log
    assert last(tmp_path / "run", "learning/optimizer_steps") == 3


@pytest.mark.slow
def test_the_fiddler_on_lm_cloud(tmp_path):
    flags = ("--fdl_config=experiments.cloud", "--fiddler=paxclip.configs.adopt(num_sub_batches=2)")
    assert "an optimizer step on 2 of the input's batches" in launch(
        tmp_path / "run", *flags, UNSAVED
    )
    assert last(tmp_path / "run", "learning/optimizer_steps") == 3


@pytest.mark.parametrize(("stop_after", "expected"), [(None, 48), (10, 5), (100, 48)])
def test_the_spike_guard_fits_the_learner_and_is_added_once(stop_after, expected):
    config = linear()
    configs.adopt(config, mode="in_step", num_sub_batches=2, stop_after=stop_after)
    for _ in range(2):
        configs.adopt(config, skip_spikes=True)
    guards = pax_fiddle.build(config.task.train.learner.guard)
    (guard,) = [each for each in guards if each.name == "spikes"]
    assert guard.accept_after == expected


def test_the_spike_guard_is_refused_where_nothing_is_skipped():
    config = linear()
    config.task.train.learner.enable_skip_step_on_gradient_anomalies = False
    with pytest.raises(ValueError, match="skip_spikes=True would have no effect"):
        configs.adopt(config, skip_spikes=True)


def test_the_replicas_axis_reaches_the_learner_by_every_route():
    class Off(Mixed):
        PAXCLIP_REPLICA_AXIS = ()

    assert Off().task().train.learner.replica_axis == ()
    named, moved = linear(), linear()
    configs.adopt(named, num_sub_batches=2, replica_axis="replica")
    configs.adopt(moved, num_sub_batches=2, mode="in_step")
    moved.task.train.learner.stochastic_gradient.replica_axis = "replica"
    for config in (named, moved):
        configs.adopt(config, mode="whole_windows")
        assert config.task.train.learner.replica_axis == "replica"


def test_the_mixin_adds_the_spike_guard():
    class Safe(Mixed):
        PAXCLIP_SKIP_SPIKES = True

    assert [guard.cls for guard in Safe().task().train.learner.guard] == [optimizers.skip_spikes]
