"""Every config key, with its default and the values that it allows."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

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

from groklab.config.plugins import REGISTERED, Code
from groklab.config.table_file import TableFile
from groklab.files import digest

MAX_STEPS = 1_000_000_000
MAX_SEED = 2**32 - 1
MAX_SAVED_WEIGHTS = 1000
WEIGHT_MILESTONES = ("mem", "gen", "end")
PLUGIN_RATES = ("lr", "weight_decay", "beta1", "beta2", "eps", "momentum")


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


def _none_if_off(value: Any) -> Any:
    return None if _lower_case(value) in ("none", "off") else _lower_case(value)


def _sorted_labels(text: Any) -> str | None:
    """Steps and milestones in one spelling, such as "0 500 mem gen"."""
    if _none_if_off(text) is None:
        return None
    words = {word.removeprefix("t_") for word in str(text).lower().replace(",", " ").split()}
    steps = sorted({int(word) for word in words - set(WEIGHT_MILESTONES)})
    if not 0 < len(words) <= MAX_SAVED_WEIGHTS or min(steps, default=0) < 0:
        raise ValueError("not a list of steps")
    return " ".join([*map(str, steps), *(word for word in WEIGHT_MILESTONES if word in words)])


def _built_in_or_registered(section: str, built_in: Any) -> AfterValidator:
    def check(name: str) -> str:
        if name not in get_args(built_in) and name not in REGISTERED[section]:
            raise ValueError("unknown name")
        return name

    return AfterValidator(check)


def rates_taken_by(function: Callable[..., Any]) -> list[str]:
    """A registered optimiser gets the rates that its signature names."""
    return [name for name in inspect.signature(function).parameters if name in PLUGIN_RATES]


def _key(default: Any, allowed: str, **bounds: float) -> Any:
    """A field whose description completes the sentence "It must be ..."."""
    return Field(default, description=allowed, **bounds)  # type: ignore[call-overload]


def _whole(default: int | None, low: int, high: int) -> Any:
    return _key(default, f"a whole number from {low:,} to {high:,}", ge=low, le=high)


Int = Annotated[int, BeforeValidator(_refuse_booleans)]
Float = Annotated[float, BeforeValidator(_refuse_booleans)]
Count = Annotated[Int, Field(ge=1, le=MAX_STEPS)]
AnyCase = BeforeValidator(_lower_case)
OrOff = BeforeValidator(_none_if_off)
HashedTable = Annotated[InstanceOf[TableFile], PlainSerializer(str)]
HashedCode = Annotated[InstanceOf[Code], PlainSerializer(str)]
FILLED_IN = "left out: groklab fills it in for a name that was registered from Python"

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


class Options(Section):
    """A section whose keys stay out of the run id while they have their defaults."""

    def unused_keys(self) -> set[str]:
        return {name for name, value in self if value == type(self).model_fields[name].default}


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
    table: HashedTable | None = _key(None, "the path of a CSV file of arguments and target")
    plugin: HashedTable | None = _key(None, FILLED_IN)

    def unused_keys(self) -> set[str]:
        sizes = {"parity": {"bits", "k", "rows"}, "perm": {"degree"}}.get(self.name, {"p"})
        sizes |= {"plugin"} if self.plugin else set()
        used = {"table"} if self.table else {"rule", "p"} if self.rule else {"name", *sizes}
        return TaskConfig.model_fields.keys() - used - {"train_fraction"}

    @model_validator(mode="after")
    def _is_defined_once(self) -> Self:
        if self.rule and self.table:
            raise ValueError("task.rule and task.table both define the task. Give one of them")
        return self


class ModelConfig(Section):
    kind: Annotated[str, _built_in_or_registered("model", ModelKind), AnyCase] = _key(
        "onehot_mlp", "onehot_mlp, embedding_mlp, transformer, or a name registered from Python"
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
    plugin: HashedCode | None = _key(None, FILLED_IN)

    def unused_keys(self) -> set[str]:
        if self.plugin:
            return {"activation", "bias", "norm", "init"}
        unused = {"transformer": [], "embedding_mlp": ["heads", "norm"]}
        return {"plugin", *unused.get(self.kind, ["heads", "norm", "d_model"])}

    @model_validator(mode="after")
    def _heads_divide_d_model(self) -> Self:
        if self.kind == "transformer" and self.d_model % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.d_model={self.d_model}")
        return self


class OptimizerConfig(Section):
    name: Annotated[str, _built_in_or_registered("optimizer", OptimizerName), AnyCase] = _key(
        "adamw", "adamw, adam_l2, sgd, sgd_momentum, or a name registered from Python"
    )
    lr: Float = _key(1e-3, "a finite number above 0", gt=0)
    weight_decay: Float = _key(1.0, "a finite number, 0 or more", ge=0)
    beta1: Float = _key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    beta2: Float = _key(0.98, "a number from 0 to below 1", ge=0, lt=1)
    eps: Float = _key(1e-8, "a finite number above 0", gt=0)
    momentum: Float = _key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    warmup: Int = _whole(0, 0, MAX_STEPS)
    decay_biases: bool = _key(True, "true or false")
    plugin: HashedCode | None = _key(None, FILLED_IN)

    def unused_keys(self) -> set[str]:
        if self.plugin:
            return {"decay_biases", *PLUGIN_RATES} - set(rates_taken_by(self.plugin.function))
        adam = {"beta1", "beta2", "eps"}
        unused = {"sgd": {*adam, "momentum"}, "sgd_momentum": adam}
        return {"plugin", *unused.get(self.name, {"momentum"})}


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


class InterventionConfig(Options):
    norm: Annotated[Annotated[Float, Field(gt=0, le=1e8)] | Literal["current"] | None, OrOff] = (
        _key(None, "none, current, or a weight norm above 0 and up to 1e8")
    )
    norm_from: Int = _whole(0, 0, MAX_STEPS)
    decay: Annotated[Annotated[Float, Field(ge=0)] | None, OrOff] = _key(
        None, "none, or a finite number, 0 or more"
    )
    decay_from: Int = _whole(0, 0, MAX_STEPS)
    grokfast: Float = _key(0.0, "a finite gain, 0 or more; its authors use 2", ge=0)
    grokfast_alpha: Float = _key(0.98, "a number from 0 to below 1", ge=0, lt=1)
    orthograd: bool = _key(False, "true or false")
    stablemax: bool = _key(False, "true or false")
    label_noise: Float = _key(0.0, "a share from 0 to 1", ge=0, le=1)

    def unused_keys(self) -> set[str]:
        off = super().unused_keys()
        details = {"norm": "norm_from", "decay": "decay_from", "grokfast": "grokfast_alpha"}
        return off | {detail for switch, detail in details.items() if switch in off}


class MeasureConfig(Options):
    layer_norms: bool = _key(False, "true or false")
    fourier: bool = _key(False, "true or false")
    spectral_entropy: bool = _key(False, "true or false")
    restricted_loss: bool = _key(False, "true or false")
    save_weights: Annotated[str | None, BeforeValidator(_sorted_labels)] = _key(
        None, f"up to {MAX_SAVED_WEIGHTS:,} steps, or mem, gen and end, such as 0,500,gen"
    )

    @property
    def adds_columns(self) -> bool:
        return bool(self.resolved().keys() - {"save_weights"})


class Config(Section):
    """Everything that decides a run. The defaults are the `mlp` preset."""

    task: TaskConfig = TaskConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    intervention: InterventionConfig = InterventionConfig()
    measure: MeasureConfig = MeasureConfig()
    seed: Int = _whole(0, 0, MAX_SEED)
    split_seed: Int = _whole(0, 0, MAX_SEED)

    @model_validator(mode="before")
    @classmethod
    def _split_seed_follows_seed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"split_seed": values.get("seed", 0), **values}

    @model_validator(mode="after")
    def _stablemax_has_a_softmax_to_replace(self) -> Self:
        if self.intervention.stablemax and self.train.loss != "cross_entropy":
            raise ValueError(
                f"intervention.stablemax needs train.loss=cross_entropy, not {self.train.loss}"
            )
        return self

    def resolved(self) -> dict[str, Any]:
        """The nested values that are stored and hashed."""
        parts = {name: getattr(self, name) for name in Config.model_fields}
        values = {k: v.resolved() if isinstance(v, Section) else v for k, v in parts.items()}
        return {name: value for name, value in values.items() if value != {}}

    @cached_property
    def id(self) -> str:
        return digest(self.resolved())
