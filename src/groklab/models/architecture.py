"""A model's shape and its list of parameters, known without importing JAX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from groklab.config.plugins import Code
from groklab.config.schema import Activation, Config, ModelConfig
from groklab.errors import InputError
from groklab.tasks.table import Table

MAX_PARAMETERS = 100_000_000

Role = Literal["embedding", "attention_input", "matrix", "readout", "bias", "gain", "offset"]


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role
    fan_in: int


@dataclass(frozen=True)
class Architecture:
    kind: str
    width: int
    layers: int
    d_model: int
    heads: int
    activation: Activation
    bias: bool
    norm: str
    positions: int
    tokens: int
    classes: int
    plugin: Code | None

    @classmethod
    def of(cls, config: Config, table: Table) -> Self:
        return cls.sized(config.model, table.positions, table.tokens, table.classes)

    @classmethod
    def sized(cls, model: ModelConfig, positions: int, tokens: int, classes: int) -> Self:
        shape = {key: value for key, value in model if key not in ("init", "init_scale")}
        return cls(**shape, positions=positions, tokens=tokens, classes=classes)

    @property
    def folds(self) -> bool:
        """Whether everything before the only activation can be computed per token."""
        normalised = self.kind == "transformer" and self.norm != "none"
        return self.layers == 1 and not normalised and not self.plugin

    def parameters(self) -> list[Parameter]:
        """Matrices are stored [inputs, outputs]. The order decides each one's random draws."""
        if self.plugin:
            return []  # known only once JAX has built it
        return list(self._transformer() if self.kind == "transformer" else self._mlp())

    @property
    def size(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters())

    def check_size(self) -> None:
        if self.size > MAX_PARAMETERS:
            raise InputError(
                f"model.width={self.width} model.layers={self.layers} gives this {self.kind} "
                f"{self.size:,} parameters, over the limit of {MAX_PARAMETERS:,}."
            )

    def _dense(self, name: str, inputs: int, outputs: int, role: Role) -> Iterator[Parameter]:
        yield Parameter(f"{name}.weight", (inputs, outputs), role, inputs)
        if self.bias:
            yield Parameter(f"{name}.bias", (outputs,), "bias", inputs)

    def _layer_norm(self, name: str) -> Iterator[Parameter]:
        if self.norm != "none":
            yield Parameter(f"{name}.gain", (self.d_model,), "gain", 1)
            yield Parameter(f"{name}.offset", (self.d_model,), "offset", 1)

    def _mlp(self) -> Iterator[Parameter]:
        inputs = self.positions * self.tokens
        if self.kind == "embedding_mlp":
            yield Parameter("embed", (self.tokens, self.d_model), "embedding", self.d_model)
            inputs = self.positions * self.d_model
        for layer in range(self.layers):
            yield from self._dense(f"hidden{layer}", inputs, self.width, "matrix")
            inputs = self.width
        yield from self._dense("readout", self.width, self.classes, "readout")

    def _transformer(self) -> Iterator[Parameter]:
        d = self.d_model
        # "=" is one more token, in one more position, with a logit of its own as in Nanda's model.
        yield Parameter("embed", (self.tokens + 1, d), "embedding", d)
        yield Parameter("position", (self.positions + 1, d), "embedding", d)
        for layer in range(self.layers):
            block = f"block{layer}"
            for projection in ("query", "key", "value"):
                yield Parameter(f"{block}.{projection}", (d, d), "attention_input", d)
            yield Parameter(f"{block}.output", (d, d), "matrix", d)
            yield from self._dense(f"{block}.up", d, self.width, "matrix")
            yield from self._dense(f"{block}.down", self.width, d, "matrix")
            yield from self._layer_norm(f"{block}.attention_norm")
            yield from self._layer_norm(f"{block}.mlp_norm")
        if self.norm == "pre":
            yield from self._layer_norm("final_norm")
        yield Parameter("unembed", (d, self.classes + 1), "readout", d)
