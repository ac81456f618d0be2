"""Hardware as data: what a device holds, and how fast it computes and talks."""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.files import PathLike, as_path, check_not_a_pointer
from stageline.ir.machine import cores
from stageline.ir.meshes import Mesh
from stageline.ir.printing import parse_bytes

TYPES = ("float64", "float32", "float16", "bfloat16")
_VERSION = 1
_VECTOR_SHARE = 1 / 8  # of the rate of matrix products, that other arithmetic runs at


@dataclass(frozen=True)
class Chip:
    """One device. Rates are a second's floating-point operations, or bytes."""

    arithmetic: Mapping[str, float]  # of matrix products, by type
    bandwidth: float  # of its own memory
    link: float  # to another device
    host_link: float
    latency: float  # of a message, in seconds
    dispatch: float = 0.0  # seconds that an instruction takes beside its work
    launch: float = 0.0  # and that a kernel does
    memory: float = math.inf
    threads: int = 0  # if it is a share of this machine's cores
    measured: Mapping[str, float] = field(default_factory=dict)  # seconds for a unit of each kind of work

    @functools.cached_property
    def prices(self) -> dict[str, float]:
        """Seconds for a unit of each kind of work that `cost.kernel_work` counts: measured, or else from the rates."""
        single, byte = 1 / self.arithmetic["float32"], 1 / self.bandwidth
        operation = single / _VECTOR_SHARE
        return {
            **{name: 1 / self.arithmetic.get(name, self.arithmetic["float32"]) for name in TYPES},
            **dict.fromkeys(("attention", "convolution"), single),
            **dict.fromkeys(("operand bytes", "near bytes", "far bytes"), byte),
            **dict.fromkeys(("operations", "strided elements", "rows", "foreign elements", "taps"), operation),
            "int8": single / 2,
            "tile elements": 8 * operation,
            "scores": 20 * operation,
            **dict.fromkeys(("kernels", "foreign kernels"), self.launch),
            **self.measured,
            "link bytes": 1 / self.link + byte,
            "exchanges": self.latency + 2 * self.dispatch,
        }


@dataclass(frozen=True)
class Target:
    """The devices that a plan may use. With no `most`, the last of `chips` repeats without end."""

    name: str
    chips: Sequence[Chip]
    host: Chip
    most: int | None = None
    usual: int = 16  # the most that devices="auto" takes, if there is no `most`
    measured: bool = False  # whether the figures come from running on it
    memory: Sequence[float] = ()  # the user's budgets, in place of the chips' own
    replicas: int = 1
    meshes: Sequence[Mesh] = ()  # of the pipeline's devices. The last repeats.

    def mesh(self, device: int) -> Mesh:
        return self.meshes[min(device, len(self.meshes) - 1)] if self.meshes else {}

    def shards(self, device: int = 0) -> int:
        return math.prod(self.mesh(device).values())

    @property
    def copies(self) -> int:
        """The chips that each of the pipeline's devices stands for."""
        return self.replicas * self.shards()

    @property
    def listed(self) -> int:
        """The number of devices that the lists of budgets and meshes imply."""
        return max(len(self.memory), len(self.meshes), 1)

    def devices(self, count: int) -> list[Chip]:
        """For each of the pipeline's devices, the chip of its first shard."""
        *firsts, total = itertools.accumulate(map(self.shards, range(count)), initial=0)
        if self.most is not None and total * self.replicas > self.most:
            raise Error(
                f"The plan needs {total * self.replicas} devices, and the target {self.name!r} has {self.most}."
            )
        for name, given in (("memory", self.memory), ("mesh", self.meshes)):
            if 1 < len(given) < count:
                raise Error(f"The plan needs {count} devices, and `{name}` lists {len(given)}.")
        chips = list(map(self._chips(total).__getitem__, firsts))
        budgets = _extended(self.memory, count) if self.memory else [chip.memory for chip in chips]
        made: dict[tuple[int, float], Chip] = {}  # equal devices stay one object, whose times are worked out once
        pairs = zip(chips, budgets, strict=True)
        return [made.setdefault((id(chip), budget), replace(chip, memory=budget)) for chip, budget in pairs]

    def _chips(self, count: int) -> list[Chip]:
        return _extended(self.chips, count)

    @property
    def is_limited(self) -> bool:
        return bool(self.memory) or any(chip.memory < math.inf for chip in self.chips)

    def with_memory(self, memory: Any) -> Target:
        if memory is None:
            return self
        given = memory.tolist() if hasattr(memory, "tolist") else memory
        given = given if isinstance(given, list | tuple) and given else [given]
        return replace(self, memory=[parse_bytes("memory", each) for each in given])


