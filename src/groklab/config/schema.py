"""Every config key, with its default and the values that it allows."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from groklab.config.entries import NAME_KEYS, Scalar
from groklab.config.fields import (
    MAX_SAVED_WEIGHTS,
    MAX_STEPS,
    AmountOrOff,
    AnyCase,
    Count,
    CountOrOff,
    Float,
    Hashed,
    Int,
    Labels,
    Name,
    OrOff,
    Percent,
    Rule,
    key,
    whole,
)
from groklab.config.moments import Moments
from groklab.files import digest

MAX_SEED = 2**32 - 1
FILLED_IN = "left out: groklab fills it in for a name that was registered from Python"

Settings = dict[str, Any]
Activation = Literal["relu", "gelu", "square", "tanh"]
InitScheme = Literal["uniform", "normal", "nanda", "torch"]
LossName = Literal["cross_entropy", "mse", "hinge"]
Precision = Literal["float32", "float32_textbook", "float64", "bfloat16"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # These stay out of the run id while they have their defaults, so adding one changes no id.
    optional: ClassVar[tuple[str, ...]] = ()

    def unused_keys(self) -> set[str]:
        """Keys that do nothing under this section's other values. They stay out of the run id."""
        fields = type(self).model_fields
        return {name for name in self.optional if getattr(self, name) == fields[name].default}

    def hashed(self) -> dict[str, Any]:
        unused = self.unused_keys()
        return {name: value for name, value in vars(self).items() if name not in unused}

    def resolved(self) -> dict[str, Any]:
        return self.hashed()


class Switches(Section):
    """A section of which every key is optional."""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        cls.optional = tuple(cls.model_fields)


class Option(NamedTuple):
    name: str
    value: Scalar
    default: Scalar


class Choice(Section):
    """A section whose name picks an entry. It copies what it needs, and so travels alone."""

    uses: frozenset[str] = Field(frozenset(), exclude=True)
    own_keys: tuple[Option, ...] = Field((), exclude=True)

    @property
    def options(self) -> dict[str, Scalar]:
        return {option.name: option.value for option in self.own_keys}

    def unused_keys(self) -> set[str]:
        return super().unused_keys() | (vars(self).keys() - self.uses)

    def hashed(self) -> dict[str, Any]:
        """A plug-in's defaults are part of its code, which the id covers already."""
        if not vars(self)["plugin"]:
            return self.resolved()
        changed = {o.name: o.value for o in self.own_keys if o.value != o.default}
        return super().hashed() | ({"options": changed} if changed else {})

    def resolved(self) -> dict[str, Any]:
        return super().hashed() | self.options


class TaskConfig(Choice):
    optional = ("train_rows", "targets", "plugin")

    name: Name = key("modadd", "a name from `groklab tasks list`")
    p: Int = whole(31, 2, 1_000_000)
    train_fraction: Float = key(0.7, "a number above 0 and below 1", gt=0, lt=1)
    bits: Int = whole(12, 2, 62)
    k: Int = whole(3, 1, 62)
    rows: Int = whole(1000, 2, 1_000_000_000)
    degree: Int = whole(4, 2, 20)
    rule: Rule = key(None, "an integer expression in a, b, c and p, such as (a*b+a)%p")
    table: Hashed = key(None, "the path of a CSV file of arguments and target")
    data: Hashed = key(None, "the path of an npz, CSV or Parquet file, or a folder of IDX files")
    targets: Annotated[Literal["auto", "classes", "numbers"], AnyCase] = key(
        "auto", "auto, classes or numbers"
    )
    train_rows: CountOrOff = key(None, "none, or a whole number from 1")
    plugin: Hashed = key(None, FILLED_IN)
    failure: str | None = Field(None, exclude=True)  # why its data could not be had


class ModelConfig(Choice):
    optional = ("dropout", "positions", "plugin")

    kind: Name = key("onehot_mlp", "a built-in model, or a name registered from Python")
    width: Int = whole(256, 1, 65_536)
    layers: Int = whole(1, 1, 64)
    d_model: Int = whole(128, 1, 8192)
    heads: Int = whole(4, 1, 8192)
    activation: Annotated[Activation, AnyCase] = key("relu", "relu, gelu, square or tanh")
    bias: bool = key(False, "true or false")
    norm: Annotated[Literal["none", "pre", "post"], AnyCase] = key("none", "none, pre or post")
    init: Annotated[InitScheme | Annotated[Float, Field(gt=0, le=1000)], AnyCase] = key(
        "uniform", "uniform, normal, nanda, torch, or a standard deviation above 0 and up to 1000"
    )
    init_scale: Float = key(1.0, "a number above 0 and up to 1000", gt=0, le=1000)
    dropout: Float = key(0.0, "a rate from 0 to below 1", ge=0, lt=1)
    positions: Annotated[Literal["learned", "sinusoidal"], AnyCase] = key(
        "learned", "learned or sinusoidal"
    )
    plugin: Hashed = key(None, FILLED_IN)


