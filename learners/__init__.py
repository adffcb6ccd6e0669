"""Drop-in Pax learners that judge each sub-batch and clip once a window."""

from paxclip._requirements import require_pax

require_pax()

from paxclip.learners._learner.learner import Learner  # noqa: E402
from paxclip.learners._learner.multi_optimizer import MultiOptimizerLearner  # noqa: E402
from paxclip.learners._learner.sub_batch_gradient import SubBatchGradient  # noqa: E402
from paxclip.learners._program.program import TrainProgram  # noqa: E402

__all__ = ["Learner", "MultiOptimizerLearner", "SubBatchGradient", "TrainProgram"]
