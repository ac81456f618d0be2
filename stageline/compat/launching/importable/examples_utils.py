from stageline.compat.launching.child import become

become("examples_utils")
