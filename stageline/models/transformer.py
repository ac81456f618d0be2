"""One transformer for every family. A family's config says how its layers are made, and names their weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from stageline.builder import layers
from stageline.builder.attending import Rotation, Visibility, attend
from stageline.builder.builder import Builder
from stageline.models.architecture import Architecture
from stageline.models.design import CROSS_ATTENTION, Names
from stageline.models.graphs import Devices, Stages
from stageline.ops.tensor import Tensor


class Transformer:
    """Writes layers with a builder. A bias, a gate or a norm is there if the config has its weight.

    `head_rows` is the share of the tokens that the vocabulary head is applied to.
    """

    def __init__(self, b: Builder, config: Architecture, devices: Devices = 1, head_rows: float = 1) -> None:
        self.b, self.config, self.design, self.shapes = b, config, config.design, config.weight_shapes()
        self.stages = Stages(b, config, devices, head_rows)
        self.scope = ""  # of the layer that is being written
        self.attend = attend  # or a cache's

    def stack(self, x: Tensor, scope: str, positions: Tensor, seen: Visibility) -> Tensor:
        """All layers, each on its stage. `scope` has a place for a layer's number."""
        rotations: dict[bytes, Rotation] = {}  # layers with the same frequencies share one
        for index in range(self.config.layers):
            own, rotation = self.config.attention_in(index), None
            with self.stages.layer(index):
                if own.frequencies is not None:
                    if (key := own.frequencies.tobytes()) not in rotations:
                        rotations[key] = Rotation.of(positions, own.frequencies)
                    rotation = rotations[key]
                x = self.layer(x, scope.format(index), seen._replace(window=own.window), own.scale, rotation)
        return x

    def layer(
        self,
        x: Tensor,
        scope: str,
        seen: Visibility,
        scale: float | None = None,
        rotation: Rotation | None = None,
        memory: tuple[Tensor, Visibility] | None = None,
    ) -> Tensor:
        names, self.scope = self.design.names.under(scope), scope
        x = self.residual(x, names.attention_norm, lambda y: self.attention(y, y, names, seen, scale, rotation))
        if memory:
            cross = CROSS_ATTENTION.under(scope)
            x = self.residual(x, cross.attention_norm, lambda y: self.attention(y, memory[0], cross, memory[1], scale))
        x = self.residual(x, names.feed_forward_norm, lambda y: self.feed_forward(y, names))
        self.scope = ""
        return x

    def residual(self, x: Tensor, norm: str, branch: Callable[[Tensor], Tensor]) -> Tensor:
        y = branch(self.norm(x, norm) if self.design.norm_first else x)
        with self.in_layer():
            y = x + y
        return y if self.design.norm_first else self.norm(y, norm)

    def attention(
        self,
        x: Tensor,
        source: Tensor,
        names: Names,
        seen: Visibility,
        scale: float | None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        d = self.design
        q, k, v = self.project(x, source, names.projections)
        with self.b.scope(names.projections):
            if rotation:
                q, k = rotation.apply(q), rotation.apply(k)
            joined = self.attend(self.b, q, k, v, d.heads, seen, scale, d.attention_dropout)
        return self.drop(self.dense(joined, names.output), d.output_dropout)

    def project(self, x: Tensor, source: Tensor, scope: str) -> list[Tensor]:
        return [
            self.dense(x, f"{scope}/query"),
            self.dense(source, f"{scope}/key"),
            self.dense(source, f"{scope}/value"),
        ]

    def feed_forward(self, x: Tensor, names: Names) -> Tensor:
        if f"{names.gate}/kernel" in self.shapes:
            gate, up = self.dense(x, names.gate, self.design.activation), self.dense(x, names.up)
            with self.in_layer():
                inner = gate * up
        else:
            inner = self.dense(x, names.up, self.design.activation)
        y = self.dense(self.drop(inner, self.design.inner_dropout), names.down)
        return self.drop(y, self.design.feed_forward_dropout)

    def look_up(self, scope: str, ids: Tensor) -> Tensor:
        table = self.weight(f"{scope}/table")
        with self.b.scope(scope):
            return table[ids]

    def dense(self, x: Tensor, scope: str, activation: layers.Activation = None) -> Tensor:
        kernel, bias = self.weight(f"{scope}/kernel"), self.optional(f"{scope}/bias")
        with self.b.scope(scope):
            return layers.activate(x @ kernel if bias is None else x @ kernel + bias, activation)

    def norm(self, x: Tensor, scope: str) -> Tensor:
        d = self.design
        gain, shift = self.optional(f"{scope}/{d.gain}"), self.optional(f"{scope}/{d.shift}")
        if gain is None:
            return x
        if d.rms:
            return self.b.op.RMSNormalization(x, gain, epsilon=d.norm_epsilon, name=f"{scope}/RMSNormalization")
        name = scope if scope.endswith("LayerNorm") else f"{scope}/LayerNormalization"
        return self.b.op.LayerNormalization(x, gain, shift, epsilon=d.norm_epsilon, name=name)

    def drop(self, x: Tensor, ratio: float) -> Tensor:
        with self.in_layer():
            return layers.dropout(x, ratio)

    def in_layer(self) -> AbstractContextManager[None]:
        """For a node that has no weight to be named after."""
        return self.b.scope(self.scope) if self.scope else nullcontext()

    def weight(self, name: str) -> Tensor:
        return self.b.parameter(name, self.shapes[name], self.config.initializer(name, self.shapes[name]))

    def optional(self, name: str) -> Tensor | None:
        return self.weight(name) if name in self.shapes else None