class Cpu(Target):
    """Its devices share its cores. `chips` are a device of one core among busy others, and a device of all cores."""

    def _chips(self, count: int) -> list[Chip]:
        shares = core_shares(count * self.replicas)[-count:]
        chips = {threads: self._chip(threads, max(1, count * self.replicas / cores())) for threads in set(shares)}
        return [chips[threads] for threads in shares]

    def _chip(self, threads: int, crowding: float) -> Chip:
        """What a unit of work costs all of a device's threads together is taken to be linear in their number."""
        one, whole = self.chips
        part = (threads - 1) / max(whole.threads - 1, 1)
        prices = {
            kind: crowding * (price + part * (whole.prices[kind] * whole.threads - price)) / threads
            for kind, price in one.prices.items()
        }
        return replace(one, threads=threads, measured=prices)


def core_shares(count: int) -> list[int]:
    """The threads of each of so many devices."""
    available = cores()
    return [max(1, (available + count - 1 - number) // count) for number in range(count)]


def cpu(one: Mapping[str, float], whole: Mapping[str, float], measured: bool) -> Target:
    """This machine, from the prices of work on one of its cores and on all of them."""
    copying = 1 / max(one["far bytes"], 1e-12)
    chips = [
        Chip({"float32": 1 / x["float32"]}, copying, copying / 2, copying / 2, 6e-5, 4e-6, threads=n, measured=prices)
        for x, n in ((one, 1), (whole, cores()))
        for prices in [{**x, "float64": 2 * x["float32"]}]
    ]
    return Cpu("cpu", chips, chips[0], usual=cores(), measured=measured)


# Seconds for a unit of work on one core of a recent server.
TYPICAL_PRICES = {
    "float32": 1.05e-11,
    "int8": 7e-12,
    "attention": 1.4e-11,
    "convolution": 1.3e-11,
    "operand bytes": 7e-11,
    "near bytes": 3e-11,
    "far bytes": 6e-11,
    "operations": 2e-11,
    "strided elements": 7e-10,
    "rows": 4e-9,
    "foreign elements": 6e-10,
    "taps": 4e-11,
    "tile elements": 2e-10,
    "scores": 1e-9,
    "kernels": 1e-6,
    "foreign kernels": 3e-5,
}
TYPICAL_CPU = cpu(
    TYPICAL_PRICES,
    {kind: x if "kernels" in kind else x / cores() ** 0.9 for kind, x in TYPICAL_PRICES.items()},
    measured=False,
)

# Memory, arithmetic and links are from the makers' data sheets. The rest, and all of the host, are assumptions.
_SERVER = Chip({"float32": 1e12}, bandwidth=1e11, link=2.5e10, host_link=1e11, latency=1e-5)


def _ipu(memory: float, half: float, single: float) -> Chip:
    link = 3.2e11 / 10  # the data sheet adds up all ten links, which lead to different neighbours
    return Chip({"float16": half, "float32": single}, 8e12, link, 2.5e10, 2e-6, launch=1e-6, memory=memory)


_HOPPER = {"float64": 67e12, "float32": 67e12, "float16": 989e12, "bfloat16": 989e12}
CHIPS = {
    "ipu-mk1": _ipu(304 * 2**20, 124.5e12, 31.1e12),
    "ipu-mk2": _ipu(900e6, 250e12, 62.5e12),
    "ipu-bow": _ipu(900e6, 350e12, 87.5e12),
    "h100": Chip(_HOPPER, 3.35e12, 4.5e11, 6.4e10, 5e-6, launch=3e-6, memory=80e9),
}


class Gpus(Target):
    """There are `usual` of them. Devices beyond that number share their memory and their time."""

    def _chips(self, count: int) -> list[Chip]:
        (chip,), sharers = self.chips, -(-count * self.replicas // self.usual)
        rates = {name: rate / sharers for name, rate in chip.arithmetic.items()}
        return [
            replace(chip, arithmetic=rates, bandwidth=chip.bandwidth / sharers, memory=chip.memory / sharers)
        ] * count


def gpus(count: int, memory: float) -> Target:
    """Their speed is taken to be an H100's, since a layout depends only on how its parts compare."""
    return Gpus("cuda", [replace(CHIPS["h100"], memory=memory)], _SERVER, usual=count)


def read_target(name: PathLike) -> Target:
    """One of `CHIPS`, or a file that docs/planning.md describes."""
    if isinstance(name, str) and name in CHIPS:
        return Target(name, [CHIPS[name]], _SERVER)
    path = as_path(name)
    if not os.path.exists(path) and not path.suffix:
        raise unknown("target or file", str(name), ["cpu", "cuda", *CHIPS])
    check_not_a_pointer(path)
    try:
        return _target(path.stem, json.loads(path.read_bytes()))
    except OSError as error:
        raise Error(f"Cannot read the target {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"The target {path} is not JSON: {error}.") from None
    except Error as error:
        raise Error(f"In the target {path}: {error}") from None


def _target(stem: str, content: Any) -> Target:
    entries = dict(_mapping("The content", content))
    if (version := _count("version", entries.pop("version", _VERSION))) != _VERSION:
        raise Error(f"The version is {version!r}, and this release reads {_VERSION}.")
    name, host = str(entries.pop("name", None) or stem), _chip(entries.pop("host", {}), _SERVER)
    kinds = entries.pop("devices") if "devices" in entries else [{key: entries.pop(key) for key in list(entries)}]
    for key in entries:
        raise unknown("key", key, ["version", "name", "devices", "host"])
    if not isinstance(kinds, list) or not kinds:
        raise Error("devices must be a list with at least one entry.")
    counts = [_count("count", _mapping("A device", kind).get("count", 1)) for kind in kinds]
    if sum(counts) > 1_000_000:
        raise Error(f"{sum(counts):,} devices are too many.")
    chips = [chip for kind, count in zip(kinds, counts, strict=True) for chip in [_chip(kind, None)] * count]
    return Target(name, chips, host, None if len(kinds) == 1 and "count" not in kinds[0] else len(chips))


def _chip(entry: Any, base: Chip | None) -> Chip:
    given = {key: x for key, x in _mapping("A device", entry).items() if key != "count"}
    if (like := given.pop("like", None)) is not None:
        if not isinstance(like, str) or like not in CHIPS:
            raise unknown("chip", like, CHIPS)
        base = CHIPS[like]
    figures: dict[str, Any] = {}
    for key, x in given.items():
        if key == "arithmetic":
            rates = x if isinstance(x, dict) else {"float32": x}
            for name in rates.keys() - set(TYPES):
                raise unknown("type", name, TYPES)
            figures[key] = dict(base.arithmetic if base else {}) | {
                n: _figure(key, rate, 1) for n, rate in rates.items()
            }
        elif key in ("memory", "bandwidth", "link", "host_link"):
            figures[key] = parse_bytes(key, x.strip().removesuffix("/s") if isinstance(x, str) else x)
        elif key in ("latency", "launch"):
            figures[key] = _figure(key, x, 0)
        else:
            known = ["like", "count", "memory", "arithmetic", "bandwidth", "link", "host_link", "latency", "launch"]
            raise unknown("key", key, known)
    if base:
        return replace(base, **figures)
    for key in ("arithmetic", "bandwidth", "link"):
        if key not in figures or "float32" not in figures["arithmetic"]:
            raise Error(f"A device needs `like`, or else arithmetic in float32, bandwidth and link. One lacks {key}.")
    return Chip(**{"host_link": figures["link"], "latency": 0.0, **figures})


def _figure(name: str, given: Any, least: float) -> float:
    try:
        if not isinstance(given, bool) and least <= (number := float(given)) < math.inf:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise Error(f"{name} must be a number, at least {least}, not {given!r}.")


def _count(name: str, given: Any) -> int:
    """Some writers of JSON spell 2 as 2.0 or "2"."""
    number = _figure(name, given, 1)
    return whole_number(name, int(number) if number.is_integer() else given)


def _mapping(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise Error(f"{name} must be a JSON object, not {given!r:.60}.")
    return given


def _extended(items: Sequence[Any], count: int) -> list[Any]:
    return [*items[:count], *[items[-1]] * (count - len(items))]
