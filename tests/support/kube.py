"""A real Kubernetes API server on loopback. It has no nodes, so nothing that it stores runs."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from support.servers import free_ports, process, wait_for


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; `make test-cluster` installs it"
    return path


@dataclass(frozen=True)
class Kubectl:
    folder: Path
    server: subprocess.Popen

    def __call__(self, *words, stdin=None):
        # A HOME and a config of its own, so that it can never reach the user's cluster.
        return subprocess.run(
            [program("kubectl"), f"--kubeconfig={self.folder / 'kubeconfig'}", *map(str, words)],
            input=stdin,
            env={"PATH": os.environ["PATH"], "HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    def output(self, *words, stdin=None):
        """A warning fails too: that is how the server reports a workload's unsafe pod template."""
        done = self(*words, stdin=stdin)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr, done.stderr
        return done.stdout

    def install(self, crd, served_at):
        """Not `kubectl wait`, which fails on a definition that has no status yet."""
        done = self("apply", "--server-side", "--filename=-", stdin=crd)
        assert done.returncode == 0, done.stderr
        self.await_answer(served_at)

    def await_answer(self, path):
        def answers():
            assert self.server.poll() is None, (self.folder / "kube-apiserver.log").read_text()
            return self("get", f"--raw={path}").returncode == 0

        wait_for(answers)

    def dry_run(self, text):
        """The objects as the server would store them."""
        words = ("apply", "--server-side", "--dry-run=server", "--output=yaml", "--filename=-")
        answer = yaml.safe_load(self.output(*words, stdin=text))
        return answer.get("items", [answer])


def _running(folder, name, **options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return process([program(name), *flags], folder / f"{name}.log")


@contextmanager
def api_server(folder):
    token, (port, *others) = secrets.token_hex(16), free_ports(3)
    etcd, peer = (f"http://127.0.0.1:{other}" for other in others)
    key = folder / "accounts.key"
    subprocess.run([program("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    kubeconfig = {
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    with ExitStack() as stack:
        stack.enter_context(
            _running(
                folder,
                "etcd",
                data_dir=folder / "etcd",
                listen_client_urls=etcd,
                advertise_client_urls=etcd,
                listen_peer_urls=peer,
                initial_advertise_peer_urls=peer,
                initial_cluster=f"default={peer}",
                unsafe_no_fsync="true",
            )
        )
        started = stack.enter_context(
            _running(
                folder,
                "kube-apiserver",
                etcd_servers=etcd,
                bind_address="127.0.0.1",
                advertise_address="127.0.0.1",
                endpoint_reconciler_type="none",
                secure_port=port,
                cert_dir=folder,
                token_auth_file=folder / "tokens.csv",
                authorization_mode="RBAC",
                service_cluster_ip_range="10.96.0.0/24",
                service_account_issuer=server["server"],
                service_account_key_file=key,
                service_account_signing_key_file=key,
                # It wants each pod's account to exist, and no controller here makes the default.
                disable_admission_plugins="ServiceAccount",
            )
        )
        kubectl = Kubectl(folder, started)
        kubectl.await_answer("/readyz")
        yield kubectl
