"""The accumulator as Pax needs it. This is the only part of the core that imports Praxis.

The names here are all that the learners, the configs and the commands may use of the core's inside.
The import rule keeps them from its other modules.
"""

from paxclip.optimizers._base import checks, dtypes, measuring, stages, trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.programs import Program
from paxclip.optimizers._base.stages import Record, StageState
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._clip.clipper import Clipper, WholeClipper
from paxclip.optimizers._clip.groups import GroupClipper
from paxclip.optimizers._guards import spikes, stop
from paxclip.optimizers._guards.culprit import Anomaly, last_anomaly
from paxclip.optimizers._guards.protocol import Cause, as_guards
from paxclip.optimizers._guards.stop import Stop
from paxclip.optimizers._pax import call_stack, fields, layout, roles
from paxclip.optimizers._pax.base_optimizer import BaseOptimizer
from paxclip.optimizers._pax.call_stack import TrainStep
from paxclip.optimizers._pax.fields import CLIP_FIELDS, SHARED_FIELDS, warn
from paxclip.optimizers._pax.optimizer_step import OptimizerStep, Stepped
from paxclip.optimizers._pax.ramp import Ramp
from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator
from paxclip.optimizers._pax.transformation import transformation
from paxclip.optimizers._split import cuts, means, places, report, stacking
from paxclip.optimizers._split.plan import Plan
from paxclip.optimizers._window import batches, parts, replicas, whole_loss
from paxclip.optimizers._window.accumulator import Accumulator, Closed, SubBatch, Window
from paxclip.optimizers._window.ledger import CAUSES, Ledger
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.meter import Meter
from paxclip.optimizers._window.parts import Parts
from paxclip.optimizers._window.reducers import Reducer
from paxclip.optimizers._window.rules import Rules

__all__ = [
    "CAUSES",
    "CLIP_FIELDS",
    "SHARED_FIELDS",
    "Accumulator",
    "Anomaly",
    "BaseOptimizer",
    "Cause",
    "Clipper",
    "Closed",
    "GroupClipper",
    "Ledger",
    "Loop",
    "Meter",
    "OptimizerStep",
    "Overwritten",
    "Parts",
    "Plan",
    "Program",
    "Ramp",
    "Record",
    "Reducer",
    "Rules",
    "ShardedStaticAccumulator",
    "StageState",
    "Stepped",
    "Stop",
    "SubBatch",
    "Summed",
    "TrainStep",
    "Tree",
    "WholeClipper",
    "Window",
    "as_guards",
    "batches",
    "call_stack",
    "checks",
    "cuts",
    "dtypes",
    "fields",
    "last_anomaly",
    "layout",
    "means",
    "measuring",
    "parts",
    "places",
    "replicas",
    "report",
    "roles",
    "spikes",
    "stacking",
    "stages",
    "stop",
    "transformation",
    "trees",
    "warn",
    "whole_loss",
]
