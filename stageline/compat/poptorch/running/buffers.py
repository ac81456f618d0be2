"""Buffers that `forward` changes. Each micro-batch is fed the values that the one before it left."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.running.arrays import to_array, to_tensor
from stageline.compat.poptorch.tracing.exporting import PREFIX, SPARE, Exported, read_for
from stageline.compiler.plan import grad
from stageline.compiler.training.optimizers import SGD
from stageline.ir import protos
from stageline.ir.errors import listed
from stageline.runtime.distributed.world import on_its_own
from stageline.train.session import Session

_Arrays = dict[str, np.ndarray]
_LOSS = "stageline/buffers/loss"


class CarriedBuffers:
    """Runs a call one device iteration at a time. Each replica has buffers of its own, and the module the first's."""

    def __init__(
        self, module: torch.nn.Module, model: onnx.ModelProto, exported: Exported, options: Options, seed: int
    ) -> None:
        self._module, self._names = module, exported.carried
        self._iterations, self._replicas = options.device_iterations, options.replication_factor
        self._accumulation = options.Training.gradient_accumulation
        if self._replicas > 1 and options.broadcast_buffers:
            names = listed(name.removeprefix(PREFIX) for name in self._names.values())
            raise UsageError(
                f"PopTorch does not support broadcasting buffers, and forward changes {names}. "
                "If each replica may keep its own, set Options.broadcastBuffers(False)."
            )
        self._inputs = {x.name for x in model.graph.input}  # without a buffer that is written and never read
        self._values: _Arrays = {}  # each shaped [replicas, *buffer]
        self._ahead = _Ahead(model, exported, self._replicas, seed) if self._accumulation > 1 else None

    def _buffer(self, name: str) -> torch.Tensor:
        return self._module.get_buffer(name.removeprefix(PREFIX))

    def run(self, session: Session, feeds: _Arrays) -> _Arrays:
        """The session must give all micro-batches of each output."""
        for name in self._names.values():
            host = to_array(self._buffer(name))
            if name not in self._values or not np.array_equal(self._values[name][0], host, equal_nan=True):
                self._values[name] = np.stack([host] * self._replicas)
        results = [self._iteration(session, part) for part in _divided(feeds, self._iterations)]
        with torch.no_grad():
            for name, values in self._values.items():
                self._buffer(name).copy_(to_tensor(values[0]))
        return _joined(results)

    def _iteration(self, session: Session, feeds: _Arrays) -> _Arrays:
        values = [self._values]
        if self._ahead:
            self._ahead.follow(session)
            for part in _divided(feeds, self._accumulation)[:-1]:
                values.append(self._left_by(self._ahead.run(part | self._fed(values[-1]))))
        results = session.run(feeds | self._fed(_joined(values)))
        self._values = self._left_by(results)
        return results

    def _fed(self, values: _Arrays) -> _Arrays:
        return {name: x for name, x in values.items() if name in self._inputs}

    def _left_by(self, results: Mapping[str, Any]) -> _Arrays:
        return {name: results[output][-self._replicas :] for output, name in self._names.items()}

    def close(self) -> None:
        if self._ahead:
            self._ahead.session.close()


class _Ahead:
    """Computes only the buffers' next values. An update's micro-batches run together, so those are needed before it."""

    def __init__(self, model: onnx.ModelProto, exported: Exported, replicas: int, seed: int) -> None:
        self._weights = exported.stored & read_for(model.graph, list(exported.carried))
        # A loss and a gradient keep dropout and batch norm as they are in training.
        model = protos.copied(model)
        model.graph.node.append(onnx.helper.make_node("ReduceSum", [SPARE], [_LOSS], keepdims=0))
        outputs = dict.fromkeys([*exported.carried, grad(SPARE)], "all")
        options: dict[str, Any] = {"devices": 1, "accumulation": replicas, "seed": seed}
        with on_its_own():
            self.session = Session(model, loss=_LOSS, optimizer=SGD(0), trainable=[], outputs=outputs, **options)

    def follow(self, session: Session) -> None:
        if self._weights:
            self.session.set_weights({name: x for name, x in session.weights().items() if name in self._weights})

    def run(self, feeds: _Arrays) -> _Arrays:
        return self.session.run(feeds)


def _divided(arrays: _Arrays, count: int) -> list[_Arrays]:
    columns = [np.split(x, count) for x in arrays.values()]
    return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]


def _joined(parts: list[_Arrays]) -> _Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
