"""JSON and npz logs: trees of lists and arrays, laid out as one table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from groklab.config.keys import flatten
from groklab.errors import InputError
from groklab.logs.headers import distinct_names
from groklab.logs.names import parse_name
from groklab.logs.settings import config_key, is_setting

UNNAMED_AXIS = "(header)"  # numbers that label the points, without saying what they count
RUN_LABEL = "run"
RUN_NUMBER = "(run number)"


def records_frame(records: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    rows = [flatten(r) if any(type(v) is dict for v in r.values()) else r for r in records]
    return without_lists(pd.DataFrame(rows))


def without_lists(frame: pd.DataFrame) -> pd.DataFrame:
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        if frame[name].map(lambda value: isinstance(value, list | dict | np.ndarray)).any():
            del frame[name]
    return frame


def _rows_frame(header: list[Any], rows: list[Any]) -> pd.DataFrame:
    return without_lists(pd.DataFrame(rows, columns=distinct_names(list(map(str, header)))))


def _is_series(node: Any) -> bool:
    return isinstance(node, list | np.ndarray) and np.ndim(node[:1]) > 0 and len(node) > 1


def _numbered(node: Mapping[str, Any]) -> bool:
    return len(node) > 1 and all(str(key).isdigit() for key in node)


def _is_whole(frame: pd.DataFrame) -> bool:
    """Whether it could be a run by itself: it names both accuracies, or names them in its rows."""
    names = [parse_name(str(name)) for name in frame]
    splits = {name.split for name in names if name.metric == "acc"}
    return len(splits) > 1 or (None in splits and "split" in frame) or "value" in frame


def _holds_curves(node: Any) -> bool:
    if isinstance(node, Mapping):
        return any(
            _holds_curves(child)
            if isinstance(child, Mapping) or (_is_series(child) and isinstance(child[0], Mapping))
            else _is_series(child) and parse_name(str(key)).metric == "acc"
            for key, child in node.items()
        )
    return isinstance(node, list) and len(node) > 1


def _scalars(node: Any) -> dict[str, Any]:
    """By their last names, or by their paths where those would clash."""
    flat = flatten(node) if isinstance(node, Mapping) else {}
    plain = {path: value for path, value in flat.items() if isinstance(value, str | int | float)}
    last = {path: path.split(".")[-1] for path in plain}
    counts = Counter(last.values())
    return {(last[p] if counts[last[p]] == 1 else p): v for p, v in plain.items() if is_setting(p)}


def _with_settings(frame: pd.DataFrame, node: Mapping[str, Any]) -> pd.DataFrame:
    known = {k: v for k, v in _scalars(node).items() if config_key(k) and k not in frame}
    return frame.assign(**known)


def _runs(labelled: list[tuple[Any, Any]], label: str, notes: list[str]) -> pd.DataFrame:
    """Each run's table, with the settings that tell the runs apart."""
    frames = [tree_frame(node, notes) for _, node in labelled]
    scalars = [_scalars(node) for _, node in labelled]
    names = dict.fromkeys(name for own in scalars for name in own)
    varying = [name for name in names if len({own.get(name) for own in scalars}) > 1]
    for frame, (key, _), own in zip(frames, labelled, scalars, strict=True):
        for name in varying:
            if name not in frame:
                frame[name] = own.get(name, "unstated")
        frame[label if label not in frame else "run group"] = key
    return pd.concat(frames, ignore_index=True)


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in node.items():
        if isinstance(child, Mapping) and not _numbered(child):
            yield from _leaves(child, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", child


def tree_frame(node: Any, notes: list[str]) -> pd.DataFrame:
    if isinstance(node, list) and node and all(isinstance(item, Mapping) for item in node):
        if _holds_curves(node[0]):
            return _runs(list(enumerate(node)), RUN_NUMBER, notes)
        return records_frame(node)
    if isinstance(node, list) and node and all(_is_series(item) for item in node):
        if all(isinstance(item[0], Mapping) for item in node):
            return _runs(list(enumerate(node)), RUN_NUMBER, notes)
        if all(isinstance(name, str) for name in node[0]):
            return _rows_frame(node[0], node[1:])
    if not isinstance(node, Mapping):
        raise InputError("it holds neither named lists nor a list of records")
    if {"columns", "data"} <= node.keys():
        return _rows_frame(node["columns"], node["data"])
    if _numbered(node) and all(
        isinstance(v, Mapping) and not _holds_curves(v) for v in node.values()
    ):
        return records_frame({UNNAMED_AXIS: int(key), **value} for key, value in node.items())

    branches = {key: child for key, child in node.items() if _is_branch(child)}
    whole = [key for key, child in branches.items() if _is_whole(tree_frame(child, []))]
    if len(whole) > 1:
        shared = {key: child for key, child in node.items() if _is_axis(key) and _is_series(child)}
        members = {k: shared | node[k] if isinstance(node[k], dict) else node[k] for k in whole}
        frame = _runs(list(members.items()), RUN_LABEL, notes)
        return _with_settings(frame, {key: node[key] for key in node if key not in whole})
    if whole and (len(node) == 1 or not isinstance(node[whole[0]], Mapping)):
        return _with_settings(tree_frame(node[whole[0]], notes), node)
    return _with_settings(_side_by_side(dict(_leaves(node)), notes), node)


def _is_branch(node: Any) -> bool:
    if isinstance(node, Mapping):
        return _holds_curves(node) or (
            _numbered(node) and isinstance(next(iter(node.values())), Mapping)
        )
    return _is_series(node) and all(isinstance(item, Mapping) for item in node)


def _is_axis(name: str) -> bool:
    parsed = parse_name(name)
    return parsed.metric in ("step", "epoch") and not parsed.derived


def _side_by_side(leaves: Mapping[str, Any], notes: list[str]) -> pd.DataFrame:
    """Series of one length share rows. Each length needs an axis of its own."""
    parts, arrays = [], {}
    axis_lengths = {len(v) for k, v in leaves.items() if _is_axis(k) and _is_series(v)}
    for name, leaf in leaves.items():
        if isinstance(leaf, Mapping):
            if not any(isinstance(value, Mapping | list) for value in leaf.values()):
                keyed = {UNNAMED_AXIS: list(map(int, leaf)), name: list(leaf.values())}
                parts.append(pd.DataFrame(keyed))
        elif _is_series(leaf) and isinstance(leaf[0], Mapping):
            records = records_frame(leaf)
            parts.append(
                records.rename(
                    columns={c: f"{name}/{c}" for c in records.columns if not _is_axis(c)}
                )
            )
        elif _is_series(leaf) and (array := _array(name, leaf)) is not None:
            if array.ndim == 2 and array.shape[1] == 2 and not axis_lengths and len(array) > 2:
                parts.append(pd.DataFrame({UNNAMED_AXIS: array[:, 0], name: array[:, 1]}))
            else:
                arrays[name] = array
    if parts and all(UNNAMED_AXIS in part for part in parts) and any(map(_is_axis, leaves)):
        # pandas writes {column: {row number: value}}, so the numbers are no axis.
        return pd.concat([part.set_index(UNNAMED_AXIS) for part in parts], axis=1)
    parts += _aligned(arrays, notes)
    if not parts:
        raise InputError("it holds no series of numbers")
    return without_lists(pd.concat(parts, ignore_index=True))


def _array(name: str, leaf: Any) -> np.ndarray | None:
    if isinstance(leaf, list) and _is_series(leaf[0]):  # runs that stopped at different steps
        return pd.DataFrame([pd.Series(row) for row in leaf]).to_numpy()
    array = leaf if isinstance(leaf, np.ndarray) else pd.Series(leaf).to_numpy()
    if array.ndim > 2 and parse_name(name).metric == "acc":
        raise InputError(f"{name} has {array.ndim} dimensions, and only [runs, steps] is read")
    return array if array.ndim <= 2 else None


def _aligned(arrays: dict[str, np.ndarray], notes: list[str]) -> list[pd.DataFrame]:
    lengths = {
        array.shape[-1] for name, array in arrays.items() if _is_axis(name) and array.ndim == 1
    }
    by_length: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in arrays.items():
        if array.ndim == 2:
            fits = [size in lengths for size in array.shape]
            if all(fits) and parse_name(name).metric == "acc":
                raise InputError(f"either side of {name}, which is {array.shape}, could be time")
            time_is_first = fits[0] if any(fits) else array.shape[0] > array.shape[1]
            array = array.T if time_is_first else array
        by_length[array.shape[-1]][name] = array

    def accuracies(group: Iterable[str]) -> list[str]:
        return [
            n
            for n in group
            if (p := parse_name(n)).metric == "acc" and not p.derived and not p.rest
        ]

    timed = {n: group for n, group in by_length.items() if any(map(_is_axis, group))}
    loose = {n: group for n, group in by_length.items() if n not in timed and accuracies(group)}
    if loose and (len(loose) > 1 or any(accuracies(group) for group in timed.values()) or timed):
        sizes = (
            f"{name} has {n}" for n, g in by_length.items() for name in g if parse_name(name).metric
        )
        raise InputError(
            f"its series differ in length ({', '.join(sizes)}), and not all have steps"
        )
    groups = timed or loose or {n: by_length[n] for n in sorted(by_length)[-1:]}
    return [frame for group in groups.values() for frame in _frames(group, arrays)]


def _frames(group: dict[str, np.ndarray], arrays: dict[str, np.ndarray]) -> Iterator[pd.DataFrame]:
    """A table per run. An array with a value per run labels them."""
    counts = {len(a) for n, a in group.items() if a.ndim == 2 and parse_name(n).metric == "acc"}
    count = min(counts, default=1)
    kept = {n: a for n, a in group.items() if a.ndim == 1 or len(a) == count}
    labels = {
        _singular(name.split("/")[-1]): array
        for name, array in arrays.items()
        if array.shape == (count,) and name not in group and is_setting(name)
        if len(set(array)) > 1 and not parse_name(name).metric
    }
    if count > 1:
        labels[RUN_NUMBER] = np.arange(count)
    for number in range(count):
        columns = {n: a[number] if a.ndim == 2 else a for n, a in kept.items()}
        yield pd.DataFrame(columns | {name: array[number] for name, array in labels.items()})


def _singular(name: str) -> str:
    return name[:-1] if name.endswith("s") and config_key(name[:-1]) else name
