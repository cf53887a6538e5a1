import base64
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncd.errors import MissingExtraError, TrackerError, UsageError
from syncd.metrics import TrackerUrl, check_tracker, run_key, trainer_environment
from syncd_mlflow import MlflowTracker
from syncd_mlflow.names import distinct_name, legal_name
from tests.support.nodes import EXPERIMENT, keep_lines, write_rows
from tests.support.proxy import FaultProxy
from tests.support.waiting import wait_for


class Intercepting(FaultProxy):
    """Lets a test answer a request by itself; None passes it on."""

    def __init__(self, upstream, intercept):
        super().__init__(upstream)
        self.intercept = intercept

    def forward(self, method, path, headers, body):
        return self.intercept(path, headers, body) or super().forward(method, path, headers, body)


def refusal(code, message):
    return 400, [], json.dumps({"error_code": code, "message": message}).encode()


@pytest.mark.slow
@given(st.lists(st.text("ab/._ @:é²\n", max_size=6) | st.text(min_size=245), unique=True))
def test_any_names_become_distinct_legal_ones(names):
    from mlflow.utils.validation import _validate_metric_name

    for prefix in ("", "syncd.param."):
        legal = [legal_name(name, prefix) for name in names]
        assert len(set(legal)) == len(names)
        for name in legal:
            _validate_metric_name(name)
            assert len(name) <= 250


def test_legal_names_stay_and_others_stay_readable():
    assert legal_name("eval/top-1 acc.") == "eval/top-1 acc."
    assert legal_name("acc@1").startswith("acc_at_1-")
    assert legal_name("system/syncd/row") != "system/syncd/row"


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("syncd_mlflow.tracker.find_spec", lambda name: None)
    with pytest.raises(MissingExtraError, match=r"syncd\[mlflow\]"):
        MlflowTracker(TrackerUrl("mlflow", "name", {"uri": "sqlite:///m.db"}), tmp_path)


def test_an_arn_needs_sagemakers_plugin(monkeypatch, tmp_path):
    monkeypatch.setattr("syncd_mlflow.tracker.find_spec", lambda n: "sagemaker" not in n or None)
    arn = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/lab"
    with pytest.raises(UsageError, match="pip install sagemaker-mlflow"):
        MlflowTracker(TrackerUrl("mlflow", "name", {"uri": arn}), tmp_path)


