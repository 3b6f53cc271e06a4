"""Every config key, with its default and the values that it allows."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    PlainSerializer,
    model_validator,
)

from groklab.config.table_file import TableFile
from groklab.files import digest

MAX_STEPS = 1_000_000_000
MAX_SEED = 2**32 - 1


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _without_spelling(rule: str | None) -> str | None:
    """Spacing and letter case do not change a run's id."""
    if rule is not None and not rule.strip():
        raise ValueError("a rule cannot be empty")
    return rule and re.sub(r" ?([^\w ]) ?", r"\1", " ".join(rule.lower().split()))


def _key(default: Any, allowed: str, **bounds: float) -> Any:
    """A field whose description completes the sentence "It must be ..."."""
    return Field(default, description=allowed, **bounds)  # type: ignore[call-overload]


def _whole(default: int | None, low: int, high: int) -> Any:
    return _key(default, f"a whole number from {low:,} to {high:,}", ge=low, le=high)


Int = Annotated[int, BeforeValidator(_refuse_booleans)]
Float = Annotated[float, BeforeValidator(_refuse_booleans)]
Count = Annotated[Int, Field(ge=1, le=MAX_STEPS)]
AnyCase = BeforeValidator(_lower_case)

ModelKind = Literal["onehot_mlp", "embedding_mlp", "transformer"]
Activation = Literal["relu", "gelu", "square"]
InitScheme = Literal["uniform", "normal", "nanda", "torch"]
OptimizerName = Literal["adamw", "adam_l2", "sgd", "sgd_momentum"]
LossName = Literal["cross_entropy", "mse", "hinge"]
Precision = Literal["float32", "float32_textbook", "float64"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def unused_keys(self) -> set[str]:
        """Keys that do nothing under this section's other values. They stay out of the run id."""
        return set()

    def resolved(self) -> dict[str, Any]:
        return self.model_dump(exclude=self.unused_keys())


class TaskConfig(Section):
    name: Annotated[str, AnyCase] = _key("modadd", "a family from `groklab tasks list`")
    p: Int = _whole(31, 2, 1_000_000)
    train_fraction: Float = _key(0.7, "a number above 0 and below 1", gt=0, lt=1)
    bits: Int = _whole(12, 2, 62)
    k: Int = _whole(3, 1, 62)
    rows: Int = _whole(1000, 2, 1_000_000_000)
    degree: Int = _whole(4, 2, 20)
    rule: Annotated[str | None, AfterValidator(_without_spelling)] = _key(
        None, "an integer expression in a, b, c and p, such as (a*b+a)%p"
    )
    table: Annotated[InstanceOf[TableFile], PlainSerializer(str)] | None = _key(
        None, "the path of a CSV file of arguments and target"
    )

    def unused_keys(self) -> set[str]:
        sizes = {"parity": {"bits", "k", "rows"}, "perm": {"degree"}}.get(self.name, {"p"})
        used = {"table"} if self.table else {"rule", "p"} if self.rule else {"name", *sizes}
        return TaskConfig.model_fields.keys() - used - {"train_fraction"}

    @model_validator(mode="after")
    def _is_defined_once(self) -> Self:
        if self.rule and self.table:
            raise ValueError("task.rule and task.table both define the task. Give one of them")
        return self


class ModelConfig(Section):
    kind: Annotated[ModelKind, AnyCase] = _key(
        "onehot_mlp", "onehot_mlp, embedding_mlp or transformer"
    )
    width: Int = _whole(256, 1, 65_536)
    layers: Int = _whole(1, 1, 64)
    d_model: Int = _whole(128, 1, 8192)
    heads: Int = _whole(4, 1, 8192)
    activation: Annotated[Activation, AnyCase] = _key("relu", "relu, gelu or square")
    bias: bool = _key(False, "true or false")
    norm: Annotated[Literal["none", "pre", "post"], AnyCase] = _key("none", "none, pre or post")
    init: Annotated[InitScheme | Annotated[Float, Field(gt=0, le=1000)], AnyCase] = _key(
        "uniform", "uniform, normal, nanda, torch, or a standard deviation above 0 and up to 1000"
    )
    init_scale: Float = _key(1.0, "a number above 0 and up to 1000", gt=0, le=1000)

    def unused_keys(self) -> set[str]:
        if self.kind == "transformer":
            return set()
        return {"heads", "norm"} | ({"d_model"} if self.kind == "onehot_mlp" else set())

    @model_validator(mode="after")
    def _heads_divide_d_model(self) -> Self:
        if self.kind == "transformer" and self.d_model % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.d_model={self.d_model}")
        return self


class OptimizerConfig(Section):
    name: Annotated[OptimizerName, AnyCase] = _key("adamw", "adamw, adam_l2, sgd or sgd_momentum")
    lr: Float = _key(1e-3, "a finite number above 0", gt=0)
    weight_decay: Float = _key(1.0, "a finite number, 0 or more", ge=0)
    beta1: Float = _key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    beta2: Float = _key(0.98, "a number from 0 to below 1", ge=0, lt=1)
    eps: Float = _key(1e-8, "a finite number above 0", gt=0)
    momentum: Float = _key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    warmup: Int = _whole(0, 0, MAX_STEPS)
    decay_biases: bool = _key(True, "true or false")

    def unused_keys(self) -> set[str]:
        if self.name in ("adamw", "adam_l2"):
            return {"momentum"}
        return {"beta1", "beta2", "eps"} | ({"momentum"} if self.name == "sgd" else set())


class TrainConfig(Section):
    steps: Int = _whole(60_000, 1, MAX_STEPS)
    batch_size: Annotated[Literal["full"] | Count, AnyCase] = _key(
        "full", "full, or a whole number from 1"
    )
    loss: Annotated[LossName, AnyCase] = _key("cross_entropy", "cross_entropy, mse or hinge")
    mem_threshold: Float = _key(0.99, "an accuracy above 0 and up to 1", gt=0, le=1)
    gen_threshold: Float = _key(0.95, "an accuracy above 0 and up to 1", gt=0, le=1)
    log_every: Annotated[Literal["auto"] | Count, AnyCase] = _key(
        "auto", "auto, or a whole number from 1"
    )
    stop: Annotated[Literal["generalised", "budget"], AnyCase] = _key(
        "generalised", "generalised or budget"
    )
    precision: Annotated[Precision, AnyCase] = _key(
        "float32", "float32, float32_textbook or float64"
    )


class Config(Section):
    """Everything that decides a run. The defaults are the `mlp` preset."""

    task: TaskConfig = TaskConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    seed: Int = _whole(0, 0, MAX_SEED)
    split_seed: Int = _whole(0, 0, MAX_SEED)

    @model_validator(mode="before")
    @classmethod
    def _split_seed_follows_seed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"split_seed": values.get("seed", 0), **values}

    def resolved(self) -> dict[str, Any]:
        """The nested values that are stored and hashed."""
        values = {name: getattr(self, name) for name in Config.model_fields}
        return {k: v.resolved() if isinstance(v, Section) else v for k, v in values.items()}

    @cached_property
    def id(self) -> str:
        return digest(self.resolved())
