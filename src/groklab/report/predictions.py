"""A prediction or a forecast as text."""

from collections.abc import Iterator

from groklab.theories.answering.predicting import Prediction

UNLIKELY = 0.2
SLIGHT = 1.1  # a driver that moves t_gen by less is not printed
SETS = {None: "runs", "known": "runs of the usual tasks", "new": "runs of new families"}


def _factor_text(factor: float) -> str:
    size = max(factor, 1 / factor)
    return f"{size:{'5.1f' if size < 1000 else '.0e'}}× {'later ' if factor > 1 else 'sooner'}"


def chance_text(probability: float) -> str:
    return f"{min(max(probability, 0.01), 0.99):.0%}"


def _unit(prediction: Prediction) -> str:
    return "epochs" if prediction.used and "steps" not in prediction.used else "steps"


def _answer(prediction: Prediction) -> Iterator[str]:
    chance, unit = prediction.probability, _unit(prediction)
    within = f"within {prediction.steps:,} {unit}"
    if chance is not None and chance < UNLIKELY:
        yield f"This run is unlikely to generalise {within}."
    yield f"t_gen ≈ {prediction.t_gen:,} {unit}" + ", if it generalises" * (chance is not None)
    if prediction.interval:
        yield "80% interval: {:,} to {:,}".format(*prediction.interval)
        budget = (
            f"train.steps={prediction.budget}"
            if unit == "steps"
            else f"{prediction.budget:,} {unit}"
        )
        yield f"Budget worth setting: {budget}"
    if chance is not None:
        yield f"Chance of generalising {within}: {chance_text(chance)}"
    if prediction.critical_fraction:
        yield f"Critical training fraction, for any budget: {prediction.critical_fraction:.2f}"


def _grounds(prediction: Prediction) -> Iterator[str]:
    if shown := [d for d in prediction.drivers if not 1 / SLIGHT < d["factor"] < SLIGHT]:
        yield "Against a typical fitted run:"
        yield from (f"  {_factor_text(d['factor'])}  {d['cause']}" for d in shown)
    if prediction.used:
        yield f"From the first {prediction.at:,} {_unit(prediction)}: {', '.join(prediction.used)}."


def _record(prediction: Prediction) -> str:
    if not ((scored := prediction.held_out) and scored["n"]):
        return "It has no held-out score."
    where = f"On unseen {SETS[scored.get('set')]} (study {scored['study']})"
    what = "generalised runs" if prediction.at is None else "cuts of generalised runs"
    return (
        f"{where}, it put {scored['share']:.0%} of {scored['n']:,} {what} within a factor of two."
    )


def prediction_text(prediction: Prediction) -> str:
    if prediction.refused:
        return f"No prediction from {prediction.theory}. {prediction.refused}"
    if prediction.observed and prediction.at is not None:
        return f"t_gen = {prediction.t_gen:,}. The curve has generalised already."
    if prediction.observed:
        return f"t_gen = {prediction.t_gen:,} steps. The probe itself generalised."
    lines = [*_answer(prediction), *_grounds(prediction)]
    lines.append(f"Theory: {prediction.theory}. {_record(prediction)}")
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in prediction.warnings)])
