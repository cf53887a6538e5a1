import pytest

from tests.run.jobs import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
