"""The next window's batches are drawn while the devices work, and none of them is ever lost."""

import itertools

import experiments
import jax
import numpy as np
import pytest
from helpers import close, same_bits
from launching import restore, weights
from paxml import executors, train
from praxis import pax_fiddle
from training import Config, big_batches

from paxclip import configs, learners
from paxclip._cli import main
from paxclip._run import anomalies, files, positions
from paxclip.configs._checkpoints.inputs import Position
from paxclip.learners._learner.reports import Report
from paxclip.learners._program import ahead

RAMP = {"num_sub_batches": {0: 2, 2: 3, 4: 1}}
CONFIG = f"experiments.sgd(adopt={RAMP})"


def job(log_dir, config, until=None, **methods):
    """`until` ends it with a checkpoint that was not planned, as a tuner or a signal does."""
    experiment = pax_fiddle.build(config)
    (program,) = experiment.train_programs()
    if until:
        program.should_run = lambda state, step: step < until
    vars(experiment).update({"train_programs": lambda: [program]} | methods)
    train.train_and_evaluate(experiment, log_dir, False, False)
    return log_dir


def saved_ahead(log_dir):
    return [step for step, path in files.checkpoints(log_dir).items() if any(path.glob("*/peek*"))]


@pytest.fixture
def order(monkeypatch):
    """A digit for each batch that is drawn, and a bar for each verdict that is read."""
    seen, draw, read = [], experiments.Rows.get_next, Report.read_status

    def drawn(self):
        seen.extend([str(self._step % 10)] if self.is_training else [])
        return draw(self)

    monkeypatch.setattr(experiments.Rows, "get_next", drawn)
    monkeypatch.setattr(Report, "read_status", lambda self: seen.append("|") or read(self))
    return lambda: "".join(seen)[1:]  # Pax takes the shapes from an input of its own.


@pytest.mark.slow
def test_batches_are_drawn_before_the_verdict_except_before_a_planned_checkpoint(tmp_path, order):
    job(tmp_path, experiments.sgd(steps=5, save=3, bad=[2], adopt=RAMP))
    assert order() == "0123|456|7||8901||"
    assert not saved_ahead(tmp_path)


@pytest.mark.slow
@pytest.mark.sample("executor")
@pytest.mark.parametrize("why", ["executor", "asked"])
def test_nothing_is_drawn_ahead_where_it_could_be_lost_or_is_not_wanted(tmp_path, order, why):
    methods = {
        "executor": {"executor": executors.DefaultExecutor},
        "asked": {"train_programs": lambda: [learners.TrainProgram(draw_ahead=False)]},
    }
    job(tmp_path, experiments.sgd(steps=2, adopt=RAMP), **methods[why])
    assert order() == "01|23|"


@pytest.mark.slow
@pytest.mark.sample("LikeSeqIO")
@pytest.mark.parametrize(("kind", "pmap"), [("LikeSeqIO", False), ("Rows", True)])
def test_unplanned_checkpoints_change_no_bit(tmp_path, kind, pmap):
    """Each one falls on an evaluation of the training data, and on a change of length."""

    def config():
        own = experiments.sgd(kind=kind, pmap=pmap, position=False, bad=[3, 8], adopt=RAMP)
        own.task.train.set(eval_skip_train=False, eval_interval_steps=2)
        return own

    unbroken, broken = job(tmp_path / "unbroken", config()), tmp_path / "broken"
    for until in (2, 4, None):
        job(broken, config(), until)
    assert saved_ahead(broken)[:2] == [2, 4]
    named = f"experiments.sgd(pmap={pmap}, adopt={RAMP})"
    same_bits(restore(broken, named), restore(unbroken, named))
    assert anomalies.read(broken) == anomalies.read(unbroken)
    seeds = [[0, 1], [2, 4], [5, 6, 7], [9, 10, 11], [12], [13]]
    close(weights(broken, named), big_batches(seeds)[0], 1e-5)


@pytest.mark.slow
def test_a_rewind_and_a_smaller_window_take_up_the_saved_batches(tmp_path):
    job(tmp_path, experiments.sgd(), until=1)
    assert main(["rewind", str(tmp_path), "--step", "1", "--pass-over", "6"]) == 0
    for until in (2, None):
        job(tmp_path, experiments.sgd(steps=5, adopt={"num_sub_batches": 1}), until)
    close(weights(tmp_path, CONFIG), big_batches([range(4), [4], [6], [7], [8]])[0], 1e-5)


