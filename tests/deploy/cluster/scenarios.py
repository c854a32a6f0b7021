"""The chart on a real node, with the commands of docs/deployment.md. tests/cluster runs these."""

import json
import time
from pathlib import Path

import pytest
from containers import poll
from harness import ROOT
from kubernetes_node import started_node
from stock import documented, output

HERE = Path(__file__).parent
ADDRESS = "feed-shardfeed.data.svc:7461"
DEPLOYMENT = "deployment/feed-shardfeed"
APP = {"name": "app", "configMap": {"name": "app"}}


def dataset(name, factory="Noisy", workers=2):
    source = f"python:/app/pod_dataset.py:{factory}"
    table = f'source = "{source}"\nargs = {{ length = 2000 }}\nworkers = {workers}\n'
    return f"[datasets.{name}]\n{table}"


def client(name, datasets):
    table = f'token_file = "/etc/shardfeed/clients/{name}"\ndatasets = {json.dumps(datasets)}\n'
    return f"[clients.{name}]\n{table}"


class Release:
    """The release `feed` in the namespace `data`, and the folder in which its operator works."""

    def __init__(self, node, folder):
        self.node, self._folder = node, folder
        (folder / "docker").symlink_to(ROOT / "docker")

    def shell(self, script):
        return output(self.node.run("bash", "-ec", script, cwd=self._folder))

    def kubectl(self, *arguments, **options):
        return output(self.node.run("kubectl", "--namespace=data", *arguments, **options))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def upgrade(self, config, **values):
        values = {
            "image": self.node.image,
            "token": {"secret": "feed-token"},
            "tls": {"secret": "feed-tls"},
            "resources": {"requests": {"cpu": "50m"}, "limits": {"cpu": 1, "memory": "512Mi"}},
            "volumes": [APP],
            "volumeMounts": [{"name": "app", "mountPath": "/app"}],
            **values,
        }
        (self._folder / "values.yaml").write_text(json.dumps(values))
        (self._folder / "shardfeed.toml").write_text(config)
        self.shell(documented("helm upgrade --install"))

    def rollout(self):
        """Waits until the rollout has finished or is past its deadline."""
        status = "rollout", "status", DEPLOYMENT, "--timeout=6m"
        return self.node.run("kubectl", "--namespace=data", *status)

    def deploy(self, config, **values):
        """Returns the pods, once they have replaced all others."""
        self.upgrade(config, **values)
        output(self.rollout())
        count = self.get(DEPLOYMENT)["spec"]["replicas"]
        poll(lambda: len(self.pods()) == count, "the old pods to go")
        return self.pods()

    def pods(self):
        """The state of each replica, by its name."""
        pods = self.get("pods", "--selector=app.kubernetes.io/instance=feed")["items"]
        return {pod["metadata"]["name"]: state(pod) for pod in pods}


def state(pod):
    [container] = pod["status"].get("containerStatuses", [{}])
    if "deletionTimestamp" in pod["metadata"]:
        return "terminating"
    if container.get("restartCount"):
        return "restarted"
    return "ready" if container.get("ready") else "not ready"


class Trainer:
    """A pod that runs pod_trainer.py. Its first pass, in which nothing changes, is the standard."""

    def __init__(self, release, dataset, secret="feed-token", key="token"):
        self._release, self._name = release, f"trainer-{dataset}"
        volumes = [
            APP,
            {"name": "token", "secret": {"secretName": secret}},
            {"name": "tls", "secret": {"secretName": "feed-tls"}},
        ]
        container = {
            "name": "trainer",
            "image": release.node.image,
            "command": ["python3", "/app/pod_trainer.py", ADDRESS, dataset],
            "env": [
                {"name": "SHARDFEED_TOKEN_FILE", "value": f"/token/{key}"},
                {"name": "SHARDFEED_TLS_CA", "value": "/tls/tls.crt"},
            ],
            "volumeMounts": [{"name": v["name"], "mountPath": f"/{v['name']}"} for v in volumes],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "runAsNonRoot": True,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
        spec = {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}
        spec["terminationGracePeriodSeconds"] = 1
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self._name}, "spec": spec}
        release.kubectl("create", "--filename=-", input=json.dumps(pod))
        poll(lambda: self._phase() != "Pending", f"{self._name} to start")
        poll(self._passes, f"the first pass of {self._name}", timeout=180)

    def _phase(self):
        return self._release.get("pod", self._name)["status"]["phase"]

    def _passes(self):
        phase, log = self._phase(), self._release.kubectl("logs", self._name)
        assert phase == "Running", log
        return [json.loads(line) for line in log.splitlines() if line.startswith("{")]

    def assert_undisturbed(self):
        """Waits for the pass under way and a whole further one, and judges all after the first."""
        count = len(self._passes()) + 2
        poll(lambda: len(self._passes()) >= count, f"two passes of {self._name}", timeout=180)
        first, *later = self._passes()
        wait = max(one["longest_wait"] for one in later)
        checksums = {one["checksum"] for one in later}
        print(f"\n{self._name}: {len(later)} passes, {checksums}, longest wait {wait:.2f} s")
        assert checksums == {first["checksum"]}
        assert wait <= 2

    def exec(self, *command):
        return self._release.node.run("kubectl", "-n", "data", "exec", self._name, "--", *command)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with started_node(tmp_path_factory.mktemp("node")) as node:
        release = Release(node, tmp_path_factory.mktemp("operator"))
        release.shell(documented("openssl rand -hex 32 > token"))
        release.kubectl("label", "namespace/data", "pod-security.kubernetes.io/enforce=restricted")
        files = [f"--from-file={path}" for path in HERE.glob("pod_*.py")]
        release.kubectl("create", "configmap", "app", *files)
        yield release


