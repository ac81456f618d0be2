"""`horovod.popart`"""

from stageline.compat.horovod.common import *  # noqa: F403
from stageline.compat.popart import TrainingSession


class DistributedTrainingSession(TrainingSession):
    """Its options make it a distributed one, as `popdist.popart.configureSessionOptions` sets them."""


def broadcast_weights(session: TrainingSession, root_rank: int = 0) -> None:
    """As in Horovod, they reach the host's copy, and `weightsFromHost` must follow."""
    session.take_weights_of(root_rank)
