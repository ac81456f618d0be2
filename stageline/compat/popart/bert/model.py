"""Graphcore's Bert class: it writes the network with a PopART builder, which the caller goes on using."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.compat.popart.bert.config import BertConfig, ExecutionMode, architecture
from stageline.compat.popart.bert.names import tensor_table
from stageline.compat.popart.bert.network import Network
from stageline.compat.popart.bert.placement import Placement
from stageline.compat.popart.builder import Builder
from stageline.compat.popart.errors import translating
from stageline.compat.popart.exporting.lowering import lower
from stageline.compat.popart.exporting.placing import Scope
from stageline.compat.popart.exporting.transcribing import Transcriber
from stageline.ir.errors import Error, unknown
from stageline.ir.graph import Place, Role, Value, readers
from stageline.ops.tensor import Tensor

OPSETS = {"ai.onnx": 9, "ai.onnx.ml": 1, "ai.graphcore": 1}


@translating
class Bert:
    """Weights that are not among the `initializers` are drawn from `seed`.

    Nodes that the caller adds belong in one of the `*_scope` attributes. `ipu` is that of the final loss.
    """

    def __init__(
        self,
        config: BertConfig,
        initializers: Mapping[str, Any] | None = None,
        pipeline: bool = False,
        *,
        builder: Builder | None = None,
        execution_mode: str | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(initializers, Builder):  # which came second in 2019
            builder, initializers = initializers, None
        mode = execution_mode or config.execution_mode
        if mode not in list(ExecutionMode):
            raise unknown("execution_mode", mode, list(ExecutionMode))
        architecture(config)
        self.config, self.initializers, self.seed = config, dict(initializers or {}), seed
        self.builder, self.dtype = builder or Builder(opsets=OPSETS), np.dtype(config.dtype)
        self.pipeline = bool(pipeline) or mode == ExecutionMode.PIPELINE
        self.execution_mode = ExecutionMode.PIPELINE if self.pipeline else ExecutionMode.DEFAULT
        self.tensors: dict[int, list[str]] = defaultdict(list)
        self._weights: dict[str, str] = {}

        self._placement = placement = Placement.of(config)
        self.total_ipus = (placement.layers[-1].device or 0) + 1
        self.total_pipeline_stages = (placement.outputs.stage or 0) + 1
        self.ipu, self.layer_offset = placement.outputs.device, config.encoder_start_ipu
        self.embedding_scope, self.embedding_split_scope = map(self._scope, (placement.words, placement.embeddings))
        self.encoder_scopes = [self._scope(place) for place in placement.layers]
        # In inference all logits have moved on to the last stage, and nothing can read them in an earlier one.
        self.nsp_scope = self.cls_scope = self._scope(placement.outputs if config.inference else placement.pooler)
        self.output_scope = self.final_loss_scope = self.mlm_scope = self.squad_scope = self._scope(placement.outputs)

    def _scope(self, place: Place) -> Scope:
        return Scope(self.builder, place.device, place.stage if self.pipeline else None)

    def build_graph(
        self, indices: str, positions: str, segments: str | None = None, masks: str | Sequence[str] | None = None
    ) -> tuple[str, ...]:
        """The task's logits. Without `segments` all tokens are in segment 0, and without `masks` all are visible."""
        config, network, ids = self.config, Network(self.config, self._placement), dict[Value, str]()
        b, tokens = network.b, (config.micro_batch_size, config.sequence_length)
        network.seed = self.seed
        if self.builder.aiOnnx.version < OPSETS["ai.onnx"]:
            raise Error(f"BERT needs a builder of opset 9 or later, not {self.builder.aiOnnx.version}.")

        def fed(role: str, id: str, shape: tuple[int, int], place: Place) -> Tensor:
            found, dtype = self.builder.getTensorShape(id), np.dtype(self.builder.getTensorDtypeString(id))
            if dtype.kind not in "iu" or np.prod(found) != np.prod(shape):
                note = " Even with host_embedding, the model looks up its rows." * (config.host_embedding != "NONE")
                raise Error(f"{role} must be {shape[0]} x {shape[1]} integers, not {dtype} of shape {found}.{note}")
            ids[(x := b.declare(role, dtype, tuple(found), Role.FEED)).value] = id
            with network.at(place):
                return x.reshape(shape)

        placement, given = self._placement, self._masks(masks)
        rows = tokens if config.use_packed_sequence_format else (tokens[0], 1)
        logits = network.logits(
            fed("indices", indices, tokens, placement.words),
            fed("positions", positions, tokens, placement.embeddings),
            fed("segments", segments, tokens, placement.embeddings) if segments else b.constant([[0]]),
            [fed(f"masks[{number}]", id, rows, placement.layers[0]) for number, id in enumerate(given)],
        )
        graph = b.graph
        graph.outputs = {str(number): x.value for number, x in enumerate(logits)}
        lower(graph)
        for node in () if self.pipeline else graph.nodes:
            node.place = replace(node.place, stage=None)
        reading = readers(graph.nodes)
        for name, weight in network.weights.items():
            if name not in self._weights:
                self._weights[name] = self.builder.addInitializedInputTensor(self._content(network, name), name)
                self.tensors[reading[weight.value][0].place.stage or 0].append(self._weights[name])
            ids[weight.value] = self._weights[name]
        writer = Transcriber(self.builder, graph, ids, self.dtype)
        writer.write()
        outputs = [writer.id(value) for value in graph.outputs.values()]
        with self.output_scope:
            return tuple(self.builder.aiOnnx.identity([id]) if config.inference else id for id in outputs)

    def _masks(self, masks: str | Sequence[str] | None) -> list[str]:
        given = [] if masks is None or self.config.no_mask else [masks] if isinstance(masks, str) else list(masks)
        most = 1 if self.config.use_packed_sequence_format or self.config.task == "SQUAD" else 2
        if len(given) > most:
            raise Error(f"This task and format take {most} mask(s), not {len(given)}.")
        return given

    def _content(self, network: Network, name: str) -> np.ndarray:
        shape, stored = network.shape_of(name), network.table[name]
        if (array := self._given(name, shape)) is not None:
            return array
        parts: dict[str, np.ndarray] = {}  # Q, K and V may be given joined and wanted apart, or the reverse
        for other, each in tensor_table(self.config._replace(split_qkv=not self.config.split_qkv)).items():
            if other not in network.table and not set(each.parts).isdisjoint(stored.parts):
                array = self._given(other, (*shape[:-1], self.config.hidden_size * len(each.parts)))
                if array is not None:
                    parts.update(zip(each.parts, np.split(array, len(each.parts), axis=-1), strict=True))
        return stored.joined({x: parts[x] if x in parts else network.initial(x) for x in stored.parts}).astype(
            self.dtype
        )

    def _given(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        found = self.initializers.get(self.builder.getNameScope(name), self.initializers.get(name))
        if found is None:
            return None
        array = np.asarray(found, self.dtype)
        if array.shape != shape and array.shape[::-1] == shape:
            warnings.warn(f"The initializer {name} is given transposed, and has been flipped.", stacklevel=5)
            array = array.T
        if array.shape != shape:
            raise Error(f"The initializer {name} has shape {list(array.shape)}, and the config needs {list(shape)}.")
        return array