@pytest.mark.slow
def test_no_checkpoint_lies_past_a_batch_that_the_input_failed_to_give(tmp_path, monkeypatch):
    def failing(self, draw=experiments.Rows.get_next):
        batch = draw(self)
        return 1 / 0 if self._step == 6 else batch

    config = experiments.sgd(adopt=RAMP, position=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(experiments.Rows, "get_next", failing)
        job(tmp_path, config, until=2)
    assert [*files.checkpoints(tmp_path)] == [0]
    assert not any(tmp_path.glob("checkpoints/*tmp*"))
    job(tmp_path, config, until=3)
    close(weights(tmp_path, CONFIG), big_batches([[0, 1], [2, 3], [4, 5, 6]])[0], 1e-5)


def resumed(tmp_path, before, after):
    """Saves an input that has given one batch and holds two, and goes on under another config."""
    old, new = map(pax_fiddle.build, (before, after))
    old.get_next_padded()
    ahead.Ahead.of(old).fill(2)
    (path := positions.path(files.path(tmp_path), 0, 1)).parent.mkdir()
    Position(old, before, is_required=True).save(path)
    return new, Position(new, after, is_required=True).resume(path.parent.parent)


def test_the_shipped_input_draws_them_again_in_another_size(tmp_path):
    old, new = (Config(configs.TextInput, batch_size=n, is_training=True) for n in (2, 3))
    found, unbroken = resumed(tmp_path, old, new)[0], pax_fiddle.build(new)
    unbroken.get_next()
    same_bits(found.get_next_padded(), unbroken.get_next())


@pytest.mark.parametrize("paddings", [(6, 2), (0, 2), (2, 0)])
def test_saved_batches_get_the_padding_for_another_number_of_devices(tmp_path, paddings):
    old, new = (Config(experiments.LikeSeqIO, batch_size=2, batch_padding_size=n) for n in paddings)
    (found, goes_on), unbroken = resumed(tmp_path, old, new), pax_fiddle.build(new)
    unbroken.get_next()
    assert goes_on
    same_bits(*([each.get_next_padded() for _ in range(3)] for each in (found, unbroken)))


def test_a_peeked_batch_of_the_released_format_names_no_padding(tmp_path, monkeypatch):
    write = files.write_arrays
    monkeypatch.setattr(files, "write_arrays", lambda *arrays, padding: write(*arrays))
    config = Config(experiments.LikeSeqIO, batch_size=2, batch_padding_size=2)
    found, unbroken = resumed(tmp_path, config, config)[0], pax_fiddle.build(config)
    unbroken.get_next()
    same_bits(found.get_next_padded(), unbroken.get_next_padded())


class Growing(experiments.Rows):
    def get_next(self):
        return super().get_next().Transform(lambda x: x[: self._step])


@pytest.mark.parametrize(("size", "rows"), [(8, 2), (9, 4)])
def test_saved_batches_of_other_shapes_are_left_out_only_if_the_input_changed(tmp_path, size, rows):
    found, goes_on = resumed(tmp_path, *(Config(Growing, batch_size=n) for n in (8, size)))
    assert (len(found.get_next_padded().x), goes_on) == (rows, size == 8)


class Listed(experiments.Unplaced):
    def get_next(self):
        return next(self.batches)


def listed(batches):
    source = pax_fiddle.build(Config(Listed, batch_size=1))
    source.batches = iter(batches)
    return source


def test_peeking_keeps_the_order_and_the_end_comes_in_its_place():
    source = listed(range(4))
    queue = ahead.Ahead.of(source)
    assert (source.peek_padded(), ahead.untaken(source)) == (0, [0])
    queue.fill(9)
    assert (source.peek_padded(), ahead.untaken(source)) == (0, [0, 1, 2, 3])
    assert [source.get_next_padded() for _ in range(4)] == [0, 1, 2, 3]
    assert source.peek_padded() is None
    with pytest.raises(StopIteration):
        source.get_next_padded()


def test_an_input_s_error_waits_for_whoever_needs_that_batch():
    source = listed(2 // n for n in (2, 1, 0))
    ahead.Ahead.of(source).fill(3)
    assert [source.get_next_padded() for _ in range(2)] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        source.get_next_padded()


def test_an_input_may_reuse_its_arrays():
    array = np.zeros(1)
    source = listed(np.add(array, 1, out=array) for _ in itertools.count())
    queue, first = ahead.Ahead.of(source), source.get_next_padded()
    queue.fill(2)
    assert np.ravel([first, *ahead.untaken(source)]).tolist() == [1, 2, 3]


@pytest.mark.parametrize("batch", [lambda: jax.numpy.ones(1), lambda: np.array([None])])
def test_batches_on_an_accelerator_and_objects_are_not_held(monkeypatch, batch):
    source = listed([batch()] * 3)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    queue = ahead.Ahead.of(source)
    source.get_next_padded()
    queue.fill(2)
    assert not ahead.untaken(source)