class OptimizerConfig(Choice):
    optional = ("schedule", "schedule_steps", "clip", "l1", "plugin")

    name: Name = key("adamw", "a built-in optimiser, or a name registered from Python")
    lr: Float = key(1e-3, "a finite number above 0", gt=0)
    weight_decay: Float = key(1.0, "a finite number, 0 or more", ge=0)
    beta1: Float = key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    beta2: Float = key(0.98, "a number from 0 to below 1", ge=0, lt=1)
    eps: Float = key(1e-8, "a finite number above 0", gt=0)
    momentum: Float = key(0.9, "a number from 0 to below 1", ge=0, lt=1)
    warmup: Int = whole(0, 0, MAX_STEPS)
    decay_biases: bool = key(True, "true or false")
    schedule: Annotated[Literal["constant", "cosine", "linear"], AnyCase] = key(
        "constant", "constant, cosine or linear"
    )
    schedule_steps: CountOrOff = key(None, "a whole number from 1, or none for train.steps")
    clip: AmountOrOff = key(None, "none, or a gradient norm above 0")
    l1: Float = key(0.0, "a finite number, 0 or more", ge=0)
    plugin: Hashed = key(None, FILLED_IN)

    def unused_keys(self) -> set[str]:
        unused = super().unused_keys()
        return unused | {"schedule_steps"} if "schedule" in unused else unused


class TrainConfig(Section):
    optional = ("mem_loss", "gen_loss", "tolerance")

    steps: Int = whole(60_000, 1, MAX_STEPS)
    batch_size: Annotated[Literal["full"] | Count, AnyCase] = key(
        "full", "full, or a whole number from 1"
    )
    loss: Annotated[LossName, AnyCase] = key("cross_entropy", "cross_entropy, mse or hinge")
    mem_threshold: Float = key(0.99, "an accuracy above 0 and up to 1", gt=0, le=1)
    gen_threshold: Float = key(0.95, "an accuracy above 0 and up to 1", gt=0, le=1)
    mem_loss: AmountOrOff = key(None, "none, or a loss above 0")
    gen_loss: AmountOrOff = key(None, "none, or a loss above 0")
    tolerance: Float = key(0.01, "a squared error above 0", gt=0)
    log_every: Annotated[Literal["auto"] | Count | Percent, AnyCase] = key(
        "auto", "auto, a whole number from 1, or a whole percentage such as 8%"
    )
    stop: Annotated[Literal["generalised", "budget"], AnyCase] = key(
        "generalised", "generalised or budget"
    )
    precision: Annotated[Precision, AnyCase] = key(
        "float32", "float32, float32_textbook, float64 or bfloat16"
    )

    @property
    def dtype(self) -> str:
        return "float64" if self.precision == "float64" else "float32"


class InterventionConfig(Switches):
    norm: Annotated[Annotated[Float, Field(gt=0, le=1e8)] | Literal["current"] | None, OrOff] = key(
        None, "none, current, or a weight norm above 0 and up to 1e8"
    )
    norm_from: Int = whole(0, 0, MAX_STEPS)
    decay: Annotated[Annotated[Float, Field(ge=0)] | None, OrOff] = key(
        None, "none, or a finite number, 0 or more"
    )
    decay_from: Int = whole(0, 0, MAX_STEPS)
    grokfast: Float = key(0.0, "a finite gain, 0 or more; its authors use 2", ge=0)
    grokfast_alpha: Float = key(0.98, "a number from 0 to below 1", ge=0, lt=1)
    orthograd: bool = key(False, "true or false")
    stablemax: bool = key(False, "true or false")
    label_noise: Float = key(0.0, "a share from 0 to 1", ge=0, le=1)

    def unused_keys(self) -> set[str]:
        off = super().unused_keys()
        details = {"norm": "norm_from", "decay": "decay_from", "grokfast": "grokfast_alpha"}
        return off | {detail for switch, detail in details.items() if switch in off}


class MeasureConfig(Switches):
    layer_norms: bool = key(False, "true or false")
    fourier: bool = key(False, "true or false")
    spectral_entropy: bool = key(False, "true or false")
    restricted_loss: bool = key(False, "true or false")
    save_weights: Labels = key(
        None, f"up to {MAX_SAVED_WEIGHTS:,} steps, or mem, gen and end, such as 0,500,gen"
    )


class Config(BaseModel):
    """Everything that decides a run. `to_config` makes one from settings."""

    model_config = Section.model_config

    task: TaskConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    intervention: InterventionConfig
    measure: MeasureConfig
    seed: Int = whole(0, 0, MAX_SEED)
    split_seed: Int = whole(0, 0, MAX_SEED)
    snapshots: Moments = Moments()  # not a key, so it is neither stored nor part of the id

    def resolved(self) -> dict[str, Any]:
        """The nested values that are stored."""
        return self._nested({name: getattr(self, name).resolved() for name in SECTIONS})

    @property
    def settings(self) -> Settings:
        return flatten(self.resolved())

    @property
    def loss_name(self) -> str:
        """train.loss, in the variant that the other settings ask for."""
        if self.intervention.stablemax:
            return "stablemax"
        is_textbook = self.train.precision == "float32_textbook"
        return (
            f"textbook_{loss}"
            if (loss := self.train.loss) == "cross_entropy" and is_textbook
            else loss
        )

    @cached_property
    def id(self) -> str:
        return digest(self._nested({name: getattr(self, name).hashed() for name in SECTIONS}))

    def defaulted_keys(self) -> set[str]:
        return {
            f"{name}.{option.name}"
            for name in NAME_KEYS
            for option in getattr(self, name).own_keys
            if option.value == option.default
        }

    def changed(self, **fields: Any) -> "Config":
        """A copy that does not inherit the cached id."""
        return self.model_construct(**{name: getattr(self, name) for name in _FIELDS} | fields)

    def _nested(self, sections: dict[str, Any]) -> dict[str, Any]:
        present = {name: values for name, values in sections.items() if values}
        return present | {"seed": self.seed, "split_seed": self.split_seed}


_FIELDS = tuple(Config.model_fields)
SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat = {}
    for name, value in nested.items():
        if hasattr(value, "items"):  # much faster than asking for a Mapping
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
