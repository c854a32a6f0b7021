"""The Helm chart, before helm, a real API server, and the server that it is meant to start."""

import copy
import itertools
import json
import re
import signal
import ssl
from importlib.metadata import version

import numpy as np
import pytest
import yaml
from certificates import Authority
from harness import COMMAND, ROOT, source, wait_until
from manual import PAGES
from probes import ADMIN, get
from stock import documented, output, private_network, program, run

CHART = ROOT / "docker" / "chart"
RELEASE = ("feed", CHART, "--namespace", "data")
# What YAML, Helm or a template would otherwise take for something else.
AWKWARD = ["007", "no", "1e3", "null", "a: b # c", '{{ fail "x" }}', "<no value>", " 語\t\"\\'\n"]

LEAST = {"image": "shardfeed:1", "config": '[datasets.train]\nsource = "/data"\n'}
TOKEN = {**LEAST, "token": {"secret": "feed-token"}}
VALUES = {
    "token": TOKEN,
    "insecure": {**LEAST, "insecure": True, "replicas": 0, "disruptionBudget": {"enabled": False}},
    "certificates": {**LEAST, "tls": {"secret": "feed-tls"}, "clientCa": {"secret": "trainers"}},
    "clients": {**LEAST, "clients": {"secret": "feed-clients"}, "reload": True},
    "documented": {**yaml.safe_load(documented("# values.yaml")), "config": LEAST["config"]},
    "everything": {
        **LEAST,
        "imagePullSecrets": [{"name": "registry"}],
        "token": {"secret": "123", "key": "true"},
        "clients": {"secret": "no"},
        "tls": {"secret": "1e3"},
        "clientCa": {"secret": "null", "key": "007"},
        "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": 64 << 30}},
        "disruptionBudget": {"maxUnavailable": "25%"},
        "autoscaling": {"enabled": True, "waitPercent": 20},
        "minReadySeconds": 70,
        "strategy": {"rollingUpdate": {"maxUnavailable": 1}},
        "listenHost": "[::]",
        "graceSeconds": 1_000_000,
        "env": [{"name": f"V{index}", "value": text} for index, text in enumerate(AWKWARD)],
        "envFrom": [{"secretRef": {"name": "s3"}}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
        "serviceAccountName": "default",
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"cpu": "true"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "topologySpreadConstraints": [
            {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
        ],
        "podLabels": {"team": "007", "app.kubernetes.io/name": "another"},
        "podAnnotations": {f"note{index}": text for index, text in enumerate(AWKWARD)},
        "podSecurityContext": {"runAsUser": 1_000_660_000, "supplementalGroups": [100]},
    },
}


@pytest.fixture
def helm(tmp_path):
    path = program("helm")

    def call(*arguments, values, prefix=()):
        command = [*prefix, path, *arguments, "--values", "-"]
        return run(*command, input=json.dumps(values), env={"HOME": str(tmp_path)})

    return call


@pytest.fixture
def render(helm):
    """The objects for these values, by kind."""

    def call(values):
        objects = yaml.safe_load_all(output(helm("template", *RELEASE, values=values)))
        return {one["kind"]: one for one in objects if one}

    return call


@pytest.fixture
def network():
    with private_network() as network:
        yield network


def template(objects):
    return objects["Deployment"]["spec"]["template"]


def container(objects):
    return template(objects)["spec"]["containers"][0]


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def test_helm_lint_passes(helm):
    for values in {}, VALUES["everything"]:
        output(helm("lint", "--strict", CHART, values=values))


def test_the_chart_has_the_version_of_the_server():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == version("shardfeed")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (LEAST, "anyone who can reach the pods"),
        ({**LEAST, "tls": {"secret": "feed-tls"}}, "anyone who can reach the pods"),
        ({**LEAST, "insecure": "false"}, "want boolean"),
        ({**LEAST, "clientCa": {"secret": "trainers"}}, "needs tls.secret"),
        ({**TOKEN, "tls": {"secretName": "feed-tls"}}, "'secretName' not allowed"),
        ({**TOKEN, "replicaCount": 3}, "'replicaCount' not allowed"),
        ({**TOKEN, "monitoring": {"alerts": True}}, "needs monitoring.podMonitor"),
        ({**TOKEN, "image": ""}, "set image"),
        ({**TOKEN, "config": ""}, "nothing to serve"),
    ],
)
def test_unsafe_or_mistaken_values_are_refused(helm, values, message):
    result = helm("template", *RELEASE, values=values)
    assert result.returncode and message in result.stderr


