"""A report's methods section, written from the protocol."""

from collections.abc import Iterator, Sequence
from itertools import chain

from groklab.config.entries import NAME_KEYS
from groklab.config.keys import MILESTONE_KEYS, PLUGIN_KEYS, Settings
from groklab.networks.measures import BUILT_IN
from groklab.report.blocks import Block, Bullets, Heading, Paragraph
from groklab.runs.cells import distinct_in_order
from groklab.runs.tables import text_of
from groklab.studies.documents import Document
from groklab.studies.hypotheses.line_fit import LineFit
from groklab.studies.locks.measures import STUDY_MOMENTS, wanted_measures
from groklab.studies.protocol.schema import Hypothesis, Protocol

MAX_LISTED = 8
_OPENINGS = {
    "task": "The task was",
    "model": "The model was",
    "optimizer": "The optimiser was",
    "train": "Training had",
    "intervention": "The interventions were",
    "extra": "Other settings were",
}
_PHRASES = {
    "task.p": "p = {}",
    "task.train_fraction": "a training fraction of {}",
    "model.init": "initialisation {}",
    "optimizer.lr": "learning rate {}",
    "optimizer.warmup": "{} warm-up steps",
    "train.steps": "a budget of {} steps",
    "train.loss": "the {} loss",
}
_WHOLE_PHRASES = {
    ("model.bias", "true"): "biases",
    ("model.bias", "false"): "no biases",
    ("optimizer.decay_biases", "true"): "decay on every parameter",
    ("optimizer.decay_biases", "false"): "no decay on biases",
    ("train.batch_size", "full"): "full batches",
    ("train.log_every", "auto"): "evaluations up to 2% of the steps apart",
    ("train.stop", "generalised"): "a stop at 1.35 times t_gen",
    ("train.stop", "budget"): "no early stop",
}


def _joined(words: Sequence[str], last: str) -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _values(planned: Sequence[Settings], key: str) -> str:
    values = distinct_in_order(s[key] for s in planned if key in s)
    if len(values) <= MAX_LISTED:
        text = _joined(list(map(text_of, values)), "or")
    elif all(isinstance(value, int | float) for value in values):
        text = f"from {values[0]:g} to {values[-1]:g} ({len(values)} values)"
    else:
        text = f"one of {len(values)}"
    return text + " (in some runs)" * any(key not in settings for settings in planned)


def _phrase(key: str, values: str) -> str:
    plain = f"{key.partition('.')[2].replace('_', ' ')} {values}"
    return _WHOLE_PHRASES.get((key, values)) or _PHRASES.get(key, "").format(values) or plain


def _sentences(planned: Sequence[Settings]) -> Iterator[str]:
    keys = dict.fromkeys(key for settings in planned for key in settings)
    for section, opening in _OPENINGS.items():
        name_key, left_out = f"{section}.{NAME_KEYS.get(section)}", (*MILESTONE_KEYS, *PLUGIN_KEYS)
        own = [k for k in keys if k.startswith(f"{section}.") and k not in (name_key, *left_out)]
        details = _joined([_phrase(key, _values(planned, key)) for key in own], "and")
        name = _values(planned, name_key) if name_key in keys else ""
        if name or details:
            yield f"{opening} {', with '.join(filter(None, [name, details]))}."
    for name, split in (("mem", "training"), ("gen", "test")):
        for key, reached in (
            (f"train.{name}_loss", "loss of at most"),
            (f"train.{name}_threshold", "accuracy of at least"),
        ):
            if key in keys:
                level = f"{split} {reached} {_values(planned, key)}"
                yield f"t_{name} was the first logged step with a {level}."
                break
    if "seed" in keys:
        yield f"The seed was {_values(planned, 'seed')}."


def _analysis(hypothesis: Hypothesis, result: Document) -> str:
    chosen = f", where {hypothesis.where}" if hypothesis.where else ""
    text = (
        f"{hypothesis.name} covers the {result['n']} runs of {_joined(hypothesis.runs, 'and')}"
        f"{chosen}. Its statistic is the {result['figure']} of {result['measures']}, "
        f"and it holds if {result['rule']}."
    )
    for name, level in {"mem": hypothesis.mem_threshold, "gen": hypothesis.gen_threshold}.items():
        text += f" It reads t_{name} at {level:g} instead." if level else ""
    if not isinstance(hypothesis.statistic, LineFit):
        return text
    if hypothesis.statistic.bounds_censored_runs:
        return (
            f"{text} The line is fitted by normal maximum likelihood, with censored runs as bounds."
        )
    return f"{text} The line is fitted by least squares, without the censored runs."


def methods_blocks(protocol: Protocol, results: Document) -> Iterator[Block]:
    yield Heading("Methods")
    date = results["locks"][0]["created"][:10]
    yield Paragraph(
        f"The runs, statistics and decision rules were locked on {date}. "
        "A run that used its budget without generalising is censored."
    )
    for name, group in protocol.runs.items():
        if planned := [config.settings for config in group.configs]:
            kind = "exploratory " * group.exploratory + "imported " * group.imported
            yield Paragraph(
                " ".join([f"The group {name} has {len(planned)} {kind}runs.", *_sentences(planned)])
            )
    if names := sorted(set(chain(*wanted_measures(protocol, exploratory=False).values()))):
        built_in = [function.__name__ for function in BUILT_IN]
        listed = _joined(
            [name + " (the study's own)" * (name not in built_in) for name in names], "and"
        )
        yield Paragraph(
            f"Measures were taken at {STUDY_MOMENTS.per_decade} steps a decade and at each "
            f"milestone, and interpolated between them: {listed}."
        )
    locked = (hypothesis for hypothesis in protocol.hypotheses if not hypothesis.exploratory)
    yield Bullets(list(map(_analysis, locked, results["hypotheses"])))
