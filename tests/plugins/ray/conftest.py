import logging

import pytest

from tests.support.ray import local_ray, ray_address  # noqa: F401


@pytest.fixture
def projects(mlflow_project, wandb_project):
    """Both trackers, for one sweep to send to."""
    return [mlflow_project, wandb_project]


@pytest.fixture
def rays_log(caplog):
    """Ray's logger passes nothing on to the root's handlers."""
    logger = logging.getLogger("ray.tune.syncd")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