@pytest.fixture
def release(prepared, request):
    failures = request.session.testsfailed
    yield prepared
    if request.session.testsfailed > failures:
        print(prepared.kubectl("get", "events"))
        for pod in prepared.kubectl("get", "pods", "--output=name").split():
            log = prepared.node.run("kubectl", "--namespace=data", "logs", "--tail=40", pod)
            print(f"== {pod}\n{log.stdout}{log.stderr}")
    prepared.shell("helm uninstall feed --namespace=data --ignore-not-found --cascade=foreground")
    prepared.kubectl("delete", "pods", "--all")
    poll(lambda: not prepared.get("deployments,pods")["items"], "the release to go")


def test_a_good_rollout_keeps_the_checksum_and_the_trainer_hardly_waits(release):
    old = release.deploy(dataset("train"))
    trainer = Trainer(release, "train")
    start = time.monotonic()
    new = release.deploy(dataset("train", workers=3))
    print(f"\nthe rollout took {time.monotonic() - start:.0f} s")
    assert new.keys().isdisjoint(old) and [*new.values()] == ["ready", "ready"]
    trainer.assert_undisturbed()


def test_a_rollout_with_a_typo_in_one_dataset_stops_and_its_trainer_goes_on(release):
    old = release.deploy(dataset("train") + dataset("val"))
    trainer = Trainer(release, "val")
    # It only decides how soon Kubernetes reports a rollout that is stuck.
    deadline = {"spec": {"progressDeadlineSeconds": 60}}
    release.kubectl("patch", DEPLOYMENT, "--patch", json.dumps(deadline))

    release.upgrade(dataset("train") + dataset("val", factory="Nosiy"))
    assert "exceeded its progress deadline" in release.rollout().stderr
    pods = release.pods()
    [new] = pods.keys() - old.keys()
    assert pods == {**old, new: "not ready"}
    assert "Nosiy" in release.kubectl("logs", new)

    release.shell(documented("helm rollback"))
    poll(lambda: release.pods() == old, "the new pod to go")
    trainer.assert_undisturbed()


def test_a_reload_adds_a_dataset_and_a_client_while_another_is_being_read(release):
    release.shell(documented("openssl rand -hex 32 > vision"))
    values = {"reload": True, "token": {"secret": ""}, "clients": {"secret": "feed-clients"}}
    config = dataset("train") + client("vision", ["train"])
    pods = release.deploy(config, **values)
    trainer = Trainer(release, "train", "feed-clients", "vision")

    release.upgrade(config + dataset("added") + client("speech", ["added"]), **values)
    start = time.monotonic()
    assert release.shell(documented("docker/reload")).count(" is reloading") == 2
    print(f"\ndocker/reload took {time.monotonic() - start:.0f} s")
    for pod in pods:
        health = "exec", pod, "--", "python3", "-c", PRINT_METRICS
        ready = 'shardfeed_dataset_ready{dataset="added"} 1'
        poll(lambda health=health, ready=ready: ready in release.kubectl(*health), "the dataset")
    Trainer(release, "added", "feed-clients", "speech").assert_undisturbed()
    trainer.assert_undisturbed()
    assert release.pods() == pods

    output(trainer.exec("shardfeed", "read", ADDRESS, "train"))
    assert trainer.exec("shardfeed", "read", ADDRESS, "added").returncode == 1


PRINT_METRICS = """
from urllib.request import urlopen
print(urlopen("http://127.0.0.1:7462/metrics").read().decode())
"""


def test_turning_autoscaling_on_keeps_the_pods(release):
    pods = release.deploy(dataset("train"), replicas=3)
    # The second upgrade finds the autoscaler there already.
    for _ in range(2):
        release.upgrade(dataset("train"), autoscaling={"enabled": True})
        seen = "--for=jsonpath={.status.currentReplicas}"
        release.kubectl("wait", seen, "--timeout=2m", "hpa/feed-shardfeed")
        assert release.get(DEPLOYMENT)["spec"]["replicas"] == 3
        assert release.pods() == pods


def test_a_pod_can_write_to_its_home_whatever_its_user(release):
    user = {"runAsUser": 1234}
    release.upgrade(dataset("train"), replicas=1, podSecurityContext=user)
    poll(lambda: [*release.pods().values()] == ["ready"], "a ready pod")
    written = release.kubectl(
        "exec", DEPLOYMENT, "--", "sh", "-ec", "mkdir ~/made; stat -c %u ~/made"
    )
    assert written == "1234\n"
