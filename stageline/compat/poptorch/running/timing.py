"""PopTorch's performance counters. A call's micro-batches run together, so all of them have the times of the call."""

import time
from dataclasses import dataclass, field

EVENTS = ("input", "input_complete", "output", "output_complete")
Latency = tuple[float, float, float]  # the least, the greatest and the mean, in seconds


@dataclass
class Timing:
    """Of one call. `inputs` and `outputs` have the number of micro-batches of each tensor."""

    inputs: list[int] = field(default_factory=lambda: [0])
    outputs: list[int] = field(default_factory=lambda: [0])
    times: dict[str, float] = field(default_factory=lambda: dict.fromkeys(EVENTS, 0.0))

    def note(self, event: str) -> None:
        self.times[event] = time.perf_counter()

    def counters(self) -> dict[str, list[list[float]]]:
        return {
            event: [[moment] * count for count in (self.inputs if event.startswith("input") else self.outputs)]
            for event, moment in self.times.items()
        }

    def latency(self, start: str, end: str) -> Latency:
        seconds = self.times[end] - self.times[start] if any(self.inputs + self.outputs) else 0.0
        return seconds, seconds, seconds
