"""Tests that run a program once spend nearly all of their time compiling it."""

import jax

from groklab.engine.jax_backend.compiling import known_options

QUICK = known_options({"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False})


def quick_jit(function):
    return jax.jit(function, compiler_options=QUICK)
