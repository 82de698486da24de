"""A run's record in MLflow."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from project import terminal
from project.errors import UserError
from project.runs import tracking_uri
from project.runs.config import TrackingSettings

# Without this tag MLflow's UI may open the experiment on its pages for LLM traces, which show no runs.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class Tracker:
    """Writes to one MLflow run. Made with no client, it writes nothing.

    Once a run has started, a failing store costs a warning and never the run, whose folder has everything.
    """

    def __init__(self, client: MlflowClient | None = None, run_id: str | None = None) -> None:
        self._client, self.run_id = client, run_id

    @classmethod
    def start(cls, settings: TrackingSettings, name: str, tags: Mapping[str, str]) -> "Tracker":
        uri = tracking_uri.resolve(settings.uri)
        try:
            client, experiment = _connect(uri, settings.experiment)
            return cls(client, client.create_run(experiment, tags=dict(tags), run_name=name).info.run_id)
        except UserError:
            raise
        except Exception as error:  # stores fail in the ways of SQLAlchemy, requests and the file system
            raise UserError(
                f"MLflow at {tracking_uri.without_secrets(uri)} can't take the run ({_cause(error)}). Check "
                "tracking.uri, and give credentials in MLFLOW_TRACKING_TOKEN or MLFLOW_TRACKING_PASSWORD."
            ) from error

    def params(self, values: Mapping[str, Any]) -> None:
        params = [Param(key, str(value)) for key, value in values.items()]
        self._send(lambda client, run: client.log_batch(run, params=params))

    def tags(self, values: Mapping[str, str]) -> None:
        tags = [RunTag(key, value) for key, value in values.items()]
        self._send(lambda client, run: client.log_batch(run, tags=tags))

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, step) for key, value in values.items() if math.isfinite(value)]
        self._send(lambda client, run: client.log_batch(run, metrics=metrics))

    def artifact(self, path: Path, under: str = "") -> None:
        if path.is_dir():
            self._send(lambda client, run: client.log_artifacts(run, str(path), Path(under, path.name).as_posix()))
        else:
            self._send(lambda client, run: client.log_artifact(run, str(path), under or None))

    def end(self, status: str) -> None:
        self._send(lambda client, run: client.set_terminated(run, status))

    def _send(self, call: Callable[[MlflowClient, str], object]) -> None:
        if self._client and self.run_id:
            try:
                call(self._client, self.run_id)
            except Exception as error:
                self._client = None
                terminal.warn(f"MLflow stopped taking this run ({_cause(error)}). The run goes on, in its folder.")


def _connect(uri: str, name: str) -> tuple[MlflowClient, str]:
    """Jobs that start together would race to create a new database's tables and the experiment."""
    database = tracking_uri.sqlite_file(uri)
    if database:
        database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")) if database else nullcontext():
        client = MlflowClient(uri)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            artifacts = (database.parent / "mlartifacts").as_uri() if database else None
            try:
                return client, client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
            except MlflowException:
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
    if experiment.lifecycle_stage != "active":
        raise UserError(f'The MLflow experiment "{name}" was deleted. Restore it, or set another tracking.experiment.')
    return client, experiment.experiment_id


def _cause(error: Exception) -> str:
    return tracking_uri.without_secrets((str(error).strip() or type(error).__name__).splitlines()[0])[:300]
