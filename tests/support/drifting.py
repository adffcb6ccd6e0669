"""An experiment whose replicas of the weights drift apart between hosts."""

import experiments
import jax
from praxis import base_layer, pax_fiddle
from training import Regression


class WithEvenWeights(Regression):
    """Newer Orbax shares the saving of an array among its replicas only where they divide it."""

    def setup(self):
        super().setup()
        self.create_variable(
            "even", base_layer.WeightHParams([4], base_layer.WeightInit.Constant(1))
        )

    def compute_predictions(self, batch):
        return super().compute_predictions(batch) + self.theta.even.mean()


def experiment(mode="across_steps", steps=4):
    config = experiments.ours(2, mode, steps=steps)
    pax_fiddle.update_callable(config.task.model, WithEvenWeights)
    config.task.train.learner.optimizer.optimizer_tpl.learning_rate += 1e-6 * jax.process_index()
    return config


def warm_from(folder):
    return experiments.warm_from(folder, experiment(), experiment("whole_windows", steps=3))
