"""The callable that `trainingModel` and `inferenceModel` return."""

import datetime
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stageline.compat.poptorch import optim
from stageline.compat.poptorch.blocks import module_repr
from stageline.compat.poptorch.enums import OutputMode
from stageline.compat.poptorch.errors import UnsupportedError, UsageError
from stageline.compat.poptorch.options import Options, checked
from stageline.compat.poptorch.running.compiled import Compiled
from stageline.compat.poptorch.running.timing import Latency, Timing
from stageline.compat.poptorch.running.updating import kind_of
from stageline.compat.poptorch.tracing.arguments import Arguments
from stageline.ir.errors import unknown, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.train.session import Session


class PoplarExecutor:
    """Compiles on first use. An attribute that it lacks is the module's."""

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        model = model.model if isinstance(model, PoplarExecutor) else model
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self._model, self._options = model, checked(options).clone()
        if not training and self._options.Training.gradient_accumulation != 1:
            raise UsageError("Gradient accumulation should be left to its default value (1) for inference.")
        if self._options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._compiled: Compiled | None = None
        self._compile_seconds = 0.0
        self._optimizer: torch.optim.Optimizer | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._attached = False
        seed = self._options.random_seed
        self._seed = torch.initial_seed() % 2**32 if seed is None else seed
        if training:
            self._adopt(optim.SGD([{"params": list(model.parameters())}], lr=0.01) if optimizer is None else optimizer)

    def __getattr__(self, name: str) -> Any:
        if name == "_model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return module_repr(self._model)

    def __reduce__(self) -> Any:
        self._fetch_state()
        return PoplarExecutor, (self._model, self._options, self._optimizer is not None, self._optimizer)

    @property
    def model(self) -> torch.nn.Module:
        return self._model

    @property
    def options(self) -> Options:
        return self._options

    @property
    def session(self) -> Session:
        """Stageline's own, for `report()` and `export()`."""
        return self._ready().session

    def _ready(self) -> Compiled:
        if not self._compiled:
            raise UsageError("The model has not been compiled yet. Call it, or its compile method, first.")
        return self._compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._model, args, kwargs, self._options)
        with torch.inference_mode(False):
            tensors = self._prepare(arguments)
            return self._ready().run(tensors, self.copyWeightsToHost)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):
            self._prepare(Arguments(self._model, args, kwargs, self._options))

    def _prepare(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        """Compiles if need be, and gives the tensors by their names in the compiled model."""
        tensors = arguments.tensors
        if self._compiled:
            tensors = arguments.as_compiled(self._compiled.arguments)
            if not self._compiled.weights.push():
                self.destroy()
        if not self._compiled:
            start, tensors = time.perf_counter(), arguments.tensors
            self._compiled = Compiled(self._model, arguments, self._options, self._optimizer, self._seed)
            self._compile_seconds = time.perf_counter() - start
        self._attached = True
        return tensors

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes the hyperparameters as they are now. The state is kept, unless another optimizer brings its own."""
        if self._optimizer is None:
            raise UsageError("setOptimizer needs a model from poptorch.trainingModel.")
        if self._compiled:
            if kind_of(optimizer).ours is not kind_of(self._optimizer).ours:
                names = f"{type(self._optimizer).__name__} to {type(optimizer).__name__}"
                raise UsageError(f"The optimizer's type cannot change from {names}. Call destroy() first.")
            if optimizer is not self._optimizer:
                self._fetch_state()
            if not self._compiled.set_optimizer(optimizer):
                self.destroy()
        if optimizer is not self._optimizer:
            self._adopt(optimizer)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        kind_of(optimizer)
        if isinstance(optimizer, optim.AdamW) and not optimizer.bias_correction:
            warnings.warn(
                "AdamW's bias_correction=False is ignored, as it is by PopTorch: the bias is corrected.", stacklevel=4
            )
        for hook in self._hooks:
            hook.remove()
        self._optimizer = optimizer
        self._hooks = [
            optimizer.register_state_dict_pre_hook(lambda _: self._fetch_state()),
            optimizer.register_load_state_dict_post_hook(lambda _: self._push_state()),
        ]
        vars(optimizer)["_opt_called"] = True  # or a scheduler warns that `step` was never called

    def _fetch_state(self) -> None:
        if self._compiled and self._compiled.updates:
            self._compiled.updates.fetch_state(self._compiled.session)

    def _push_state(self) -> None:
        if self._compiled and self._compiled.updates:
            self._compiled.updates.push_state(self._compiled.session)
            self.setOptimizer(self._compiled.updates.theirs)

    def copyWeightsToHost(self) -> None:
        if self._compiled:
            self._compiled.weights.fetch()

    copyWeightsToHostIfNeeded = copyWeightsToHost

    def copyWeightsToDevice(self) -> None:
        """Needed only after writing through `.data` or NumPy, which PyTorch does not count as a change."""
        if self._compiled and not self._compiled.weights.push(everything=True):
            self.destroy()

    copyNamedBuffersToDevice = copyWeightsToDevice

    def getTensorNames(self) -> list[str]:
        return list(self._ready().tensor_names())

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        if short_name not in self._options.anchored_tensors:
            raise unknown("anchor", short_name, self._options.anchored_tensors)
        if short_name not in self._ready().anchored:
            raise UsageError(f"The anchor {short_name!r} has no value until the model has been called.")
        return self._ready().anchored[short_name]

    @property
    def random_seed(self) -> int:
        return int(self._seed)

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        self._seed = whole_number("random_seed", seed, least=0)
        if self._compiled:
            self._compiled.session.seed = seed

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def isAttachedToDevice(self) -> bool:
        return self._attached

    def attachToDevice(self) -> None:
        self._ready()
        if self._attached:
            raise UsageError("Device is already attached.")
        self._attached = True

    def detachFromDevice(self) -> None:
        if not self._attached:
            raise UsageError("Device is not attached.")
        self.copyWeightsToHost()
        self._attached = False

    def destroy(self) -> None:
        """The module and the optimizer get what was learnt. A later call compiles again."""
        if self._compiled:
            self.copyWeightsToHost()
            self._fetch_state()
            self._compiled.close()
        self._compiled, self._attached = None, False

    def save(self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Writes a stand-in. The compiled kernels are in Stageline's cache."""
        path = as_path(filename)
        with atomic(path / "model.poptorch" if path.is_dir() else path) as scratch:
            scratch.write_text("Stageline's stand-in for a PopTorch executable, format 1.\n")

    def compileAndExport(self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: PathLike) -> None:
        """The model compiles on its first call instead."""

    def _timing(self) -> Timing:
        return self._compiled.timing if self._compiled else Timing()

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        return self._timing().counters()

    def getHostIpuLatency(self) -> Latency:
        return self._timing().latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        return self._timing().latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        return self._timing().latency("output", "output_complete")

    def getLatency(self) -> Latency:
        return self._timing().latency("input", "output_complete")

    def compilationTime(self) -> datetime.timedelta:
        if not self._compiled:
            raise UsageError("Please compile the model before obtaining compilation time.")
        return datetime.timedelta(seconds=self._compile_seconds)

    def cycleCount(self) -> int:
        raise UnsupportedError("There is no IPU whose cycles could be counted. See `.session.profile`.")


def trainingModel(
    model: Any, options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    return PoplarExecutor(model, options, True, optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, False)


def load(filename: PathLike, edit_opts_fn: Callable[[Options], None] | None = None) -> PoplarExecutor:
    raise UnsupportedError("poptorch.load would unpickle a model. Wrap your own module, and call its loadExecutable.")
