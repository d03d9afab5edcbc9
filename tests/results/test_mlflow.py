"""The real MLflow client, on a local database and against a small server that drops connections."""

import json
import os
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.command import Run

SECRET = "s3cr3t-value"


@pytest.mark.slow
def test_a_resume_continues_the_tracked_run_and_a_fork_gets_its_own(launcher):
    def rows(query):
        with closing(sqlite3.connect(launcher.cwd / "mlflow.db")) as database:
            return database.execute(query).fetchall()

    base = ("-cd", "conf", "task=regression", "task._target_=wordy.Wordy", "log.every=1")
    base += ("trainer.duration=4steps", "tracker=mlflow", "tracker.mlflow.experiment=lines")
    base += ("+key=${oc.env:MY_API_KEY}",)
    environment = {"MY_API_KEY": SECRET, "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment["MLFLOW_TRACKING_URI"] = ""
    paused = launcher.train("trainer.stop_after=2", base=base, **environment)
    assert "warning" not in paused.result.err.lower()
    assert "Paused at step 2" in (paused.dir / "train.log").read_text()
    assert rows("select name, status from runs") == [("run/run", "KILLED")]
    uri = f"tracker.mlflow.uri=sqlite:///{launcher.cwd}/mlflow.db"
    forked = ("fork_from=run", "trainer.stop_after=3", uri)
    launcher.train(*forked, into="fork", base=base, **environment)

    run = Run(paused.dir.rename(launcher.cwd / "moved"))
    home, launcher.cwd = launcher.cwd, launcher.cwd / "conf"
    launcher("resume", run.dir, "trainer.stop_after=null", **environment)
    launcher.cwd = home

    joined = "runs join experiments e using (experiment_id) order by start_time"
    assert rows(f"select runs.name, status, e.name from {joined}") == [
        ("run/run", "FINISHED", "lines"),
        ("run/fork", "KILLED", "lines"),
    ]
    ours = "join runs using (run_uuid) where name = 'run/run'"
    losses = rows(f"select step, value from metrics {ours} and key = 'train/loss' order by step")
    assert losses == [*run.series("train/loss").items()]
    assert len(losses) == 4
    assert rows(f"select is_nan from metrics {ours} and key = 'test/top_1 ___'") == [(1,)]
    settings = dict(rows(f"select key, value from params {ours}"))
    assert (settings["log.every"], settings["key"]) == ("1", "${oc.env:MY_API_KEY}")
    (text,) = home.glob("mlruns/**/text/test/say/step-4.txt")
    assert text.read_text() == "<key> ${oc.env:MY_API_KEY}"
    assert list(home.glob("mlruns/**/images/test*weights*step*4*.png"))
    for folder, _, files in os.walk(home):
        for name in files:
            assert SECRET.encode() not in (home / folder / name).read_bytes(), name


class Unreliable(BaseHTTPRequestHandler):
    """MLflow's REST API. It is down until the run has finished, and then loses first answers."""

    def do_GET(self):
        server, endpoint = self.server, self.path.partition("?")[0].rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (server.run.dir / "model.safetensors").exists():
            return
        code, answer = self.answer(endpoint, body)
        if (kind := "upload" if self.command == "PUT" else endpoint) not in server.asked:
            server.asked.add(kind)
            return
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def answer(self, endpoint, body):
        server = self.server
        info = {"run_id": "1", "run_uuid": "1", "experiment_id": "0", "status": "RUNNING"}
        info |= {"artifact_uri": f"{server.uri}/api/2.0/mlflow-artifacts/artifacts/1"}
        run = {"info": info | {"lifecycle_stage": "active"}}
        match endpoint:
            case "get-by-name":
                return 200, {"experiment": {"experiment_id": "0", "name": "Default"}}
            case "create":
                server.statuses.append("RUNNING")
            case "update":
                server.statuses[-1] = json.loads(body)["status"]
            case "log-batch":
                batch = json.loads(body)
                entries = [*batch.get("params", []), *batch.get("metrics", [])]
                if any(entry["key"] in ("seed", "train/skipped") for entry in entries):
                    return 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "No."}
                server.entries |= {tuple(entry.values()): entry for entry in entries}
            case _ if self.command == "PUT":
                server.files.append(endpoint)
        return 200, {"run": run, "runs": [run] * len(server.statuses), "run_info": info}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Unreliable) as server:
        server.uri, server.run = f"http://127.0.0.1:{server.server_port}", Run(tmp_path / "run")
        server.asked, server.statuses, server.entries, server.files = set(), [], {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_server_that_comes_back_gets_all_that_it_accepts_and_no_faces(launcher, server):
    environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
    run = launcher.train("tracker=mlflow", f"tracker.mlflow.uri={server.uri}", **environment)

    assert json.loads(run.result.out)["status"] == "finished"
    assert server.statuses == ["FINISHED"]
    entries = server.entries.values()
    numbers = [(int(x["step"]), x["key"], x["value"]) for x in entries if "step" in x]
    expected = [(event["step"], *item) for event in run.events for item in event.items()]
    assert sorted(numbers) == sorted(x for x in expected if x[1] not in ("step", "train/skipped"))
    assert {"key": "log.every", "value": "2"} in entries
    assert "MLflow refuses the setting seed" in run.result.err
    assert "Not delivered to the tracker mlflow: numbers: 3. " in run.result.err
    assert {name.partition("%2B")[0] for name in server.files} == {"val~roc", "val~scores"}
