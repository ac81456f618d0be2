"""`popdist.popart`"""

from stageline.compat import popart, popdist


def configureSessionOptions(opts: popart.SessionOptions) -> None:
    opts.replicatedGraphCount = popdist.getNumLocalReplicas()
    opts.enableReplicatedGraphs = opts.replicatedGraphCount > 1
    if popdist.getNumInstances() > 1:
        opts.enableDistributedReplicatedGraphs = True
        opts.globalReplicationFactor = popdist.getNumTotalReplicas()
        opts.globalReplicaOffset = popdist.getReplicaIndexOffset()


def getDevice(ipusPerReplica: int = 0, *hints: object, **more: object) -> popart.DeviceInfo:
    return popart.DeviceManager().acquireDeviceById(popdist.getDeviceId(ipusPerReplica))
