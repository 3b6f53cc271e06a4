"""The GPU's path, on the CPU: runs of one shape trained together under vmap."""

import math

import pytest

import groklab
from groklab.api.training import configs_of
from groklab.engine import batch
from groklab.engine.loop import Trainer, advance
from groklab.sweeps import pools, worker
from tests.helpers import TINY, assert_close, cli, config_of

EXACT = "train.precision=float64"
TRANSFORMER = ("transformer", "model.d_model=8", "model.heads=2", *TINY)


@pytest.fixture(autouse=True)
def gpu_stands_for_the_cpu(monkeypatch):
    monkeypatch.setenv("GROKLAB_KERNEL", "none")
    monkeypatch.setitem(worker.ENVIRONMENTS, "gpu", worker.GPU | worker.ONE_CORE)


def assert_same_trace(found, expected):
    assert found["step"] == expected["step"]
    for key in expected:
        assert_close(found[key], expected[key], 1e-5)


@pytest.mark.parametrize(
    "specs",
    [
        (*TINY[:2], "train.steps=12,60", "train.log_every=auto,7", "optimizer.lr=0.01,0.03"),
        (*TINY, "task.name=firstarg,modadd", "optimizer.lr=0.1", "train.gen_threshold=0.5"),
        (*TRANSFORMER, "train.batch_size=8", "seed=0..2"),
    ],
)
def test_runs_in_a_batch_follow_their_single_selves(specs):
    configs = configs_of([*specs, EXACT])
    ends = batch.advance_together([(config, None) for config in configs], math.inf)
    for config, end in zip(configs, ends, strict=True):
        alone = advance(config)
        assert end.finished
        assert_same_trace(end.trace, alone.trace)
        assert_close(end.arrays[0], alone.arrays[0], 1e-9)


def test_runs_at_different_steps_share_a_batch_and_finished_ones_retire(monkeypatch):
    def note(self, seconds):
        sizes.append(len(self.trainers))
        return train(self, seconds)

    sizes, train = [], batch._Batch.train_until_half_finish
    monkeypatch.setattr(batch._Batch, "train_until_half_finish", note)
    configs = configs_of([*TINY[:2], "train.steps=5,9,20,40", "train.log_every=4", EXACT])
    starts = [None, None, None, advance(configs[3], None, 0)]
    ends = batch.advance_together(list(zip(configs, starts, strict=True)), math.inf)
    assert sizes == [4, 2, 1]
    for config, end in zip(configs, ends, strict=True):
        assert_same_trace(end.trace, advance(config).trace)


def test_a_batch_is_sized_to_memory(monkeypatch):
    runs = [(config, None) for config in configs_of([*TINY, "seed=0..19"])]
    sizes = []
    for limit in (1, 100_000, 200_000):
        monkeypatch.setattr(batch, "memory_limit", lambda limit=limit: limit)
        sizes.append(len(batch.advance_together(runs, 0)))
    assert sizes[0] == 1 < sizes[1] < sizes[2] < 20


@pytest.mark.parametrize(
    "change",
    [
        "task.p=11",
        "task.name=cmp",
        "task.name=modsub",
        "model.activation=gelu",
        "model.init_scale=2",
        "optimizer.name=sgd",
        "optimizer.decay_biases=false",
        "optimizer.warmup=5",
        "train.loss=mse",
        "train.precision=float32_textbook",
        "intervention.grokfast=2",
        "intervention.norm=3",
        "intervention.orthograd=true",
        "intervention.stablemax=true",
        "intervention.label_noise=0.1",
    ],
)
def test_shapes_are_equal_exactly_when_programs_are(change):
    one, other = config_of(*TINY), config_of(*TINY[1:], change, *TINY[: "task.p" not in change])
    same_program = Trainer(one, None).program == Trainer(other, None).program
    assert (pools.shape_of(one) == pools.shape_of(other)) == same_program


def test_a_gpu_sweep_groups_by_shape_and_halves_a_batch_that_fails(monkeypatch):
    def fail_with_seed_0(runs, *rest):
        sizes.append(len(runs))
        faulty = any(c.seed == 0 and c.model.width == 8 for c, _ in runs)
        return worker.request_for([("not a config", None)] if faulty else runs, *rest)

    sizes, specs = [], ("task.p=7", "train.steps=30", "model.width=16,8", "seed=0..3", EXACT)
    monkeypatch.setattr(pools, "request_for", fail_with_seed_0)
    runs = groklab.sweep(*specs, device="gpu")
    assert sizes == [4, 4, 2, 1, 3]
    assert [run.status == "crashed" for run in runs] == [False] * 4 + [True] + [False] * 3
    assert runs[1].engine == "jax"
    assert_same_trace(runs[1]._columns, advance(configs_of(specs)[1]).trace)


def test_without_a_gpu_the_message_says_so(monkeypatch):
    monkeypatch.setitem(worker.ENVIRONMENTS, "gpu", worker.GPU | {"CUDA_VISIBLE_DEVICES": ""})
    result = cli("sweep", *TINY, "--device", "GPU")
    assert result.code == 2
    assert "no CUDA GPU" in result.err
    assert not groklab.Store().runs()
