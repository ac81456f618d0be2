"""The options that say where and how a model runs. Every command that runs or plans one has them."""

from dataclasses import dataclass, fields
from typing import Annotated, Any

from stageline.backends import BACKENDS
from stageline.compiler.plan import AUTO, OFFLOADS, PADDINGS
from stageline.compiler.schedules import SCHEDULES
from stageline.compiler.targets import CHIPS
from stageline.compiler.training.precision import PRECISIONS
from stageline.ir.errors import Error
from stageline.train.options.schema import Settings, in_layout
from stageline.train.options.types import (
    Accepts,
    Count,
    CountOrAuto,
    Flag,
    Globs,
    Mesh,
    Rules,
    Sizes,
    Text,
    as_tuple,
    one_of,
)

_NOTHING = "none"
_OFFLOAD = one_of(*OFFLOADS, _NOTHING)

Schedule = Annotated[str, one_of(*SCHEDULES, AUTO)]
Offloads = Annotated[tuple[Annotated[str, _OFFLOAD], ...], Accepts(_OFFLOAD.wanted, "NAME", as_tuple)]
Backend = Annotated[str, one_of(*BACKENDS)]
Precision = Annotated[str, one_of(*PRECISIONS)]
Padding = Annotated[str, one_of(*PADDINGS)]


@dataclass(frozen=True)
class LayoutSettings(Settings):
    devices: CountOrAuto | None = in_layout(None, "devices in the pipeline, or auto (default: as annotated, or 1)")
    replicas: CountOrAuto = in_layout(1, "copies of the pipeline, each with micro-batches of its own, or auto")
    shards: CountOrAuto | None = in_layout(None, "divide each device's heads, features and vocabulary, or auto")
    mesh: Mesh | None = in_layout(None, "each device's shards, such as data=2,model=4 (default: as annotated)")
    sharding: Rules | None = in_layout(
        None, "such as heads=model, or '*/kernel=model:1' for a tensor's dimension", words="repeated"
    )
    max_devices: Count | None = in_layout(None, "that replicas, shards and stages may take together")
    shard_optimizer: Flag = in_layout(False, "keep each weight's optimizer state on one replica only")
    memory: Sizes | None = in_layout(None, "of each device, such as 900MB or 2GB,1GB; the planner saves what it must")
    schedule: Schedule | None = in_layout(None, f"{', '.join(SCHEDULES)} or auto (default: auto if memory is limited)")
    recompute: Flag | None = in_layout(None, "in every stage, or in none (default: where memory is short)")
    recompute_between: Globs | None = in_layout(None, "keep these tensors, and recompute the rest", words="repeated")
    offload: Offloads | None = in_layout(
        None, f"keep on the host: {', '.join(OFFLOADS)} or none (default: as needed)", words="repeated"
    )
    target: Text = in_layout("cpu", f"cpu or cuda, or to plan for, {', '.join(CHIPS)} or a JSON file")
    backend: Backend | None = in_layout(None, f"{', '.join(BACKENDS)} (default: native, or torch for cuda)")
    precision: Precision = in_layout("float32", f"of products: {', '.join(PRECISIONS)}")
    padding: Padding | None = in_layout(
        None, "skip, for zeros in an output's padded tokens, or compute (default: skip what no result reads)"
    )

    def session_arguments(self) -> dict[str, Any]:
        if _NOTHING in (self.offload or ()) and len(set(self.offload or ())) > 1:
            raise Error("--offload none and another --offload contradict each other. Give one of them.")
        arguments = {each.name: getattr(self, each.name) for each in fields(LayoutSettings)}
        arguments["recompute"] = arguments.pop("recompute_between") or self.recompute
        arguments["offload"] = self.offload and [name for name in self.offload if name != _NOTHING]
        return arguments
