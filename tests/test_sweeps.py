"""Sweeps on real worker processes."""

import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import groklab
from groklab.engine.loop import advance
from groklab.sweeps import runner
from groklab.sweeps.progress import Progress
from groklab.sweeps.worker import TrainingError, Worker
from tests.helpers import TINY, cli, config_of, grokking_trace, make_run, spawn

SHORT_THEN_ENDLESS = ("task.p=7", "train.stop=budget", "train.steps=20,900000000", "--jobs", "1")


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sweep_prints_a_table_and_a_figure_and_then_trains_nothing(monkeypatch):
    arguments = "sweep", *TINY, "optimizer.weight_decay=0.5,1", "seed=0..1"
    first = cli(*arguments)
    assert first.code == 0
    assert first.out.splitlines()[2].split()[:3] == ["0.5", "2", "2"]
    assert Path("runs/sweep.png").exists()
    monkeypatch.setattr(runner, "Worker", None)
    assert cli(*arguments).out == first.out
    runs = cli(*arguments, "--json").json
    assert [(run["engine"], run["config"]["seed"]) for run in runs] == [
        ("native", 0),
        ("native", 1),
    ] * 2


def test_the_trace_does_not_depend_on_jobs():
    specs = "transformer", "train.steps=40", "seed=0..1"
    one, two = (groklab.sweep(*specs, store=f"runs{jobs}", jobs=jobs) for jobs in (1, 2))
    assert one.traces().equals(two.traces())


def test_a_script_needs_no_main_guard_and_its_own_process_stays_free_of_jax():
    script = f"import sys, groklab\nprint(groklab.train(*{TINY}).steps, 'jax' in sys.modules)"
    Path("script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "30 False\n"


def test_listing_commands_import_nothing_heavy():
    script = "import sys, groklab.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "pandas", "matplotlib", "scipy"} & set(loaded)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_a_sweep_loses_nothing_and_leaves_no_workers(how):
    with spawn("sweep", *SHORT_THEN_ENDLESS) as sweep:
        try:
            wait_until(lambda: groklab.Store()._files())
            workers = psutil.Process(sweep.pid).children(recursive=True)
            sweep.send_signal(how)
            _, errors = sweep.communicate(timeout=60)
        finally:
            sweep.kill()
    assert workers
    wait_until(lambda: all(map(is_gone, workers)))
    assert "Traceback" not in errors
    assert [run.steps for run in groklab.Store().runs()] == [20]


def test_an_interrupted_run_resumes_to_the_same_trace(monkeypatch):
    config, store, steps = config_of(*TINY), groklab.Store(), []
    monkeypatch.setattr(runner, "SLICE_SECONDS", 0)

    def interrupt_once(progress):
        steps.extend(at.step for _, at in progress.active)
        if steps[-1:] == [10]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runner.train_missing([config], store, observer=interrupt_once)
    steps.append(None)
    (run,) = runner.train_missing([config], store, observer=interrupt_once)
    assert steps[10:12] == [None, 11]
    assert run._columns == advance(config).trace
    assert not list(Path("runs/checkpoints").iterdir())


def test_a_killed_worker_is_replaced(monkeypatch):
    config, killed = config_of(*TINY), []
    monkeypatch.setattr(runner, "SLICE_SECONDS", 0)

    def kill_once(progress):
        if progress.active and not killed:
            killed.extend(p for p in psutil.Process().children() if "serve" in p.cmdline()[-1])
            killed[0].kill()

    (run,) = runner.train_missing([config], groklab.Store(), observer=kill_once)
    assert killed
    assert run._columns == advance(config).trace


def test_a_crash_spares_the_others_and_is_tried_again(monkeypatch):
    def fail_seed_0(worker, config, start, seconds):
        if config.seed:
            return real(worker, config, start, seconds)
        future = Future()
        future.set_exception(TrainingError("MemoryError: too big"))
        return future

    real = Worker.advance
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "advance", fail_seed_0)
        result = cli("sweep", *TINY, "seed=0..1", "--jobs", "1", "--json")
    assert result.code == 1
    assert [run["error"] for run in result.json] == ["MemoryError: too big", None]
    assert groklab.train(*TINY).steps == 30


def test_an_error_in_a_worker_comes_back_as_text():
    worker = Worker()
    try:
        with pytest.raises(TrainingError, match="AttributeError"):
            worker.advance("not a config", None, 1).result()
    finally:
        worker.close()


def test_damaged_files_are_set_aside_and_the_run_is_trained_again(caplog):
    config, store = config_of(*TINY), groklab.Store()
    advance(config, None, 0).save(store._checkpoint_path(config.id))
    checkpoint = store._checkpoint_path(config.id)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    store._run_path(config.id).write_text("half a run")
    assert groklab.train(*TINY)._columns == advance(config).trace
    assert store._run_path(config.id).with_suffix(".damaged").read_text() == "half a run"
    assert caplog.text.count("damaged") >= 2


def test_a_run_from_older_numerics_warns_until_forced(caplog):
    old = make_run(config_of(*TINY), grokking_trace())
    groklab.Store()._save(replace(old, provenance={"numerics": 0}))
    assert groklab.train(*TINY).steps == 200
    assert "--force" in caplog.text
    assert groklab.train(*TINY, force=True).steps == 30


def test_a_missing_kernel_is_mentioned_once(monkeypatch, caplog):
    monkeypatch.setattr(runner, "available_kernels", tuple)
    runner._say_once_if_slow.cache_clear()
    runner._say_once_if_slow()
    runner._say_once_if_slow()
    assert caplog.text.count("slower") == 1


def test_time_left_follows_the_finished_runs():
    progress = Progress(total=9, workers=2)
    assert progress.seconds_left() is None
    progress.add_finished(make_run(config_of(), grokking_trace()))
    assert progress.seconds_left() == 4
