"""One compilation of a wrapped module: its session, and what ties that to the module and the optimizer."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from stageline.compat.instances import InstanceSession
from stageline.compat.poptorch.enums import OutputMode
from stageline.compat.poptorch.errors import UnsupportedError
from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.running.arrays import to_array, to_tensor
from stageline.compat.poptorch.running.buffers import CarriedBuffers
from stageline.compat.poptorch.running.returns import Returns
from stageline.compat.poptorch.running.synthetic import synthetic_source
from stageline.compat.poptorch.running.timing import Timing
from stageline.compat.poptorch.running.updating import Updates
from stageline.compat.poptorch.running.weights import Weights, refresh, tensors_of
from stageline.compat.poptorch.tracing import nests
from stageline.compat.poptorch.tracing.arguments import Arguments
from stageline.compat.poptorch.tracing.exporting import PREFIX, SPARE, export, read_for
from stageline.compiler.plan import GRADIENT
from stageline.ir.errors import unknown
from stageline.train.session import Session

_GRADIENT, _UPDATED = "Gradient___", "UpdatedVar___"


class Compiled:
    def __init__(
        self,
        module: torch.nn.Module,
        arguments: Arguments,
        options: Options,
        optimizer: torch.optim.Optimizer | None,
        seed: int,
    ) -> None:
        refresh(tensors := tensors_of(module))
        buffers = dict(module.named_buffers(remove_duplicate=False))
        for name in options.updatable_named_buffers or ():
            if name not in buffers:
                raise unknown("buffer", name, buffers)
        model, exported = export(module, arguments, options, optimizer)
        self.arguments, self._module, self._exported, self._options = arguments, module, exported, options
        self._stored = {name: x for name, x in tensors.items() if name in exported.stored}
        self.updates = None if optimizer is None else Updates(optimizer, self._stored)
        self._norms = {
            f"{PREFIX}{path}.".replace("..", "."): layer
            for path, layer in module.named_modules()
            if optimizer and isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.training
        }
        self._returns = self._returns_in(options.output_mode, options.output_return_period)
        self._anchors = {short: self._anchor(*rest) for short, rest in options.anchored_tensors.items()}
        self.timing = Timing()
        self.anchored: dict[str, torch.Tensor] = {}
        self._buffers = CarriedBuffers(module, model, exported, options, seed) if exported.carried else None
        self._synthetic = synthetic_source(options, seed)
        self._modes = dict.fromkeys(exported.outputs, "all" if self._buffers else self._returns.session_mode)
        anchored = [name for name, _ in self._anchors.values() if not name.startswith(_UPDATED)]
        self._modes |= dict.fromkeys([SPARE, *exported.titles, *exported.written, *exported.carried, *anchored], "all")
        if self.updates and read_for(model.graph, [str(exported.loss)]).isdisjoint(self.updates.trained):
            warnings.warn("The loss does not depend on any weight that the optimizer trains.", stacklevel=5)
            self._modes[GRADIENT + SPARE] = "all"  # a training session needs some gradient to compute
        kind = InstanceSession if optimizer and options.Distributed.shares_gradients else Session
        self.session = kind(
            model,
            outputs=self._modes,
            batches_per_step=1 if self._buffers else options.device_iterations,
            accumulation=options.Training.gradient_accumulation,
            replicas=options.replication_factor,
            seed=seed,
            **self._training(),
        )
        self.weights = Weights(module, self.session, exported.stored)
        if self.updates and self.updates.theirs.state:
            self.updates.push_state(self.session)

    def _training(self) -> dict[str, Any]:
        if not self.updates:
            return {}
        options = self._options
        return {
            "loss": self._exported.loss,
            "optimizer": self.updates.ours(),
            "trainable": list(self.updates.trained),
            "reduction": options.Training.accumulation_and_replication_reduction_type.name.lower(),
            "recompute": self._exported.checkpoints or bool(options._Popart.options.get("autoRecomputation")) or None,
        }

    def _returns_in(self, mode: OutputMode, period: int) -> Returns:
        usual = OutputMode.Final if self.updates else OutputMode.All
        return Returns(usual if mode is OutputMode.Default else mode, period, self._options)

    def tensor_names(self) -> dict[str, str]:
        """The session's name for each tensor that can be anchored."""
        names = {name.removeprefix(PREFIX): name for name in self._exported.names}
        for name in self.updates.trained if self.updates else ():
            own = name.removeprefix(PREFIX)
            names |= {_GRADIENT + own: GRADIENT + name, _UPDATED + own: _UPDATED + name}
        return names

    def _anchor(self, long_name: str, mode: OutputMode, period: int) -> tuple[str, Returns]:
        names = self.tensor_names()
        name = names.get(long_name) or names.get(long_name.replace(PREFIX, "", 1))  # PopTorch 2 had that prefix
        if name is None:
            raise unknown("tensor to anchor", long_name, names)
        returns = self._returns if mode is OutputMode.Default else self._returns_in(mode, period)
        if name.startswith(_UPDATED) and returns.mode is not OutputMode.Final and self.arguments.count > 1:
            raise UnsupportedError(f"{long_name} can be anchored only with OutputMode.Final.")
        return name, returns

    def set_optimizer(self, optimizer: torch.optim.Optimizer) -> bool:
        """False if it trains other weights, which needs another session."""
        assert self.updates
        updates, replaced = Updates(optimizer, self._stored), optimizer is not self.updates.theirs
        if updates.trained.keys() != self.updates.trained.keys():
            return False
        self.session.optimizer, self.updates = updates.ours(), updates
        if replaced and optimizer.state:
            updates.push_state(self.session)
        return True

    def _write_back(self, arrays: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        """What `forward` changes in place."""
        for output, name in self._exported.written.items():
            tensors[name].copy_(to_tensor(arrays[output]))
        for layer in self._norms.values():
            if layer.num_batches_tracked is not None:
                layer.num_batches_tracked += self.arguments.count // self._options.replication_factor

    def close(self) -> None:
        self.session.close()
        if self._buffers:
            self._buffers.close()

    def run(self, tensors: dict[str, torch.Tensor], fetch: Callable[[], None]) -> Any:
        timing = Timing([self.arguments.count] * len(tensors), [self._returns.count] * len(self._exported.outputs))
        if self._synthetic:  # PopTorch times the transfers, and then has none
            timing = Timing([0] * len(timing.inputs), [0] * len(timing.outputs))
        timing.note("input")
        if self.updates:
            statistics = (path + name for path in self._norms for name in ("running_mean", "running_var"))
            self.weights.outdate({*self.updates.trained, *statistics}, fetch)
        if self._synthetic:
            tensors = {name: self._synthetic(x) for name, x in tensors.items()}
        feeds = {name: to_array(x) for name, x in {SPARE: torch.zeros(self.arguments.count, 1), **tensors}.items()}
        timing.note("input_complete")
        arrays = self._buffers.run(self.session, feeds) if self._buffers else self.session.run(feeds)
        timing.note("output")
        self._write_back(arrays, tensors)
        for name, title in self._exported.titles.items():
            for array in arrays[name]:
                print(f"{title}: {array}" if title else array)
        for short, (name, returns) in self._anchors.items():
            if name.startswith(_UPDATED):
                self.anchored[short] = to_tensor(self.session.weights()[name.removeprefix(_UPDATED)])
            else:
                self.anchored[short] = returns.joined(arrays[name], "all")

        def output(slot: nests.Slot) -> torch.Tensor:
            x = self._returns.joined(arrays[slot.name], self._modes[slot.name])
            return x.to(slot.dtype) if x.is_floating_point() else x

        result = nests.filled(self._exported.layout, output)
        timing.note("output_complete")
        self.timing = timing
        return result
