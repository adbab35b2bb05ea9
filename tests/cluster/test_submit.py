"""`gigamil submit` against a real head."""

import json
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
import yaml

from gigamil.distributed import job_client
from gigamil.distributed.job_client import JobClient, JobLost
from gigamil.jobs import submit as submitting
from gigamil.jobs.cli import main
from support.cohorts import feature_cohort, read_table
from support.ray_head import ray_head
from support.servers import free_ports


@pytest.fixture(scope="module")
def head():
    with ray_head() as head:
        yield head


@pytest.fixture(autouse=True)
def client_environment(head, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    for name, value in (head.environment | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def config(tmp_path):
    tree = feature_cohort(tmp_path) | {"output": "out", "train": {"epochs": 1}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    return tmp_path / "run.yaml"


@pytest.fixture
def submit(head, config, capsys, monkeypatch):
    """With `command`, the job is that shell command, which starts far sooner than a run."""

    def submit(*overrides, address=head.address, command=None):
        if command:
            monkeypatch.setattr(submitting, "entrypoint", lambda _: command)
        status = main(["submit", str(config), *overrides, "--address", address])
        return status, *capsys.readouterr()

    return submit


def ask(head, path, data=None):
    headers = {"Authorization": f"Bearer {head.environment['RAY_AUTH_TOKEN']}"}
    with urlopen(Request(f"{head.address}/api/jobs/{path}", data, headers), timeout=60) as answer:
        return json.load(answer)


@contextmanager
def relay(head):
    """Stands where `kubectl port-forward` would. While `down` is set, it drops all connections."""
    down = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            port = int(head.address.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                other = {server: self.request, self.request: server}
                while not down.is_set():
                    for end in select.select(list(other), [], [], 0.05)[0]:
                        if not (data := end.recv(2**16)):
                            return
                        other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", down
        finally:
            down.set()
            server.shutdown()


def test_a_run_goes_through_the_head_with_its_text_intact(submit, head, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_ports(1)[0]}")  # --address must win.
    name = 'it\'s "$(echo a)" `echo b` ${HOME} µ'
    status, out, err = submit(f"name={json.dumps(name)}")
    assert status == 0, out + err
    assert f"succeeded; its results are in {tmp_path / 'out'}" in err
    assert {row["model"] for row in read_table(tmp_path / "out/results/predictions.csv")} == {
        "dgr_mil"
    }
    assert name.encode() in (tmp_path / "out/mlflow.db").read_bytes()
    assert head.environment["RAY_AUTH_TOKEN"] not in out + err + json.dumps(ask(head, ""))


def test_bad_input_on_the_cluster_gives_2(submit):
    status, out, err = submit("task.label=diagnosis")
    assert status == 2
    assert "diagnosis" in out.splitlines()[-1]
    assert "failed on bad input" in err


@pytest.mark.parametrize(
    ("command", "verdict"),
    [("kill -9 $$", "failed (exit status -9)"), ("exit 127", "the head has no `gigamil`")],
)
def test_other_failures_give_1(submit, command, verdict):
    status, _, err = submit(command=command)
    assert status == 1
    assert verdict in err


@pytest.mark.parametrize(
    ("token", "message"),
    [("0" * 64, "the token is wrong"), ("", "the server wants a token"), ("a\nb", "not a token")],
)
def test_a_bad_token_is_one_line_and_no_job(submit, head, monkeypatch, token, message):
    jobs = len(ask(head, ""))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    status, _, err = submit()
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
    assert len(ask(head, "")) == jobs


def test_the_token_may_be_in_a_file(submit, head, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    assert submit()[::2] == (
        2,
        "gigamil: RAY_AUTH_TOKEN_PATH: No such file or directory; name a file\n",
    )
    (tmp_path / "token").write_text(head.environment["RAY_AUTH_TOKEN"] + "\n")
    assert submit(command="true")[0] == 0


def test_an_address_with_no_job_server_is_one_line(submit, head):
    for address in (f"127.0.0.1:{free_ports(1)[0]}", f"{head.address}/elsewhere"):
        status, _, err = submit(address=address)
        assert (status, err.count("\n")) == (2, 1)
        assert "no Ray job server answers there" in err


def test_the_log_is_shown_once_across_a_dropped_connection(head, tmp_path):
    shown, warnings = [], []
    with relay(head) as (address, down):

        def show(text):
            shown.append(text)
            # The job waits for the drop, so the log came while it ran.
            if "µ first\n" in text:
                down.set()

        def warn(message):
            warnings.append(message)
            (tmp_path / "dropped").touch()
            down.clear()

        command = f"echo µ first; until [ -e {tmp_path}/dropped ]; do sleep 0.1; done; seq 500"
        client = JobClient(address)
        client.submit("dropped", command, "title")
        assert client.follow("dropped", show, warn).status == "SUCCEEDED"
    assert len(warnings) == 1
    assert "".join(shown) == ask(head, "dropped/logs")["logs"]
    assert "".join(shown).endswith("499\n500\n")


def test_a_job_out_of_sight_is_not_waited_for_for_ever(head, monkeypatch):
    monkeypatch.setattr(job_client, "PATIENCE_SECONDS", 1)
    with pytest.raises(JobLost, match="no longer knows it"):
        JobClient(head.address).follow("forgotten", print, print)
    with pytest.raises(JobLost, match="the server is gone"):
        JobClient(f"127.0.0.1:{free_ports(1)[0]}").follow("any", print, print)


def test_ctrl_c_leaves_the_job_running_and_says_how_to_stop_it(head, config):
    programs = Path(sys.executable).parent
    command = [
        programs / "gigamil",
        "submit",
        config,
        "train={epochs: 9999, patience: 9999}",
        "--address",
        head.address,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as cli:
        assert cli.stdout.readline()
        cli.send_signal(signal.SIGINT)
        err = cli.communicate(timeout=60)[1]
    assert cli.returncode == 130
    assert "Traceback" not in err
    stop = err.splitlines()[-1].split()
    assert ask(head, stop[-1])["status"] in ("PENDING", "RUNNING")
    subprocess.run([programs / stop[0], *stop[1:]], check=True, capture_output=True, timeout=120)
    assert JobClient(head.address).follow(stop[-1], print, print).status == "STOPPED"
