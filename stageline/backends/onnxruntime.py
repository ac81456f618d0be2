"""Running kernels as ONNX Runtime sessions bound to our buffers. As a backend, a whole program is one kernel."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.backends.base import Backend, Storage, in_turn, viewed
from stageline.builder.builder import NEWEST_OPSET
from stageline.compiler.graph.rewriting import defined
from stageline.compiler.plan import Kernel, Kind, Lowering, Program
from stageline.ir import protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error
from stageline.ir.graph import Value
from stageline.ir.operators import ACCUMULATE, EFFECTS
from stageline.ops.tables import DEFINITIONS, SIGNATURES

_MOST_SESSIONS = 256


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    lowering = Lowering(
        rules=[defined(*(op for op in SIGNATURES if op in DEFINITIONS), "Log1p", "Expm1", "RMSNormalization")],
        kind=lambda node: Kind.FOREIGN,
        reads=lambda node, position, view: False,
        absorbs=lambda template, node: False,
        takes_open_sizes=True,
    )

    def __init__(self, opset: int, threads: int, index: int | None = None) -> None:
        super().__init__(opset, threads)
        self._sessions: dict[bytes, Any] = {}  # equal layers share one
        self._run_options: Any = None  # made with the first session

    def cancel(self, on: bool) -> None:
        if self._run_options is not None:
            self._run_options.terminate = on

    def load(self, programs: Sequence[Program]) -> None:
        for kernel in (kernel for program in programs for kernel in program.kernels if kernel.kind is Kind.FOREIGN):
            self._session(kernel)

    def bind(self, program: Program, storage: Storage) -> Callable[[], None]:
        return in_turn([self.bind_kernel(kernel, program, storage) for kernel in program.kernels])

    def bind_kernel(self, kernel: Kernel, program: Program, storage: Storage) -> Callable[[], None]:
        session = self._session(kernel)
        sizes, call = storage.sizes, self._bound(session, kernel, program, storage)

        def run() -> None:
            nonlocal sizes, call
            if storage.sizes is not sizes:
                sizes, call = storage.sizes, self._bound(session, kernel, program, storage)
            call()

        return run

    def _bound(self, session: Any, kernel: Kernel, program: Program, storage: Storage) -> Callable[[], None]:
        """For the present sizes."""
        inputs = [viewed(program, storage, value) for value in _inputs(kernel)]
        outputs = list(map(storage, kernel.outputs))
        nodes = [node for node in kernel.nodes if node.op in EFFECTS]
        targets = [[viewed(program, storage, value) for value in node.operands[:-1]] for node in nodes]
        types = [(storage.sizes.shape(node.operands[-1].shape), node.operands[-1].dtype) for node in nodes]
        has_objects = any(array.dtype.hasobject for array in (*inputs, *outputs))

        def bound(results: list[np.ndarray]) -> Callable[[], None]:
            if has_objects:
                return _by_copies(session, self._run_options, kernel, inputs, results)
            return _in_place(session, self._run_options, inputs, results)

        call = None if nodes else bound(outputs)

        def run() -> None:
            # ONNX Runtime corrupts outputs that overlap inputs, so effects go through buffers of their own.
            results = [np.empty(shape, dtype) for shape, dtype in types]
            try:
                (call or bound(outputs + results))()
            except Exception as error:
                raise _failure(kernel, error) from None
            for node, (target, *rows), result in zip(nodes, targets, results, strict=True):
                if node.op == ACCUMULATE:
                    with np.errstate(all="ignore"):
                        target += result
                else:
                    target[rows[0][0] if rows else ...] = result

        return run

    def _session(self, kernel: Kernel) -> Any:
        model = _model(kernel, self.opset)
        key = model.SerializeToString()
        if key not in self._sessions:
            if len(self._sessions) >= _MOST_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            try:
                self._sessions[key] = self._open(model)
            except Exception as error:
                raise _failure(kernel, error) from None
        return self._sessions[key]

    def _open(self, model: onnx.ModelProto) -> Any:
        import onnxruntime  # takes a while, and a native plan may never need it

        self._run_options = self._run_options or onnxruntime.RunOptions()
        self._run_options.log_severity_level = 4
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # So that it holds what the plan says: each tensor from its node to its last reader, in our order.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:
            # Opsets 22 and 23 only gave old operators more types, and for some the runtime has not caught up.
            if "(22)" not in str(error) or model.opset_import[0].version != 23:
                raise
            model.opset_import[0].version = 21
            return self._open(model)


def _in_place(session: Any, options: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> Callable[[], None]:
    binding = session.io_binding()
    for bind, prefix, arrays in ((binding.bind_input, "#in", inputs), (binding.bind_output, "#out", outputs)):
        for number, array in enumerate(arrays):
            bind(f"{prefix}{number}", "cpu", 0, onnx_type(array.dtype), list(array.shape), array.ctypes.data)

    def call(_keep_alive: object = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding, options)

    return call


def _by_copies(
    session: Any, options: Any, kernel: Kernel, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> Callable[[], None]:
    """Strings and opaque values have no address to bind."""
    sources = list(zip(_inputs(kernel), inputs, strict=True))
    opaque = {number for number, value in enumerate(kernel.outputs) if value.opaque}

    def call() -> None:
        # A copy, since a result may be the very array that was fed, and it must outlive the arena's content.
        feeds = {f"#in{n}": array[()] if value.opaque else array.copy() for n, (value, array) in enumerate(sources)}
        for number, (array, result) in enumerate(zip(outputs, session.run(None, feeds, options), strict=True)):
            if number in opaque:
                array[()] = result
            else:
                array[...] = result.reshape(array.shape)

    return call


def _inputs(kernel: Kernel) -> list[Value]:
    read = {value for node in kernel.nodes for value in node.operands[node.op in EFFECTS :]}
    return [value for value in kernel.inputs if value in read and (value.const is None or value.holds_sizes)]


def _model(kernel: Kernel, opset: int) -> onnx.ModelProto:
    """The kernel as a model whose names are positions."""
    graph = onnx.GraphProto(name="kernel")
    names = {value: f"#in{number}" for number, value in enumerate(_inputs(kernel))}
    graph.input.extend(protos.value_info(name, value) for value, name in names.items())
    for value in kernel.inputs:
        if value.const is not None and not value.holds_sizes:
            names[value] = f"#{len(names)}"
            graph.initializer.append(numpy_helper.from_array(value.const, names[value]))
    results = [*kernel.outputs, *(node.operands[-1] for node in kernel.nodes if node.op in EFFECTS)]
    for number, value in enumerate(results):
        graph.output.append(protos.value_info(f"#out{number}", value))
        names.setdefault(value, f"#out{number}")

    captured: set[str] = set()
    for number, node in enumerate(kernel.nodes):
        for name, value in zip(node.captured[::-1], node.operands[::-1], strict=False):
            graph.node.extend([] if name in captured else [helper.make_node("Identity", [names[value]], [name])])
            captured.add(name)
        if node.op not in EFFECTS:
            for value in node.outputs:
                names.setdefault(value, f"#{len(names)}")
            graph.node.append(protos.node_proto(replace(node, name=f"#node{number}"), opset, names.__getitem__))
    for output, value in zip(graph.output, results, strict=True):
        if names[value] != output.name:
            graph.node.append(helper.make_node("Identity", [names[value]], [output.name]))
    domains = tuple({entry for node in kernel.nodes for entry in node.domains})
    return protos.make_model(graph, min(opset, NEWEST_OPSET), tuple(sorted(domains)))


def _failure(kernel: Kernel, error: Exception) -> Error:
    found = re.search(r"#node(\d+)", str(error))
    node = kernel.nodes[int(found[1]) if found else 0]
    reason = re.sub(r"#node\d+", lambda _: node.name, str(error).rpartition("Status Message: ")[2]).strip()
    return Error(f"{node}{'' if found or len(kernel.nodes) == 1 else ' or a node after it'} failed: {reason}")