def test_values_stay_text(render):
    values = {**VALUES["everything"], "config": "\r\n".join(AWKWARD)}
    objects = render(values)
    assert objects["ConfigMap"]["data"] == {"shardfeed.toml": values["config"]}
    assert container(objects)["env"][: len(AWKWARD)] == values["env"]
    assert values["podAnnotations"].items() <= template(objects)["metadata"]["annotations"].items()


def test_another_config_replaces_the_pods_and_another_count_does_not(render):
    first = template(render(TOKEN))
    assert template(render({**TOKEN, "replicas": 9})) == first
    assert template(render({**TOKEN, "config": LEAST["config"] + "workers = 3"})) != first


def test_with_reload_another_config_leaves_the_pods(render):
    first, second = (render({**TOKEN, "reload": True, "config": text}) for text in ("# 1", "# 2"))
    assert first["Deployment"] == second["Deployment"]
    assert first["ConfigMap"] != second["ConfigMap"]


def test_no_old_pod_stops_before_trainers_can_have_found_a_new_one(render):
    spec = render({**TOKEN, "replicas": 8})["Deployment"]["spec"]
    dns_cache, lookup_interval = 30, 5
    assert spec["minReadySeconds"] > dns_cache + lookup_interval
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_a_variable_of_the_user_is_not_set_twice(render):
    """Server-side apply would refuse that."""
    env = [{"name": "SHARDFEED_REQUIRED", "value": "false"}]
    assert container(render({**TOKEN, "env": env}))["env"] == env


def test_the_chart_renders_without_the_values_that_are_new_since_0_1(render):
    """As under `helm upgrade --reuse-values`. A null removes a default."""
    new = "required", "reload", "clients", "minReadySeconds", "strategy", "monitoring"
    assert render({**TOKEN, **dict.fromkeys(new)}).keys() == render(TOKEN).keys()


