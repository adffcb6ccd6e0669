"""Loading a user's experiment as the launcher would, for `check` and `migrate`."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from absl import flags
from absl import logging as absl_logging
from fiddle import absl_flags
from paxml import base_experiment, trainer_lib
from paxml.tasks_lib import SingleTask
from paxml.train_states import TrainState
from praxis import base_input, pax_fiddle

from paxclip._cli import one_line
from paxclip.configs import _learner_configs
from paxclip.learners._modes.mode import Mode
from paxclip.optimizers._base.trees import Tree

_PREFIX = "paxclip: "


@contextlib.contextmanager
def quiet() -> Iterator[list[str]]:
    """Silences Pax, and gathers paxclip's own warnings into the list that it yields."""
    notes: list[str] = []

    def keep(message: object, *_: object) -> bool:
        text = message.getMessage() if isinstance(message, logging.LogRecord) else str(message)
        if text.startswith(_PREFIX) and text.removeprefix(_PREFIX) not in notes:
            notes.append(text.removeprefix(_PREFIX))
        return False

    flags.FLAGS.mark_as_parsed()
    logger = absl_logging.get_absl_logger()
    logger.addFilter(keep)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = keep  # type: ignore[assignment]
            yield notes
    finally:
        logger.removeFilter(keep)


def load(
    config: str, fiddlers: Sequence[str] = (), overrides: Sequence[str] = ()
) -> base_experiment.BaseExperiment:
    """Builds the experiment that a Fiddle config, or an experiment class, describes."""
    if os.getcwd() not in sys.path:  # As under `python -m paxml.main`.
        sys.path.insert(0, os.getcwd())
    flag = absl_flags.FiddleFlag(
        name="fdl",
        default=None,
        help_string="The experiment.",
        parser=flags.ArgumentParser(),
        serializer=None,
        allow_imports=True,
    )
    doing = f"load {config!r}"
    try:
        flag.parse([f"config:{config}"])
        if isinstance(flag.value, base_experiment.BaseExperiment):
            flag.value = pax_fiddle.Config(type(flag.value))
        for change in [f"fiddler:{f}" for f in fiddlers] + [f"set:{o}" for o in overrides]:
            doing = f"apply {change!r}"
            flag.parse([change])
            _ = flag.value  # Reading the flag applies the change.
        doing = f"build {config!r}"
        experiment = pax_fiddle.build(flag.value)
    except Exception as error:
        raise ValueError(f"Cannot {doing}: {one_line(error)}") from error
    if not isinstance(experiment, base_experiment.BaseExperiment):
        raise ValueError(
            f"{config!r} gives a {type(experiment).__name__}: name an experiment class, or a "
            "function that returns the config of a ParameterizedExperiment."
        )
    return experiment


def build_task(config: pax_fiddle.Config) -> SingleTask:
    """The task, as the launcher builds it."""
    config = config.clone()
    config.model.fprop_dtype = jnp.dtype(config.model.fprop_dtype)
    return pax_fiddle.build(config)


def train_input(experiment: base_experiment.BaseExperiment) -> pax_fiddle.Config:
    """The training input's config, for this host."""
    hosts = {"num_infeed_hosts": jax.process_count(), "infeed_host_index": jax.process_index()}
    return experiment.train_datasets()[0].clone().set(**hosts)


class Built(NamedTuple):
    """An experiment's task, as a config and as built."""

    config: pax_fiddle.Config
    task: SingleTask
    batch: Tree
    """The shapes of one step's batch."""
    hparams: Tree
    """Pax's description of the variables."""

    @property
    def mode(self) -> Mode:
        """Where it accumulates."""
        return _learner_configs.mode_of(self.config.train.learner)

    def shapes(self) -> TrainState:
        """The train state's shapes."""
        return self.task.create_train_state_unpadded_shapes(self.hparams)


def build(experiment: base_experiment.BaseExperiment) -> Built:
    """Builds an experiment's task, and finds its shapes."""
    config = experiment.task()
    task, provider = build_task(config), experiment.get_input_specs_provider_params().clone()
    if issubclass(provider.cls, base_input.DatasetInputSpecsProvider):
        provider.input_p = train_input(experiment)
    batch = trainer_lib.get_train_input_specs_for_model_init(task, pax_fiddle.build(provider))
    return Built(config, task, batch, task.model.abstract_init_with_metadata(batch))
