"""PopDist's interface, over MPI. An instance is a rank of `mpiexec`. docs/popart.md has the command."""

import os
from collections.abc import Callable, Collection
from typing import Any

from stageline.compat.instances import DEVICE_IDS
from stageline.ir.errors import whole_number
from stageline.runtime.distributed.world import launched_world, make_sessions_separate

make_sessions_separate()  # in such a program one instance may well validate alone


def _setting(name: str, default: int) -> int:
    text = os.environ.get(f"POPDIST_{name}", str(default))
    return whole_number(f"POPDIST_{name}", int(text) if text.strip().isdecimal() else text, least=min(default, 1))


def init() -> None:
    launched_world()


def isPopdistEnvSet() -> bool:
    return getNumInstances() > 1 or "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def isBackendInitialized() -> bool:
    return True


def getNumInstances() -> int:
    return launched_world().size


def getInstanceIndex() -> int:
    return launched_world().rank


getLocalInstanceIndex = getInstanceIndex


def getNumLocalReplicas() -> int:
    return _setting("NUM_LOCAL_REPLICAS", max(_setting("NUM_TOTAL_REPLICAS", 1) // getNumInstances(), 1))


def getNumTotalReplicas() -> int:
    return _setting("NUM_TOTAL_REPLICAS", getNumLocalReplicas() * getNumInstances())


def getReplicaIndexOffset() -> int:
    return getInstanceIndex() * getNumLocalReplicas()


def isUniformReplicasPerInstance() -> bool:
    return True


def getNumIpusPerReplica() -> int:
    return _setting("NUM_IPUS_PER_REPLICA", 1)


def checkNumIpusPerReplica(expected: int) -> bool:
    """A replica has as many as it asks for, unless the environment says how many."""
    return _setting("NUM_IPUS_PER_REPLICA", expected) == expected


def getDeviceId(ipus_per_replica: int = 0) -> int:
    return DEVICE_IDS + (ipus_per_replica or getNumIpusPerReplica()) * getNumLocalReplicas()


def synchronize() -> None:
    launched_world().gather(None)


def execute_on_instances(instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The other instances wait until those have done."""
    with launched_world().working():
        result = function(*args, **kwargs) if getInstanceIndex() in instances else None
        synchronize()
    return result
