from stageline.compat.launching.child import become

become("popart")
