"""Time per step on one core, evaluation included, beside textbook loops. Run it with `make bench`.

Usage: python -m bench.speed [WORD ...]    only the cases whose names hold one of the words
"""

import json
import os
import subprocess
import sys

from groklab.cli.output import print_table
from groklab.report.text import TextTable
from groklab.sweeps.worker import ONE_CORE

ONE_THREAD = ONE_CORE | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
AVX2_ONLY = {
    "GROKLAB_KERNEL": "avx2",
    "XLA_FLAGS": f"{ONE_CORE['XLA_FLAGS']} --xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
P97 = ["nanda", "task.p=97"]
CASES = {
    "Transformer, p=31": (["transformer"], {}),
    "Transformer, p=113": (["nanda"], {}),
    "One-hot MLP, p=31": (["mlp"], {}),
    "One-hot MLP, p=97": (["mlp", "task.p=97", "task.train_fraction=0.4"], {}),
    "GELU embedding MLP, p=59": (["embedding-mlp"], {}),
    "Pre-norm transformer, p=97": ([*P97, "model.norm=pre"], {}),
    "Two layers, p=97": ([*P97, "model.layers=2"], {}),
    "Two layers, p=97, batches of 512": ([*P97, "model.layers=2", "train.batch_size=512"], {}),
    "Transformer, p=31, AVX2 only": (["transformer"], AVX2_ONLY),
}
COLUMNS = ("eager", "compiled", "JAX", "groklab", "floor")


def row_for(name: str) -> list[str]:
    """Each case has a process of its own, since libraries choose instructions as they load."""
    specs, environment = CASES[name]
    print(f"Timing {name}", file=sys.stderr)
    command = [sys.executable, "-m", "bench.timing", *specs]
    ms = json.loads(subprocess.check_output(command, env=os.environ | ONE_THREAD | environment))
    speed_up = min(ms["eager"], ms["compiled"]) / ms["groklab"]
    return [name, *(f"{ms[key]:.3g}" for key in COLUMNS), f"{speed_up:.1f}×", f"{ms['peak']:.0f}"]


if __name__ == "__main__":
    words = [word.lower() for word in sys.argv[1:]] or [""]
    rows = [row_for(name) for name in CASES if any(word in name.lower() for word in words)]
    header = ["case", *COLUMNS, "over PyTorch", "sgemm GFLOP/s"]
    print_table(TextTable(header, rows, "Milliseconds per step. eager and compiled are PyTorch."))
