"""Runs one PBT sweep with each callback, and compares points kept, memory and time in hooks.

    python -m benchmarks.ray_callbacks --trials 100 none syncd-wandb syncd-mlflow
    python -m benchmarks.ray_callbacks --trials 4 stock-wandb stock-mlflow syncd-wandb

W&B is the stand-in of the tests, and MLflow a real server on SQLite. Neither server's memory is
counted. Each sweep has a fresh process and a fresh Ray.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401 - turns telemetry off
from tests.support.ray import REPOSITORY, running_ray
from tests.support.trackers import MlflowProject, WandbProject
from tests.support.waiting import free_port, installed, running_server

CHOICES = ("none", "stock-wandb", "stock-mlflow", "syncd-wandb", "syncd-mlflow")
ONCE = ("setup", "on_experiment_end")


def sample_memory(driver):
    """Taken from outside, to leave the GIL alone. PSS counts a shared page once, RSS each time."""
    family = [driver, *driver.children(recursive=True)]
    sizes, ours = {}, []
    for process in family:
        with contextlib.suppress(psutil.Error):
            sizes[process] = process.memory_full_info()
            if "syncd.daemon.child" in process.cmdline():
                ours += [process, *process.children(recursive=True)]
    of_syncd = [sizes[process] for process in ours if process in sizes]
    return {
        "all PSS MB": sum(size.pss for size in sizes.values()) / 1e6,
        "driver RSS MB": sizes[driver].rss / 1e6,
        "syncd PSS MB": sum(size.pss for size in of_syncd) / 1e6,
        "syncd RSS MB": sum(size.rss for size in of_syncd) / 1e6,
        "processes": len(family),
        "load": os.getloadavg()[0],
    }


def make_callback(choice, project, directory):
    from ray import tune

    if choice == "stock-wandb":
        from ray.air.integrations.wandb import WandbLoggerCallback

        return WandbLoggerCallback(project.name, entity="tester")
    if choice == "stock-mlflow":
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        # Without the last argument, the first exploit ends the sweep.
        return MLflowLoggerCallback(
            project.server, experiment_name=project.name, log_params_on_trial_end=True
        )
    if project:
        from syncd_ray import SyncdCallback

        return SyncdCallback(directory / "store", project.url, state=directory / "state")
    return tune.Callback()


def timed(callback, wall, cpu):
    """A callback that passes each hook on, and notes the seconds that it took."""
    from ray import tune

    def passing_on(name):
        def hook(self, **arguments):
            started, used = time.perf_counter(), time.thread_time()
            getattr(callback, name)(**arguments)
            cpu.setdefault(name, []).append(time.thread_time() - used)
            wall.setdefault(name, []).append(time.perf_counter() - started)

        return hook

    names = [name for name in dir(tune.Callback) if name.startswith("on_") or name == "setup"]
    return type("Timed", (tune.Callback,), {name: passing_on(name) for name in names})()


def sweep(choice, project, trials, iterations):
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    from tests.plugins.ray.trainables import Counter

    wall, cpu = {}, {}
    with tempfile.TemporaryDirectory() as name, running_ray():
        directory = Path(name)
        scheduler = PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=5,
            hyperparam_mutations={"rate": tune.uniform(0, 1)},
        )
        tuner = tune.Tuner(
            Counter,
            tune_config=tune.TuneConfig(
                metric="score", mode="max", scheduler=scheduler, num_samples=trials,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="sweep", storage_path=name, stop={"training_iteration": iterations}, verbose=0,
                callbacks=[timed(make_callback(choice, project, directory), wall, cpu)],
            ),
        )  # fmt: skip
        started = time.monotonic()
        tuner.fit()
        duration = time.monotonic() - started
        logs = directory.glob("sweep/*/result.json")
        in_rays_files = sum(len(log.read_text().splitlines()) for log in logs)
    return {
        "reported": len(wall["on_trial_result"]),
        "kept": points_in(project) if project else in_rays_files,
        "result p50, p99 ms": median_and_p99(wall["on_trial_result"]),
        "result CPU p50, p99 ms": median_and_p99(cpu["on_trial_result"]),
        "in hooks s": round(sum(sum(wall[name]) for name in wall.keys() - ONCE), 1),
        "in hooks CPU s": round(sum(sum(cpu[name]) for name in cpu.keys() - ONCE), 1),
        "in setup s": round(sum(wall["setup"]), 1),
        "at the end s": round(sum(wall["on_experiment_end"]), 1),
        "sweep s": round(duration),
    }


def median_and_p99(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return round(cuts[49] * 1000, 2), round(cuts[98] * 1000, 2)


def points_in(project):
    if project.kind == "wandb":
        return sum(len(run.series("score")) for run in project.runs())
    from mlflow import MlflowClient

    client = MlflowClient(project.server)
    runs = client.search_runs([client.get_experiment_by_name(project.name).experiment_id])
    return sum(len(client.get_metric_history(run.info.run_id, "score")) for run in runs)


@contextlib.contextmanager
def project_for(choice):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as home:
        if choice.endswith("wandb"):
            os.environ.update(WANDB_BASE_URL=address, WANDB_API_KEY="0123456789" * 4)
            command = [sys.executable, REPOSITORY / "tests/support/wandb_standin.py"]
            project = WandbProject(address)
        elif choice.endswith("mlflow"):
            command = [installed("mlflow"), "server", "--host", "127.0.0.1", "--workers", "1"]
            command += ["--backend-store-uri", f"sqlite:///{home}/mlflow.db"]
            project = MlflowProject(address)
        else:
            yield None
            return
        with running_server([*command, "--port", str(port)], port, f"{home}/log", cwd=home):
            project.runs()  # MLflow makes its tables at the first request
            yield project


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("callbacks", nargs="+", choices=CHOICES)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--iterations", type=int, default=10)
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    for choice in arguments.callbacks:
        with project_for(choice) as project, ProcessPoolExecutor(1, spawn) as pool:
            driver, samples = psutil.Process(pool.submit(os.getpid).result()), []
            work = pool.submit(sweep, choice, project, arguments.trials, arguments.iterations)
            while not wait([work], timeout=2).done:
                samples.append(sample_memory(driver))
            peaks = {f"peak {name}": round(max(s[name] for s in samples)) for name in samples[0]}
            print(json.dumps({"callback": choice, **work.result(), **peaks}), flush=True)


if __name__ == "__main__":
    main()
