"""JSON and npz logs: trees of lists and arrays, laid out as one table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from groklab.config.keys import flatten
from groklab.errors import InputError
from groklab.logs.headers import distinct_names
from groklab.logs.names import AXES, RUN_LABEL, RUN_NUMBER, UNNAMED_AXIS, judged_by, parse_name
from groklab.logs.settings import config_key, is_setting


def flat_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """With text for names, a meaningful index as a column, and no cell that holds a list."""
    names = ("/".join(map(str, n)) if isinstance(n, tuple) else n for n in frame.columns)
    if isinstance(frame.columns, pd.RangeIndex) and frame.index.dtype.kind == "i":
        names = (f"column {place + 1}" for place in frame.columns)
    frame = frame.set_axis(list(distinct_names(names)), axis=1)
    if any(frame.index.names) or getattr(frame.index, "step", 0) != 1:
        frame = frame.reset_index(drop=not {*frame.index.names}.isdisjoint(frame.columns))
    others = frame.loc[:, frame.dtypes == np.dtype(object)]
    nests = others.map(lambda value: isinstance(value, list | tuple | dict | np.ndarray)).any()
    return frame.drop(columns=others.columns[nests.to_numpy(bool)])


def _records(records: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    rows = [flatten(r) if any(type(v) is dict for v in r.values()) else r for r in records]
    return flat_frame(pd.DataFrame(rows))


def _is_series(node: Any) -> bool:
    return isinstance(node, list | np.ndarray) and np.ndim(node[:1]) > 0 and len(node) > 1


def _are_records(nodes: Iterable[Any]) -> bool:
    return all(isinstance(node, Mapping) for node in nodes)


def _numbered(node: Mapping[str, Any]) -> bool:
    return len(node) > 1 and all(str(key).isdigit() for key in node)


def _is_axis(name: str) -> bool:
    return parse_name(name).metric in AXES and not parse_name(name).derived


def _is_whole(frame: pd.DataFrame, metric: str) -> bool:
    """Whether it could be a run by itself: it names both curves, or names them in its rows."""
    splits = {name.split for name in map(parse_name, frame.columns) if name.metric == metric}
    return len(splits) > 1 or (None in splits and "split" in frame) or "value" in frame


def _holds_curves(node: Mapping[str, Any], metric: str = "") -> bool:
    """Losses count only where nothing is named as an accuracy."""
    metric = metric or judged_by(flatten(node))
    series = [(parse_name(k.split(".")[-1]), v) for k, v in flatten(node).items() if _is_series(v)]
    return any(name.metric in ("acc", metric) or _are_records(v[:1]) for name, v in series)


def _is_branch(node: Any, metric: str) -> bool:
    if isinstance(node, Mapping):
        return _holds_curves(node, metric) or (_numbered(node) and _are_records(node.values()))
    return _is_series(node) and _are_records(node)


def _scalars(node: Any) -> dict[str, Any]:
    """By their last names, or by their paths where those would clash."""
    flat = flatten(node) if isinstance(node, Mapping) else {}
    last = {p: p.split(".")[-1] for p in flat if isinstance(flat[p], str | int | float)}
    counts = Counter(last.values())
    return {(n if counts[n] == 1 else p): flat[p] for p, n in last.items() if is_setting(p)}


def _with_settings(frame: pd.DataFrame, node: Any) -> pd.DataFrame:
    known = {k: v for k, v in _scalars(node).items() if config_key(k) and k not in frame}
    return frame.assign(**known)


def stacked_runs(runs: Mapping[Any, tuple[pd.DataFrame, Any]], label: str) -> pd.DataFrame:
    """Each run's table, with those of its settings that tell the runs apart."""
    scalars = [_scalars(settings) for _, settings in runs.values()]
    names = dict.fromkeys(name for own in scalars for name in own)
    varying = [name for name in names if len({own.get(name) for own in scalars}) > 1]
    frames = []
    for (key, (frame, _)), own in zip(runs.items(), scalars, strict=True):
        labels = {name: own.get(name, "unstated") for name in varying if name not in frame}
        labels |= {label if label not in frame else "run group": key} if len(runs) > 1 else {}
        frames.append(_with_settings(frame.assign(**labels), own))
    return pd.concat(frames or [pd.DataFrame()], ignore_index=True)


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in node.items():
        is_inner = isinstance(child, Mapping) and not _numbered(child)
        yield from _leaves(child, f"{prefix}{key}/") if is_inner else [(f"{prefix}{key}", child)]


