"""Vendors' operators, and old or awkward forms of the standard ones, as the operators that the compiler knows."""
