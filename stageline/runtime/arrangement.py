"""From the arguments `replicas`, `shards`, `mesh` and `sharding` to what the compiler is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from stageline.compiler.plan import AUTO, REPLICAS, SHARDS
from stageline.compiler.targets import Cpu, Target
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.limits import MOST_DEVICES
from stageline.ir.meshes import MODEL, ROLES, USUAL_RULES, Constraints, Mesh, Tensors, checked_constraint, checked_mesh
from stageline.runtime.distributed.world import world

Count = int | str  # or AUTO
Meshes = Mesh | Sequence[Mesh]
Rules = Mapping[str, str | Mapping[str, int | str] | None]


def fixed(name: str, given: Count) -> int:
    """1, if it is left to the planner."""
    if isinstance(given, str) and given != AUTO:
        raise Error(f"{name} must be a whole number or 'auto', not {given!r}.")
    return 1 if isinstance(given, str) else whole_number(name, given, most=MOST_DEVICES)


def arrangement(
    source: Source,
    target: Target,
    replicas: Count,
    shards: Count | None,
    mesh: Meshes | None,
    sharding: Rules | None,
    max_devices: int | None,
) -> dict[str, Any]:
    """The request's fields that say on how many devices, and in what shape."""
    listed = isinstance(mesh, Sequence) and not isinstance(mesh, str) and len(mesh) > 0
    given: Any = mesh if listed else source.sharding.meshes or [source.sharding.mesh] if mesh is None else [mesh]
    meshes = list(map(checked_mesh, given))
    if shards is not None:
        if mesh is not None and any(MODEL in each for each in meshes):
            raise Error(f"shards is the size of the mesh's axis {MODEL!r}. Give it in one of the two.")
        meshes = [each | {MODEL: fixed(SHARDS, shards)} for each in meshes]
    target = replace(target, replicas=fixed(REPLICAS, replicas), meshes=meshes)
    if isinstance(target, Cpu) and world().size > 1:
        target = replace(target, usual=world().size)
    if max_devices is not None:
        target = replace(target, most=min(whole_number("max_devices", max_devices), target.most or max_devices))
    choices = frozenset(name for name, x in ((REPLICAS, replicas), (SHARDS, shards)) if isinstance(x, str))
    axes = {axis: max(each.get(axis, 1) for each in meshes) for each in meshes for axis in each}
    in_use = [axis for axis, size in axes.items() if size > 1 or (axis == MODEL and SHARDS in choices)]
    return {
        "target": target,
        "choices": choices,
        "constraints": _constraints(source, list(axes), in_use, sharding or {}),
    }


def _constraints(source: Source, axes: Sequence[str], in_use: Sequence[str], sharding: Rules) -> Constraints:
    """An axis that is called "model" or "data", and that nothing is said of, follows the usual rules."""
    if not isinstance(sharding, Mapping) or not all(isinstance(key, str) for key in sharding):
        raise Error(f"sharding must look like {{'heads': 'model', '*/kernel': {{'data': 0}}}}, not {sharding!r}.")
    names = {name: [x if isinstance(x, str) else None for x in feed.shape] for name, feed in source.feeds.items()}
    names |= source.sharding.names
    rules = {key: x for key, x in sharding.items() if not isinstance(x, Mapping)}
    known = sorted({*ROLES, *filter(None, (x for each in names.values() for x in each))})
    for name in rules.keys() - set(known):
        raise unknown("logical axis", name, known)
    for axis in (axis for x in sharding.values() if x is not None for axis in (x if isinstance(x, Mapping) else [x])):
        if not isinstance(axis, str) or axis not in axes:
            raise unknown("axis of the mesh", axis, axes)

    tensors: Tensors = {name: dict(constraints) for name, constraints in source.sharding.tensors.items()}
    for name, each in names.items():
        for dim, logical in reversed(list(enumerate(each))):  # of two that ask for one axis, the first has it
            if over := rules.get(logical or ""):
                tensors.setdefault(name, {})[over] = dim
    for pattern, constraints in ((pattern, x) for pattern, x in sharding.items() if isinstance(x, Mapping)):
        for name in _matching(source, pattern):
            tensors.setdefault(name, {}).update(
                {x: checked_constraint(name, constraint) for x, constraint in constraints.items()}
            )
    tensors = {name: {x: constraint for x, constraint in each.items() if x in in_use} for name, each in tensors.items()}

    roles = {role: axis for role, axis in rules.items() if role in ROLES and axis}
    mentioned = {*roles.values(), *(axis for each in tensors.values() for axis in each)}
    roles |= {role: axis for role, axis in USUAL_RULES.items() if axis not in mentioned and role not in rules}
    for axis in set(in_use) - mentioned - set(roles.values()):
        raise Error(f"Nothing is split over the mesh's axis {axis!r}. Say in `sharding` what should be.")
    return Constraints({name: x for name, x in tensors.items() if x}, {k: x for k, x in roles.items() if x in in_use})


def _matching(source: Source, pattern: str) -> list[str]:
    """The tensor of that name, or else the weights that the glob matches, or else any tensors that it does."""
    if pattern in source.names:
        return [pattern]
    if found := source.matching(pattern) or sorted(name for name in source.names if fnmatchcase(name, pattern)):
        return found
    raise unknown("tensor to shard", pattern, source.names)
