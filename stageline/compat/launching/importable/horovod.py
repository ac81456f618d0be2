from stageline.compat.launching.child import become

become("horovod")
