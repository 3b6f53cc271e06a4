"""What `--dry-run` says that a run costs, against the arithmetic and against the clock."""

import time

import pytest

from groklab.engine.loop import Loop, advance
from groklab.sweeps import cost, pools
from tests.helpers import config_of

ONE_HOT = ("mlp", "task.p=10", "task.train_fraction=0.7", "model.width=8")
FORWARD = 2 * 8 * 10  # flops for a row


def test_a_log_shares_the_full_batchs_gradient_but_not_a_mini_batchs():
    assert cost.product_flops(config_of(*ONE_HOT), 5) == FORWARD * (3 * 70 + 30 / 5)
    batched = config_of(*ONE_HOT, "train.batch_size=4")
    assert cost.product_flops(batched, 5) == FORWARD * (3 * 4 + (3 * 70 + 30) / 5)


@pytest.mark.parametrize("log_every", ["auto", "8%", 7, 100])
def test_it_counts_the_logs_that_a_run_makes(log_every):
    config = config_of(
        *ONE_HOT, "train.steps=300", "train.stop=budget", f"train.log_every={log_every}"
    )
    assert cost._logs(config.train, 300) == len(advance(config).trace["step"])


def test_a_percentage_spaces_the_logs():
    config = config_of(*ONE_HOT, "train.steps=20", "train.stop=budget", "train.log_every=50%")
    assert advance(config).trace["step"] == [0, 1, 2, 3, 4, 6, 9, 13, 19, 20]


@pytest.mark.parametrize(("preset", "steps"), [("mlp", 1000), ("transformer", 200)])
@pytest.mark.optimised
def test_the_estimate_is_of_the_right_size(preset, steps):
    """A shared core can halve either timing. `make bench` compares them on an idle one."""
    config, loop = config_of(preset, f"train.steps={steps}", "train.stop=budget"), Loop()
    (compiled,) = loop.advance([(config, None)], 0)
    began = time.process_time()
    loop.advance([(config, compiled)])
    assert 1 / 4 < cost.training_seconds(config, steps) / (time.process_time() - began) < 4


def test_idle_cores_are_shared_out_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(pools, "usable_cores", lambda: 32)
    asked = (4, 1), (4, 2), (4, 3), (4, 9), (64, 8), (32, 1)
    assert [pools.threads_each(*pair) for pair in asked] == [4, 2, 1, 1, 4, pools.MAX_THREADS]
