"""At every stop of every trace, a new node gets finished saves or nothing."""

import pytest

from tests.frameworks.replay import failures, replay
from tests.frameworks.trace import trace_names


@pytest.mark.slow
@pytest.mark.parametrize("name", trace_names())
def test_no_stop_gives_a_new_node_a_partial_save(name):
    stops = replay(name)
    if failing := sum(bool(stop.faults) for stop in stops):
        heading = f"{failing} of {len(stops)} stops of {name}.trace fail"
        pytest.fail("\n".join([heading, *failures(stops)]), pytrace=False)
