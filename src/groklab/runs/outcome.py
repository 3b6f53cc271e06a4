"""Milestones and outcomes. They are read off a trace, so any threshold can be applied later."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from groklab.runs.trace import Trace, finite_or_none, logged

Status = Literal["generalised", "memorised", "underfit", "diverged", "crashed"]

DIVERGED_NORM = 1e9
COLLAPSE_DROP = 0.2  # test accuracy often wavers around the threshold; a collapse falls well below


def first_step_reaching(trace: Trace, key: str, threshold: float) -> int | None:
    points = zip(trace["step"], trace.get(key, ()), strict=False)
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
    def of(cls, trace: Trace, mem_threshold: float, gen_threshold: float, diverged: bool) -> Self:
        t_mem = first_step_reaching(trace, "train_acc", mem_threshold)
        t_gen = first_step_reaching(trace, "test_acc", gen_threshold)
        norm_steps, norms = logged(trace, "weight_norm")
        t_peak = int(norm_steps[norms.argmax()]) if len(norms) else None

        def norm_at(step: float | None) -> float | None:
            if step is None or not len(norms):
                return None
            # An imported log may hold the norm at other steps than the accuracies.
            return finite_or_none(float(np.interp(step, norm_steps, norms, math.nan, math.nan)))

        steps, accuracies = logged(trace, "test_acc")
        after_gen = accuracies[steps >= (math.inf if t_gen is None else t_gen)]
        status: Status = "underfit" if t_mem is None else "memorised"
        if t_gen is not None:
            status = "generalised"
        return cls(
            status="diverged" if diverged else status,
            collapsed=bool((after_gen < gen_threshold - COLLAPSE_DROP).any()),
            t_mem=t_mem,
            t_gen=t_gen,
            t_peak=t_peak,
            w_0=norm_at(trace["step"][0]),
            w_mem=norm_at(t_mem),
            w_peak=norm_at(t_peak),
            w_gen=norm_at(t_gen),
            w_final=norm_at(trace["step"][-1]),
            steps=int(trace["step"][-1]),
        )
