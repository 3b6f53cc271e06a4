"""Milestones and outcomes. They are read off a trace, so any threshold can be applied later."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from groklab.runs.trace import Trace, finite_or_none

Status = Literal["generalised", "memorised", "underfit", "diverged", "crashed"]

DIVERGED_NORM = 1e9
COLLAPSE_DROP = 0.2  # test accuracy often wavers around the threshold; a collapse falls well below


def first_step_reaching(trace: Trace, key: str, threshold: float) -> int | None:
    points = zip(trace["step"], trace[key], strict=True)
    return next((int(step) for step, value in points if value >= threshold), None)


def blew_up(trace: Trace) -> bool:
    """A run ends at the point where this becomes true, so only the last one is read."""
    losses_are_finite = math.isfinite(trace["train_loss"][-1] + trace["test_loss"][-1])
    return not (losses_are_finite and trace["weight_norm"][-1] < DIVERGED_NORM)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Times are optimiser steps and `w_` values are weight norms; None means not reached."""

    status: Status
    collapsed: bool = False
    t_mem: int | None = None
    t_gen: int | None = None
    t_peak: int | None = None
    w_0: float | None = None
    w_mem: float | None = None
    w_peak: float | None = None
    w_gen: float | None = None
    w_final: float | None = None
    steps: int = 0

    @classmethod
    def of(cls, trace: Trace, mem_threshold: float, gen_threshold: float) -> Self:
        t_mem = first_step_reaching(trace, "train_acc", mem_threshold)
        t_gen = first_step_reaching(trace, "test_acc", gen_threshold)
        steps = [int(step) for step in trace["step"]]
        norms: dict[int | None, float] = {
            step: norm
            for step, norm in zip(steps, trace["weight_norm"], strict=True)
            if finite_or_none(norm) is not None
        }
        t_peak = max(norms, key=norms.__getitem__, default=None)
        after_gen = [] if t_gen is None else trace["test_acc"][steps.index(t_gen) :]
        status: Status = "underfit" if t_mem is None else "memorised"
        if t_gen is not None:
            status = "generalised"
        return cls(
            status="diverged" if blew_up(trace) else status,
            collapsed=any(accuracy < gen_threshold - COLLAPSE_DROP for accuracy in after_gen),
            t_mem=t_mem,
            t_gen=t_gen,
            t_peak=t_peak,
            w_0=norms.get(steps[0]),
            w_mem=norms.get(t_mem),
            w_peak=norms.get(t_peak),
            w_gen=norms.get(t_gen),
            w_final=norms.get(steps[-1]),
            steps=steps[-1],
        )