def tree_frame(node: Any) -> pd.DataFrame:
    if isinstance(node, list) and node:
        if _are_records(node) and not _holds_curves(node[0]):
            return _records(node)
        if _are_records(node) or all(_is_series(run) and _are_records(run[:1]) for run in node):
            return stacked_runs({n: (tree_frame(r), r) for n, r in enumerate(node)}, RUN_NUMBER)
        if all(map(_is_series, node)) and all(isinstance(name, str) for name in node[0]):
            node = {"columns": node[0], "data": node[1:]}
    if not isinstance(node, Mapping):
        raise InputError("it holds neither named lists nor a list of records")
    if {"columns", "data"} <= node.keys():
        return flat_frame(pd.DataFrame(node["data"], columns=node["columns"]))
    if _numbered(node) and _are_records(node.values()) and not _holds_curves(node):
        return _records({UNNAMED_AXIS: int(key), **value} for key, value in node.items())

    metric = judged_by(flatten(node))
    branches = {key: tree_frame(child) for key, child in node.items() if _is_branch(child, metric)}
    metric = judged_by([metric, *(name for frame in branches.values() for name in frame.columns)])
    whole = [key for key, frame in branches.items() if _is_whole(frame, metric)]
    if len(whole) > 1:
        shared = {key: child for key, child in node.items() if _is_axis(key) and _is_series(child)}
        runs = {k: shared | node[k] if isinstance(node[k], dict) else node[k] for k in whole}
        frame = stacked_runs({key: (tree_frame(run), run) for key, run in runs.items()}, RUN_LABEL)
        return _with_settings(frame, {key: node[key] for key in node if key not in whole})
    if whole and (len(node) == 1 or not isinstance(node[whole[0]], Mapping)):
        return _with_settings(branches[whole[0]], node)
    return _with_settings(_side_by_side(dict(_leaves(node))), node)


def _side_by_side(leaves: Mapping[str, Any]) -> pd.DataFrame:
    """Series of one length share rows. Each length needs an axis of its own."""
    parts, arrays = [], {}
    has_axis = any(_is_axis(name) and _is_series(leaf) for name, leaf in leaves.items())
    for name, leaf in leaves.items():
        if isinstance(leaf, Mapping) and not any(isinstance(v, dict | list) for v in leaf.values()):
            parts.append(pd.DataFrame({UNNAMED_AXIS: map(int, leaf), name: list(leaf.values())}))
        elif _is_series(leaf) and _are_records(leaf):
            parts.append(own := _records(leaf))
            own.columns = pd.Index([c if _is_axis(c) else f"{name}/{c}" for c in own.columns])
        elif _is_series(leaf):
            # A list's runs may have stopped at different steps.
            is_ragged = isinstance(leaf, list) and _is_series(leaf[0])
            array = pd.DataFrame(map(pd.Series, leaf)) if is_ragged else leaf
            array = np.asarray(pd.Series(array) if isinstance(array, list) else array)
            if array.ndim > 2 and parse_name(name).metric == "acc":
                raise InputError(f"{name} has {array.ndim} dimensions, and [runs, steps] has 2")
            if array.shape[1:] == (2,) and not has_axis and len(array) > 2:
                parts.append(pd.DataFrame({UNNAMED_AXIS: array[:, 0], name: array[:, 1]}))
            elif array.ndim <= 2:
                arrays[name] = array
    if parts and all(UNNAMED_AXIS in part for part in parts) and any(map(_is_axis, leaves)):
        # pandas writes {column: {row number: value}}, so the numbers are no axis.
        return pd.concat([part.set_index(UNNAMED_AXIS) for part in parts], axis=1)
    parts += [frame for group in _aligned(arrays) for frame in _frames(group, arrays)]
    if not parts:
        raise InputError("it holds no series of numbers")
    return flat_frame(pd.concat(parts, ignore_index=True))


def _aligned(arrays: dict[str, np.ndarray]) -> Iterable[dict[str, np.ndarray]]:
    lengths = {len(array) for name, array in arrays.items() if _is_axis(name) and array.ndim == 1}
    by_length: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    metric = judged_by(arrays)
    for name, array in arrays.items():
        fits = [size in lengths for size in array.shape]
        if fits == [True, True] and parse_name(name).metric == metric:
            raise InputError(f"either side of {name}, which is {array.shape}, could be time")
        array = array.T if (fits[0] if any(fits) else len(array) > array.shape[-1]) else array
        by_length[array.shape[-1]][name] = array  # with time last
    timed = [group for group in by_length.values() if any(map(_is_axis, group))]
    curves = {n for n in arrays if (p := parse_name(n)).metric == metric and not p.rest}
    loose = [g for g in by_length.values() if curves & g.keys() and not any(map(_is_axis, g))]
    if loose and len(loose + timed) > 1:
        sizes = [f"{n} has {k}" for k, g in by_length.items() for n in g if parse_name(n).metric]
        raise InputError(f"its series differ in length ({', '.join(sizes)}), and some lack steps")
    return timed or loose or [by_length[length] for length in sorted(by_length)[-1:]]


def _frames(group: dict[str, np.ndarray], arrays: dict[str, np.ndarray]) -> Iterator[pd.DataFrame]:
    """A table per run. An array with a value per run labels them."""
    curves = [a for n, a in group.items() if parse_name(n).metric == judged_by(group)]
    count = min((len(array) for array in curves if array.ndim == 2), default=1)
    labels = {
        (last[:-1] if last[-1:] == "s" and config_key(last[:-1]) else last): array
        for name, array in arrays.items()
        if array.shape == (count,) and name not in group and is_setting(name)
        if len(set(array)) > 1 and not parse_name(name).metric and (last := name.split("/")[-1])
    } | ({RUN_NUMBER: np.arange(count)} if count > 1 else {})
    kept = {name: array for name, array in group.items() if array.ndim == 1 or len(array) == count}
    for number in range(count):
        columns = {n: a[number] if a.ndim == 2 else a for n, a in kept.items()}
        yield pd.DataFrame(columns | {name: array[number] for name, array in labels.items()})
