"""`popdist.poptorch`"""

from stageline.compat import popdist, poptorch
from stageline.compat.instances import check_place


class Options(poptorch.Options):
    """A model that trains with these shares its gradients with the other instances."""

    def __init__(self, ipus_per_replica: int = 0) -> None:
        super().__init__()
        local = popdist.getNumLocalReplicas()
        check_place(popdist.getReplicaIndexOffset(), local, popdist.getNumTotalReplicas())
        self.replicationFactor(local)
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
        self.Distributed.shares_gradients = popdist.getNumInstances() > 1