@pytest.mark.slow
class TestOnAServer:
    def test_wide_rows_and_large_configs_stay_within_the_limits(self, mlflow_project, node, log):
        config = {f"p{index}": "x" * index * 60 for index in range(120)}
        log.with_name("config.json").write_text(json.dumps(config))
        points = write_rows(log, [0], **{f"m{index}": index for index in range(1100)})
        points += write_rows(log, range(1, 700))
        with node(mlflow_project.url) as first:
            assert first.sync()
        experiment = mlflow_project.call(
            "GET", "experiments/get-by-name", experiment_name=mlflow_project.name
        )["experiment"]["experiment_id"]
        (run,) = mlflow_project.call("POST", "runs/search", experiment_ids=[experiment])["runs"]
        losses = mlflow_project.call(
            "GET", "metrics/get-history", run_id=run["info"]["run_id"], metric_key="loss"
        )["metrics"]
        assert [(point["step"], point["value"]) for point in losses] == points
        assert (len(run["data"]["params"]), len(run["data"]["metrics"])) == (120, 1103)

    def test_a_lost_reply_to_the_creation_leaves_one_run(self, mlflow_project, node, log):
        points = write_rows(log, range(3))
        with FaultProxy(mlflow_project.server) as proxy:
            proxy.fail("lose reply", count=1, only=lambda request: "runs/create" in request.path)
            with node(mlflow_project.url_at(proxy.url)) as first:
                assert first.sync()
            assert proxy.fault_count == 0
        assert mlflow_project.series("loss") == points

    def test_racing_nodes_agree_on_one_run(self, mlflow_project, tmp_path):
        searched = threading.Barrier(3)

        def create_together(path, *_):
            if "runs/create" in path:
                searched.wait(60)

        with Intercepting(mlflow_project.server, create_together) as proxy:
            url = TrackerUrl("mlflow", mlflow_project.name, {"uri": proxy.url})
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(lambda _: MlflowTracker(url, tmp_path).open("key", "a"), range(3)))
            assert MlflowTracker(url, tmp_path).open("key", "a").id == mlflow_project.run().id

    def test_a_request_that_lands_after_a_takeover_doubles_nothing(self, mlflow_project, node, log):
        held, released, landed = threading.Event(), threading.Event(), threading.Event()

        def delay_rows(path, headers, body):
            if b'"loss"' in body:
                held.set()
                released.wait(120)
                reply = FaultProxy.forward(proxy, "POST", path, headers, body)
                landed.set()
                return reply
            return None

        points = write_rows(log, range(5))
        with (
            Intercepting(mlflow_project.server, delay_rows) as proxy,
            node(mlflow_project.url_at(proxy.url)) as old,
            node(mlflow_project.url, name="second") as new,
        ):
            old.scan()
            wait_for(held.is_set)
            points += write_rows(log, range(5, 8))
            assert new.sync()
            released.set()
            wait_for(landed.is_set)
        assert mlflow_project.series("loss") == points

    def test_a_row_that_the_server_refuses_blocks_no_other(self, mlflow_project, node, log):
        def refuse(path, headers, body):
            reply = b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "no poison"}'
            return (400, [], reply) if b'"value": 5.5' in body else None

        points = write_rows(log, range(5))
        write_rows(log, [5])
        points += write_rows(log, range(6, 9))
        with (
            Intercepting(mlflow_project.server, refuse) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert not first.sync()
            assert "refused 1 row, last at step 5" in first.problems()[0]
        assert mlflow_project.series("loss") == points

    @pytest.mark.parametrize("code", ["INVALID_PARAMETER_VALUE", "BAD_REQUEST"])
    def test_what_is_refused_holds_up_nothing_and_is_offered_at_each_start(
        self, mlflow_project, node, log, code
    ):
        def refuse(path, headers, body):
            is_refused = b"poison" in body and b"syncd.incomplete" not in body
            return refusal(code, "not that") if is_refused else None

        def start(name):
            with node(mlflow_project.url_at(proxy.url), name=name) as each:
                each.note_checkpoint("a", "poison", "syncd://a/poison::store", None)
                each.announce("a", "finished")
                assert each.sync() == (not each.problems())
                assert all(each.run_status().error in problem for problem in each.problems())
                return each.problems()

        log.with_name("config.json").write_text('{"lr": 1, "tags": ["poison"]}')
        points = write_rows(log, range(5), poison=1)
        with Intercepting(mlflow_project.server, refuse) as proxy:
            for name in ("first", "first", "second"):
                (problem,) = start(name)
                assert problem.endswith(
                    f"param 'tags' and 3 more: MLflow answered {code}: not that"
                )
                run = mlflow_project.run()
                assert (run.series("loss"), run.config["lr"], run.state) == (
                    points,
                    "1",
                    "finished",
                )
            proxy.intercept = lambda *_: None
            assert start("second") == start("second") == []
        run = mlflow_project.run()
        assert [(row["step"], row["loss"], row["poison"]) for row in run.rows] == [
            (*point, 1) for point in points
        ]
        assert run.checkpoints == ["syncd://a/poison::store"]
        assert {"key": "poison", "value": "true"} in run.raw["data"]["tags"]

    def test_only_the_refused_value_is_offered_again(self, mlflow_project, node, log):
        def refuse(path, headers, body):
            return refusal("INVALID_PARAMETER_VALUE", "too odd") if b'"NaN"' in body else None

        for step, spread in enumerate([1, math.nan, 3]):
            write_rows(log, [step], spread=spread)
        sent, kept = [], log.read_text()
        with Intercepting(mlflow_project.server, refuse) as proxy:
            url = mlflow_project.url_at(proxy.url)
            with node(url) as first:
                assert not first.sync()
            proxy.intercept = lambda path, headers, body: sent.append(body)
            keep_lines(log, 1)
            with node(url, name="without the row") as second:
                assert not second.sync()
                assert "values of the metric 'spread'" in second.problems()[0]
            log.write_text(kept)
            with node(url, name="third") as third:
                assert third.sync()
        assert str(mlflow_project.series("spread")) == "[(0, 1.0), (1, nan), (2, 3.0)]"
        assert b"".join(sent).count(b'"timestamp"') == 1

    @pytest.mark.parametrize("artifacts", ["taken", "hanging"])
    def test_params_past_a_quota_go_to_an_artifact(
        self, mlflow_project, node, log, monkeypatch, artifacts
    ):
        def limit(path, headers, body):
            if "mlflow-artifacts" in path and not takes_artifacts:
                ended.wait(60)
                return refusal("PERMISSION_DENIED", "read-only")
            if "log-batch" in path and (params := json.loads(body)["params"]):
                if len(taken) + len(params) > 30:
                    return refusal("INVALID_PARAMETER_VALUE", "at most 30")
                taken.extend(params)
            return None

        ended, takes_artifacts = threading.Event(), artifacts == "taken"
        if not takes_artifacts:
            monkeypatch.setattr("syncd_mlflow.config_artifact._UPLOAD_SECONDS", 0.2)
        taken, config = [], {f"p{index:03}": index for index in range(300)}
        log.with_name("config.json").write_text(json.dumps(config))
        points = write_rows(log, range(3))
        with (
            Intercepting(mlflow_project.server, limit) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert first.sync() == takes_artifacts
            assert takes_artifacts or "the param 'p030' and 269 more" in first.problems()[0]
            assert len(proxy.requests) < 150
            ended.set()
        run = mlflow_project.run()
        assert (run.series("loss"), len(run.config)) == (points, 30)
        if takes_artifacts:
            assert json.loads(mlflow_project.artifact(run, "syncd/config.json")) == config

    def test_tags_are_bounded(self, mlflow_project, node, log, monkeypatch):
        monkeypatch.setattr("syncd_mlflow.run._MOST_TAGS_OF_A_KIND", 2)
        write_rows(log, range(3))
        with node(mlflow_project.url) as first:
            for value in range(4):
                config = dict.fromkeys("abcd", value)
                log.with_name("config.json").write_text(json.dumps(config))
                first.note_checkpoint("a", f"step-{value}", f"syncd://a/step-{value}::s", value)
                assert first.sync()
        run = mlflow_project.run()
        assert run.checkpoints == ["syncd://a/step-0::s", "syncd://a/step-1::s"]
        assert {"key": "syncd.checkpoint", "value": "syncd://a/step-3::s"} in run.raw["data"][
            "tags"
        ]
        assert run.config == {"a": "3", "b": "3", "c": "0", "d": "0"}
        assert json.loads(mlflow_project.artifact(run, "syncd/config.json")) == config

    @pytest.mark.parametrize(
        ("key", "code"), [("Loss", "BAD_REQUEST"), ("loss/aux", "INTERNAL_ERROR")]
    )
    def test_a_key_that_collides_gets_one_other_name(self, mlflow_project, node, log, key, code):
        def refuse(path, headers, body):
            return refusal(code, "taken") if f'"{key}"'.encode() in body else None

        log.with_name("config.json").write_text(json.dumps({"loss": "l2", key: "l1"}))
        points = write_rows(log, range(3), **{key: 7})
        with (
            Intercepting(mlflow_project.server, refuse) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert first.sync()
            assert first.problems() == []
        points += write_rows(log, [3], **{key: 7})
        with node(mlflow_project.url, name="second") as second:
            assert second.sync()
        run, other = mlflow_project.run(), distinct_name(key)
        assert (run.series("loss"), run.series(other)) == (points, [(n, 7) for n in range(4)])
        assert run.config == {"loss": "l2", other: "l1"}

    def test_a_fault_of_the_server_sets_no_value_aside(self, mlflow_project, node, log):
        failures = []

        def fail(path, headers, body):
            if b'"accuracy"' in body and "log-batch" in path and len(failures) < 8:
                failures.append(body)
                return refusal("INTERNAL_ERROR", "the disk is busy")
            return None

        write_rows(log, range(3), accuracy=7)
        with (
            Intercepting(mlflow_project.server, fail) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert first.sync()
            assert first.problems() == []
        assert mlflow_project.series("accuracy") == [(step, 7) for step in range(3)]

    def test_a_failing_database_costs_no_key(self, mlflow_project, node, log):
        failures = []

        def fail(path, headers, body):
            if "log-batch" in path and (failures or b"Loss" in body) and len(failures) < 3:
                failures.append(body)
                return refusal("BAD_REQUEST", "database is locked")
            return None

        points = write_rows(log, range(3), Loss=7, **{"loss/aux": 8})
        with (
            Intercepting(mlflow_project.server, fail) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert first.sync()
            assert first.problems() == []
        run = mlflow_project.run()
        assert run.series("loss") == points
        assert [(row["Loss"], row["loss/aux"]) for row in run.rows] == [(7, 8)] * 3

    @pytest.mark.parametrize(
        ("status", "body", "told"),
        [
            (403, b"Invalid Host header - possible DNS rebinding", "rebinding.*--allowed-hosts"),
            (502, b"<h1>no healthy upstream</h1>", "502: no healthy upstream"),
        ],
    )
    def test_an_error_gives_the_servers_cause(self, mlflow_project, status, body, told):
        with (
            Intercepting(mlflow_project.server, lambda *_: (status, [], body)) as proxy,
            pytest.raises(TrackerError, match=told),
        ):
            check_tracker(mlflow_project.url_at(proxy.url))

    def test_a_pause_that_the_server_asks_for_is_kept(self, mlflow_project, node, log):
        asked = []

        def limit(*_):
            asked.append(time.monotonic())
            return (429, [("Retry-After", "1")], b"") if len(asked) == 1 else None

        write_rows(log, range(3))
        with (
            Intercepting(mlflow_project.server, limit) as proxy,
            node(mlflow_project.url_at(proxy.url)) as first,
        ):
            assert first.sync()
        assert asked[1] - asked[0] >= 1

    def test_a_request_that_hangs_is_given_up(self, mlflow_project, node, log, monkeypatch):
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        points = write_rows(log, range(3))
        with FaultProxy(mlflow_project.server) as proxy:
            proxy.fail("hang", count=1)
            with node(mlflow_project.url_at(proxy.url)) as first:
                first.scan()
                wait_for(lambda: "timed out" in str(first.problems()))
                monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
                assert first.sync()
        assert mlflow_project.series("loss") == points

    def test_equal_rows_of_one_second_stay_apart(self, mlflow_project, node, log):
        points = write_rows(log, [1, 2, 1, 2], timestamp=1_700_000_000)
        with node(f"{mlflow_project.url}&tag.team=vision") as first:
            assert first.sync()
        assert mlflow_project.series("loss") == points
        assert {"key": "team", "value": "vision"} in mlflow_project.run().raw["data"]["tags"]

    def test_a_deleted_experiment_is_named_with_its_remedy(self, mlflow_project):
        created = mlflow_project.call("POST", "experiments/create", name=mlflow_project.name)
        mlflow_project.call("POST", "experiments/delete", **created)
        with pytest.raises(TrackerError, match="mlflow experiments restore"):
            check_tracker(mlflow_project.url)

    @pytest.mark.parametrize(
        ("variables", "header"),
        [
            ({"TOKEN": "secret"}, "Bearer secret"),
            ({"USERNAME": "me", "PASSWORD": "pw"}, f"Basic {base64.b64encode(b'me:pw').decode()}"),
        ],
    )
    def test_the_usual_variables_authenticate(self, mlflow_project, monkeypatch, variables, header):
        for name, value in variables.items():
            monkeypatch.setenv(f"MLFLOW_TRACKING_{name}", value)
        seen = []
        with Intercepting(mlflow_project.server, lambda _, headers, __: seen.append(headers)) as at:
            check_tracker(mlflow_project.url_at(at.url))
        assert seen[0]["Authorization"] == header


@pytest.mark.slow
def test_a_database_needs_no_server(node, log, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(log.parents[1])
    uri, points = f"sqlite:///{tmp_path}/mlflow.db", write_rows(log, range(5))
    with node(f"mlflow://name?uri={uri}") as first:
        assert first.sync()
    keep_lines(log, 3)
    points += write_rows(log, range(3, 6), loss=9)
    with node(f"mlflow://name?uri={uri}", name="second") as second:
        second.announce("a", "finished")
        assert second.sync()

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("name").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == points
    assert run.info.status == "FINISHED"
    assert [path.name for path in log.parents[1].iterdir()] == ["a"]


@pytest.mark.slow
def test_a_trainer_that_logs_by_itself_is_led_to_one_run(mlflow_project):
    url, key = mlflow_project.url, run_key(EXPERIMENT, "a")
    assert mlflow_project.name in check_tracker(url)
    variables = trainer_environment([url], key, "a")
    assert trainer_environment([url], key, "a") == variables
    assert variables["MLFLOW_RUN_ID"] == mlflow_project.run().id
