"""The names and numbers on one line that a training loop printed."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from groklab.logs.names import AXES, COUNTER, MEASURES, parse_name
from groklab.logs.settings import RUN_NAMES, SETTING_NAMES

_NOISE = re.compile(
    r"\x1b\[[\d;?]*[A-Za-z]|[\b\"'{}]|\b(INFO|DEBUG|WARNING)\b"  # colours, quotes and levels
    r"|\b\d{4}[-/]\d\d[-/]\d\d|(?<![\d.])\d+:\d\d(:\d\d([.,]\d+)?|(?=[<\]]))"  # dates and times
    r"|(?<![\d.])\d+%\|[^|]*\||\((%|percent)\)|\b(\w+\.)?(tensor|[Aa]rray|float\d\d)\("
    r"|\d+\.\d+%? ?(->|→)(?= ?\d+\.)|(?<=@\d) +[\d.]+ \((?= *[\d.]+\))"  # an old or a batch's value
    r"|->|→|(?i:(?<=\bepoch)|(?<=\bstep))_?(?=\d)|Dropout\(p=[\d.]+"  # that p is no modulus
)
_NUMBER = r"[-+]?(?:\d+(?:[,_]\d{3}|,\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_VALUE = re.compile(
    rf"(?i)(?<![\w.@])(?<![a-z]-)(?<!top )(?P<value>{_NUMBER}|nan\b|inf\b)(?P<unit> ?%|[a-z]*)"
    rf"(?: ?(?:/|of) *(?P<second>{_NUMBER})(?P<sign>%?))?"
)
_NAME = re.compile(r"[^\W\d](?:[\w./@-]| (?=\(?\w)|\([\w /]+\))*(?=[\s:=#|\[(]*$)")
_FILLER = re.compile(r"(?i)\b(average|avg|mean|current|running|on|the|is|was)\b\.? ?")
_TWO = re.compile(r"(?i)\b(train\w*(?= ?/ ?(?:test|val))|loss(?=/acc)|acc\w*(?=/loss)) ?/ ?(\w+)")
_LABEL = re.compile(rf"(?i)\b({'|'.join(RUN_NAMES + SETTING_NAMES)}) *[=:] *([a-z][\w.-]*)")
_ABBREVIATED = {"ep": "epoch", "e": "epoch", "it": "step", "itr": "step", "batch": COUNTER}


def is_axis(name: str) -> bool:
    parsed = parse_name(name)
    return name == COUNTER or (parsed.metric in AXES and not parsed.rest)


def is_measure(name: str) -> bool:
    return parse_name(name).is_measure


@lru_cache(maxsize=4096)
def _name_at_end(lead: str) -> str:
    """In "[run] Validation at step: " it is "step", and in "| Avg train loss = " "train loss"."""
    found = _NAME.search(lead[-100:].rstrip())
    name = " ".join(_FILLER.sub("", found[0] if found else "").split())
    last = re.split(r"(?i)(?<!global)(?<!eval)(?<!val) |[^ -~]", name)[-1]
    last = _ABBREVIATED.get(last.lower(), last)
    if is_measure(name):
        return name
    return last if is_axis(last) or last.lower() == "seed" else re.split(" (?:with|for) ", name)[-1]


def _values(line: str) -> Iterator[tuple[str, str, str]]:
    """The text before each number, the name at the end of that text, and the number."""
    end = 0
    for found in _VALUE.finditer(line):
        lead, (value, unit, second, sign) = line[end : found.start()], found.groups()
        name, is_first, end = _name_at_end(lead), not end, found.end()
        value = re.sub("[,_]" if "." in value else "_", "", value) + "%" * ("%" in unit)
        counts = not unit and value.replace(",", "").isdigit()
        if unit.lower() == "k" and is_axis(name):
            value = f"{float(value.replace(',', '')) * 1000:.0f}"
        if second and _TWO.search(name):  # train/test acc: 0.9/0.1
            yield lead, _TWO.sub(r"\1", name), value + sign * (not unit and "loss" not in name)
            yield "", _TWO.sub(r"\2", name), second + sign
        elif second and is_measure(name) and counts and second.isdigit() and float(second):
            yield lead, name, str(float(value.replace(",", "")) / float(second))  # 97/100 right
        elif second and not is_axis(name) and (is_measure(name) or "." in value):
            yield from ((lead, name, value), ("", name, second + sign))
        elif counts and not is_axis(name) and (second or (is_first and not lead.strip(" [(#|-"))):
            yield lead, COUNTER, value
        else:
            yield lead, name, value


def pairs_in(line: str, split: str = "") -> dict[str, str]:
    """A bare acc belongs to the split named before it, and a bare split to the metric before it."""
    values = list(_values(line := _NOISE.sub(" ", line)))
    names, seen = [name for _, name, _ in values], Counter[str]()
    explicit = {parse_name(name)[:3] for name in names}
    pairs, metric, joined = dict(_LABEL.findall(line)), None, False
    for lead, name, value in values:
        before, own = parse_name(lead), parse_name(name)
        metric = None if own.metric and not own.split else before.metric or metric
        if before.split:
            split, joined = before.split, bool(own.split) and " " not in name
        if own.split and not (own.metric or own.rest) and metric in MEASURES:
            name = f"{name} {metric}"
        elif is_measure(name) and split and not own.split:
            # After val_acc, a lone loss is the training loss more often than not.
            is_apart = joined and own.metric == "loss" and names.count(name) == 1
            if not (is_apart or (own.metric, split, own.rest) in explicit):
                name = f"{split} {name}"
        seen[name] += 1
        if name and (seen[name] == 1 or own.is_measure or own.split):
            pairs[name + f" #{seen[name]}" * (seen[name] > 1)] = value
    return pairs
