"""A real SeqIO task, under Pax's default of saving no position of the input."""

import experiments
import numpy as np
import pytest
import seqio
import tensorflow as tf
from helpers import close
from launching import weights
from paxml import seqio_input, train
from praxis import pax_fiddle
from training import big_batches, rows

ROWS = {key: np.concatenate([rows(16, seed)[key] for seed in range(10)]) for key in ("x", "mask")}


def task(can_save):
    def dataset(split, shuffle_files, seed=None):
        stored = tf.data.Dataset.from_tensor_slices(ROWS)
        if can_save:
            return stored
        examples = [{key: x[at] for key, x in ROWS.items()} for at in range(len(stored))]
        return tf.data.Dataset.from_generator(
            lambda: examples, output_signature=stored.element_spec
        )

    feature = seqio.Feature(seqio.PassThroughVocabulary(1), add_eos=False, dtype=tf.float32)
    return seqio.Task("rows", seqio.FunctionDataSource(dataset, ["train"]), {"x": feature})


@pytest.mark.slow
@pytest.mark.parametrize("can_save", [True, False])
def test_a_resume_goes_on_in_the_data_where_tensorflow_can_save_it(tmp_path, caplog, can_save):
    for steps in (1, 2):
        config = experiments.sgd(steps=steps, position=False, adopt={"num_sub_batches": 2})
        config.train_datasets = [
            pax_fiddle.Config(
                seqio_input.SeqIOInput,
                mixture_or_task=task(can_save),
                split_name="train",
                task_feature_lengths={"x": 3},
                feature_converter=seqio.PassThroughFeatureConverter(),
                is_training=True,
                shuffle=False,
                batch_size=16,
            )
        ]
        train.train_and_evaluate(pax_fiddle.build(config), tmp_path, False, False)
    assert ("The input starts anew" not in caplog.text) == can_save
    assert caplog.text.count("has failed to save its position") == (0 if can_save else 2)
    windows = [(0, 1), (2, 3) if can_save else (0, 1)]
    close(weights(tmp_path, "experiments.sgd"), big_batches(windows)[0], 1e-5)