def test_the_service_budget_and_autoscaler_find_the_pods(render):
    objects = render(VALUES["everything"])
    service, scaler = objects["Service"]["spec"], objects["HorizontalPodAutoscaler"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= template(objects)["metadata"]["labels"].items()
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == service["selector"]
    assert scaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    # Or each upgrade would undo the autoscaler's work.
    assert "replicas" not in objects["Deployment"]["spec"]
    [rule] = yaml.safe_load(documented("# prometheus-adapter"))["rules"]["custom"]
    assert scaler["metrics"][0]["pods"] == {
        "metric": {"name": rule["name"]["as"]},
        "target": {"type": "AverageValue", "averageValue": "200m"},
    }


class Cluster:
    """kube-apiserver and etcd. With no controllers and no node, nothing that it accepts is run."""

    def __init__(self, network, folder, spawn):
        self._network, self.kubeconfig = network, folder / "kubeconfig"
        authority = Authority(write(folder, {"tokens": "secret,tests,tests,system:masters\n"}))
        authority.issue("tls")
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(authority.pem)
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(authority.pem)}
        config = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": "secret"}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self.kubeconfig.write_text(json.dumps(config))

        etcd = [program("etcd"), "--listen-client-urls=http://127.0.0.1:2379", "--unsafe-no-fsync"]
        etcd += ["--advertise-client-urls=http://127.0.0.1:2379"]
        api = [
            *(program("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"),
            *("--token-auth-file=tokens", "--service-account-issuer=tests"),
            *("--service-account-key-file=tls.crt", "--service-account-signing-key-file=tls.key"),
        ]
        self._start(spawn, folder, etcd, lambda: network.request(2379, "/health"))
        self._start(spawn, folder, api, lambda: self.request("/readyz"))

    def _start(self, spawn, folder, command, probe):
        log = folder / f"{command[0].name}.log"
        with log.open("wb") as file:
            process = spawn([*self._network.prefix, *command], cwd=folder, env={}, stderr=file)

        def is_ready():
            assert process.poll() is None, log.read_text()[-6000:]
            return probe()[0] == 200

        wait_until(is_ready, f"{command[0].name} (see {log})", timeout=180)

    def request(self, path, method="GET", body=None):
        headers = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
        return self._network.request(6443, path, method, body, headers, self._tls)

    def refusal(self, thing, dry_run=True):
        """Asks it to create an object. Returns why it does not, or None."""
        api, kind = thing["apiVersion"], thing["kind"].lower()
        group = "/api/v1" if api == "v1" else f"/apis/{api}"
        scope = "" if kind == "namespace" else "/namespaces/data"
        query = "fieldValidation=Strict" + "&dryRun=All" * dry_run
        status, text = self.request(f"{group}{scope}/{kind}s?{query}", "POST", json.dumps(thing))
        return None if status == 201 else f"{status}: {text}"


def core(kind, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


def pod(objects):
    """Pod Security is enforced on pods, not on the Deployment that would make them."""
    made = template(objects)
    return {**core("Pod", name="replica", **made["metadata"]), "spec": made["spec"]}


# One test, since xdist would start a cluster for each.
def test_an_api_server_accepts_the_chart(helm, render, network, spawn, tmp_path):
    cluster = Cluster(network, tmp_path / "cluster", spawn)
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    for thing in (
        core("Namespace", name="data", labels=restricted),
        core("ServiceAccount", name="default"),
    ):
        assert cluster.refusal(thing, dry_run=False) is None

    rendered = {name: render(values) for name, values in VALUES.items()}
    for name, objects in rendered.items():
        for thing in *objects.values(), pod(objects):
            assert cluster.refusal(thing) is None, name

    misspelt, escalating = (copy.deepcopy(rendered["token"]) for _ in range(2))
    container(misspelt)["securityContext"]["readOnlyRootFileSystem"] = True
    assert "unknown field" in cluster.refusal(misspelt["Deployment"])
    container(escalating)["securityContext"]["allowPrivilegeEscalation"] = True
    assert "violates PodSecurity" in cluster.refusal(pod(escalating))

    # An upgrade is refused if it changes a field that cannot change.
    upgrade = ("upgrade", "--install", *RELEASE, "--kubeconfig", cluster.kubeconfig)
    for name in "token", "everything":
        notes = output(helm(*upgrade, values=VALUES[name], prefix=network.prefix))
        assert "feed-shardfeed.data.svc:7461" in notes
    scalers = cluster.request("/apis/autoscaling/v2/namespaces/data/horizontalpodautoscalers")[1]
    assert len(json.loads(scalers)["items"]) == 1

    # Helm 3 merges on the client, and Helm 4 on the server.
    for server_side in "false", "true":
        check_that_upgrades_keep_the_count(cluster, helm, network, server_side)


def check_that_upgrades_keep_the_count(cluster, helm, network, server_side):
    name = f"shardfeed-{server_side}"
    path = f"/apis/apps/v1/namespaces/data/deployments/{name}/scale"
    flags = "--namespace=data", f"--kubeconfig={cluster.kubeconfig}", f"--server-side={server_side}"

    def count_after_upgrade(**values):
        command = "upgrade", "--install", name, CHART, *flags
        output(helm(*command, values={**TOKEN, **values}, prefix=network.prefix))
        return json.loads(cluster.request(path)[1])["spec"]["replicas"]

    def scale_as_the_autoscaler_does(count):
        scale = {**json.loads(cluster.request(path)[1]), "spec": {"replicas": count}}
        scale["metadata"].pop("managedFields", None)
        assert cluster.request(f"{path}?fieldManager=scaler", "PUT", json.dumps(scale))[0] == 200

    on = {"autoscaling": {"enabled": True}}
    assert count_after_upgrade(replicas=4) == 4
    assert [count_after_upgrade(**on) for _ in range(2)] == [4, 4]
    scale_as_the_autoscaler_does(7)
    assert [count_after_upgrade(**on) for _ in range(2)] == [7, 7]


class Volumes:
    """A pod's ConfigMaps and Secrets, laid out and updated by links, as the kubelet does."""

    def __init__(self, objects, folder):
        self._objects, self._folder, self._versions = objects, folder, itertools.count()

    def update(self, secrets):
        volumes = {volume["name"]: volume for volume in template(self._objects)["spec"]["volumes"]}
        for mount in container(self._objects)["volumeMounts"]:
            assert "subPath" not in mount
            volume, config = volumes[mount["name"]], self._objects["ConfigMap"]
            if secret := volume.get("secret"):
                data = secrets[secret["secretName"]]
                items = secret.get("items", [{"key": key, "path": key} for key in data])
                self._fill(mount, {item["path"]: data[item["key"]] for item in items})
            elif volume.get("configMap") == {"name": config["metadata"]["name"]}:
                self._fill(mount, config["data"])

    def _fill(self, mount, files):
        folder = self._folder / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "..next").symlink_to(write(folder / f"..{next(self._versions)}", files))
        (folder / "..next").rename(folder / "..data")
        for name in files:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(f"..data/{name}")


@pytest.fixture
def start_pod(render, network, start_server, tmp_path):
    """Runs the container's arguments as they are, but for the folder that their paths start in."""

    def start(values, secrets, more_config=""):
        rows = tmp_path / "rows.npy"
        np.save(rows, np.zeros((24, 2)))
        config = f"[datasets.ten]\nsource = '{source('plain:ten')}'\nworkers = 1\n"
        config += f"[datasets.rows]\nsource = '{rows}'\nworkers = 1\n"
        config += more_config.replace('"/etc/', f'"{tmp_path}/root/etc/')
        objects = render({**values, "config": config})
        volumes = Volumes(objects, tmp_path / "root")
        volumes.update(secrets)
        verb, *flags = (a.replace("=/", f"={tmp_path}/root/") for a in container(objects)["args"])
        assert verb == "serve"
        env = {one["name"]: one["value"] for one in container(objects).get("env", [])}
        return objects, volumes, start_server(*flags, env=env, listen=None, prefix=network.prefix)

    return start


@pytest.mark.parametrize("name", ["token", "insecure"])
def test_the_rendered_arguments_start_a_server_that_passes_its_probes(name, start_pod, network):
    objects, _, server = start_pod(VALUES[name], {"feed-token": {"token": "the-only-token"}})
    ports = {port["name"]: port["containerPort"] for port in container(objects)["ports"]}
    assert server.address == f"0.0.0.0:{ports['grpc']}"
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        target = container(objects)[probe]["httpGet"]
        assert network.request(ports[target["port"]], target["path"])[0] == 200
    scraped = int(template(objects)["metadata"]["annotations"]["prometheus.io/port"])
    assert 'shardfeed_dataset_ready{dataset="rows"} 1' in network.request(scraped, "/metrics")[1]

    read = (*network.prefix, COMMAND, "read", f"127.0.0.1:{ports['grpc']}", "ten")
    output(run(*read, env={"SHARDFEED_TOKEN": "the-only-token"}))
    assert (run(*read).returncode == 0) == (name == "insecure")

    assert "--grace=10s" in container(objects)["args"]
    assert template(objects)["spec"]["terminationGracePeriodSeconds"] > 10
    assert server.stop() == 0
    assert all("message" in json.loads(line) for line in server.log.splitlines())


@pytest.mark.parametrize(
    ("values", "key", "status"),
    [({}, "", 503), ({"required": False}, "", 200), ({}, "required = false", 200)],
)
def test_a_pod_with_a_typo_in_one_dataset_is_not_ready(start_pod, network, values, key, status):
    typo = f"[datasets.typo]\nsource = '{source('plain:tne')}'\n{key}\n"
    start_pod({**VALUES["insecure"], **values}, {}, typo)
    assert 'shardfeed_dataset_ready{dataset="ten"} 1' in network.request(7462, "/metrics")[1]
    assert network.request(7462, "/readyz")[0] == status


def test_each_client_reads_its_own_datasets_with_its_token_from_the_secret(start_pod, network):
    tokens = {"ten": "the-token-for-ten", "rows": "the-token-for-rows"}
    table = '[clients.{0}]\ntoken_file = "/etc/shardfeed/clients/{0}"\ndatasets = ["{0}"]\n'
    start_pod(VALUES["clients"], {"feed-clients": tokens}, "".join(map(table.format, tokens)))
    for client, dataset in itertools.product(tokens, repeat=2):
        read = *network.prefix, COMMAND, "read", "127.0.0.1:7461", dataset
        result = run(*read, env={"SHARDFEED_TOKEN": tokens[client]})
        assert (result.returncode == 0) == (client == dataset), result.stderr


def test_a_secret_of_clients_never_leaves_the_data_open(start_pod, network):
    """The chart accepts it in place of a token, and cannot see whether the config uses it."""
    secrets = {"feed-clients": {"team": "the-token-of-the-team"}}
    table = '[clients.team]\ntoken_file = "/etc/shardfeed/clients/team"\ndatasets = ["*"]\n'
    objects, volumes, server = start_pod(VALUES["clients"], secrets, table)

    files = objects["ConfigMap"]["data"]
    files["shardfeed.toml"] = files["shardfeed.toml"].partition("[clients.")[0]
    volumes.update(secrets)
    server.process.send_signal(signal.SIGHUP)
    failed = "shardfeed_reload_failures_total 1"
    wait_until(lambda: failed in network.request(7462, "/metrics")[1], "the reload to be refused")
    assert run(*network.prefix, COMMAND, "read", "127.0.0.1:7461", "ten").returncode == 1

    server.stop()
    assert server.start(wait=False).process.wait(60) == 1
    assert "--insecure" in server.log.splitlines()[-1]


def test_secrets_are_rotated_without_a_restart(start_pod, network, tmp_path):
    def generation(name):
        authority, token = Authority(tmp_path, name), f"the-{name}-token"
        server, trainer = authority.issue(f"{name}-server"), authority.issue(f"{name}-trainer")
        secrets = {
            "feed-tls": {"tls.crt": server.cert.read_text(), "tls.key": server.key.read_text()},
            "feed-token": {"token": token},
            "trainers": {"ca.crt": authority.pem.read_text()},
        }
        env = {"TOKEN": token, "TLS_CA": authority.pem}
        env.update(TLS_CERT=trainer.cert, TLS_KEY=trainer.key)
        return secrets, {f"SHARDFEED_{key}": str(value) for key, value in env.items()}

    def status(env):
        return run(*network.prefix, COMMAND, "status", "127.0.0.1:7461", env=env)

    (old_secrets, old), (new_secrets, new) = generation("old"), generation("new")
    _, volumes, _ = start_pod({**TOKEN, **VALUES["certificates"]}, old_secrets)
    output(status(old))
    volumes.update(new_secrets)
    output(status(new))
    for stale in ["TOKEN"], ["TLS_CA"], ["TLS_CERT", "TLS_KEY"]:
        parts = {f"SHARDFEED_{key}": old[f"SHARDFEED_{key}"] for key in stale}
        assert status({**new, **parts}).returncode == 1, stale


def test_the_cache_stays_within_its_volume(render):
    def cache(**values):
        objects = render({"image": "feed", "config": "# none", "insecure": True, **values})
        volumes = {volume.pop("name"): volume for volume in template(objects)["spec"]["volumes"]}
        flags = [flag for flag in container(objects)["args"] if flag.startswith("--cache-size")]
        return volumes.get("shardfeed-cache"), flags

    assert cache() == ({"emptyDir": {"sizeLimit": "10Gi"}}, ["--cache-size=9210MiB"])
    assert cache(cache={"claim": "mine"})[0] == {"persistentVolumeClaim": {"claimName": "mine"}}
    assert cache(cache={"sizeGi": 0}) == (None, [])


def test_without_a_volume_the_cache_does_not_fill_tmp(render):
    def is_off(**values):
        objects = render({**TOKEN, "cache": {"sizeGi": 0}, **values})
        return "--cache-dir=none" in container(objects)["args"]

    assert is_off()
    assert not is_off(config='cache_dir = "/data/cache"')
    assert not is_off(env=[{"name": "SHARDFEED_CACHE_DIR", "value": "/data/cache"}])


MONITORED = {**TOKEN, "monitoring": {"podMonitor": True, "alerts": True, "labels": {"a": "007"}}}


def rules(objects):
    [group] = objects["PrometheusRule"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def test_monitoring_is_optional_and_finds_the_pods(render):
    objects = render(MONITORED)
    assert objects.keys() - render(TOKEN).keys() == {"PodMonitor", "PrometheusRule"}
    for kind in "PodMonitor", "PrometheusRule":
        assert objects[kind]["metadata"]["labels"]["a"] == "007"
    monitor = objects["PodMonitor"]["spec"]
    assert monitor["selector"] == objects["Deployment"]["spec"]["selector"]
    [endpoint] = monitor["podMetricsEndpoints"]
    assert {"name": endpoint["port"], "containerPort": 7462} in container(objects)["ports"]


def test_the_alerts_are_those_of_the_manual_and_use_metrics_that_exist(render, serve):
    alerts = rules(render(MONITORED))
    assert [*alerts] == [*PAGES["docs/deployment.md"].column("Alerts", "Alert")]
    used = re.findall(r"shardfeed_\w+", " ".join(rule["expr"] for rule in alerts.values()))
    page = get(serve("plain:ten", *ADMIN), "/metrics")[1]
    assert {*used} <= {*re.findall(r"# TYPE (\w+)", page)}


SPENT = {"shardfeed_trainer_seconds_total": "0+60x30"}
# Thirty minutes of one pod's series, in promtool's notation, and the alert that fires at their end.
HISTORIES = [
    ({}, None),
    ({"up": "1x20 0x9"}, "ShardfeedDown"),
    ({"up": "1x27 0x2"}, None),
    ({"shardfeed_dataset_ready": "0x30"}, "ShardfeedDatasetNotReady"),
    ({"shardfeed_dataset_ready": "1x20 0x9"}, None),
    ({**SPENT, "shardfeed_trainer_wait_seconds_total": "0+12x30"}, "ShardfeedTrainersWaiting"),
    ({**SPENT, "shardfeed_trainer_wait_seconds_total": "0+3x30"}, None),
    ({**SPENT, "shardfeed_trainer_wait_seconds_total": "0x25 30+30x4"}, None),
    (dict.fromkeys([*SPENT, "shardfeed_trainer_wait_seconds_total"], "9x30"), None),
    ({"shardfeed_deaths_total": "1x25 4x4"}, "ShardfeedWorkersDying"),
    ({"shardfeed_deaths_total": "_x25 3x5"}, "ShardfeedWorkersDying"),
    ({"shardfeed_deaths_total": "_x25 1x5"}, None),
    ({"shardfeed_deaths_total": "50x30"}, None),
    ({"shardfeed_deaths_total": "_x25 50x5", "up": "_x25 1x5"}, None),
    ({"shardfeed_reload_failures_total": "0x25 1x4"}, "ShardfeedReloadFailed"),
    ({"shardfeed_reload_failures_total": "1x30"}, None),
    ({"shardfeed_queue_lost_batches_total": "0x25 2x4"}, "ShardfeedQueueLostBatches"),
    ({"shardfeed_queue_lost_batches_total": "0x30"}, None),
]


def test_each_alert_fires_for_its_own_release_and_only_when_it_should(render, tmp_path):
    objects = render(MONITORED)
    [relabeling] = objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["relabelings"]
    assert {alert for _, alert in HISTORIES} == {None, *rules(objects)}

    def series(job, history):
        labels = f'{{job="{job}",namespace="data",pod="{job}-0",dataset="train"}}'
        history = {"up": "1x30", **history}
        return [{"series": name + labels, "values": text} for name, text in history.items()]

    def case(ours, theirs, alert):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "name": f"{ours} beside {theirs}",
            "interval": "1m",
            "input_series": series(relabeling["replacement"], ours) + series("other", theirs),
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": firing}],
        }

    cases = [case(history, {}, alert) for history, alert in HISTORIES]
    cases += [case({}, history, None) for history, alert in HISTORIES if alert]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    tests = {"rule_files": ["rules.yaml"], "tests": cases}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    output(run(program("promtool"), "check", "rules", tmp_path / "rules.yaml"))
    output(run(program("promtool"), "test", "rules", tmp_path / "tests.yaml"))
