"""PID 1 of the node that kubernetes_node.py starts. When it ends, the kernel ends all the rest.

It runs in the node's folder, in new network, mount, pid, cgroup, IPC and UTS namespaces. The
network has no link to the machine's, and no mount is seen outside.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

ADDRESS, PODS, SERVICES = "10.88.0.1", "10.88.0.0/24", "10.89.0.0/24"
CONTAINERD = "/run/containerd/containerd.sock"
# Kubernetes and containerd write below these, whatever their settings say.
HIDDEN = "/run", "/var/lib", "/var/log"
# By default, a folder for these would be made in the machine's /usr.
VOLUME_PLUGINS = "/var/lib/volume-plugins"
# The kubelet sets these unless they have its values already, and they belong to the whole machine.
KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def call(*command):
    subprocess.run([*map(str, command)], check=True)


def write(name, content):
    """Returns the file's full path. What is not text is written as JSON, which is also YAML."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def cgroup_mounts():
    """The mount point and options of each hierarchy of version 1."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    return {point: options for _, point, kind, options, *_ in mounts if kind == "cgroup"}


def isolate_files():
    for folder in HIDDEN:
        private = Path(f"private{folder}")
        private.mkdir(parents=True)
        call("mount", "--no-mtab", "--bind", private, folder)

    # Mounted anew, /sys shows this network, and each hierarchy starts at the node's own cgroup.
    hierarchies = cgroup_mounts()
    call("umount", "--lazy", "/sys")
    call("mount", "--read-only", "--types=sysfs", "sysfs", "/sys")
    call("mount", "--types=tmpfs", "tmpfs", "/sys/fs/cgroup")
    for point, options in hierarchies.items():
        Path(point).mkdir()
        call("mount", "--types=cgroup", f"--options={options}", "cgroup", point)

    for folder in "fs", "kernel", "vm":
        call("mount", "--bind", "--read-only", f"/proc/sys/{folder}", f"/proc/sys/{folder}")
    for name, value in KUBELET_SYSCTLS.items():
        call("mount", "--bind", write(f"sysctl/{name}", f"{value}\n"), f"/proc/sys/{name}")
    # These mounts were cut off from the machine's, so they are shared only with the pods.
    call("mount", "--make-rshared", "/")


def make_network():
    socket.sethostname("node")
    call("ip", "link", "set", "lo", "up")
    # Without an address of its own, a bridge would change it as pods come and go.
    call("ip", "link", "add", "pods", "address", "02:00:0a:58:00:01", "up", "type", "bridge")
    call("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
    plugin = {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", "subnet": PODS}}
    write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin]})


class Daemons:
    def __init__(self):
        self._running = {}

    def start(self, program, *arguments, **flags):
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with open(f"{program}.log", "wb") as log:
            process = subprocess.Popen([program, *arguments, *options], stdout=log, stderr=log)
        self._running[process.pid] = process

    def wait_for(self, *probe):
        deadline = time.monotonic() + 180
        while subprocess.run(probe, capture_output=True).returncode:
            for process in self._running.values():
                if process.poll() is not None:
                    self._fail(process)
            if time.monotonic() > deadline:
                sys.exit(f"gave up waiting for `{' '.join(probe)}`")
            time.sleep(0.5)

    def reap(self):
        """Collects orphans until a daemon ends."""
        while (pid := os.wait()[0]) not in self._running:
            pass
        self._fail(self._running[pid])

    def _fail(self, process):
        program = process.args[0]
        sys.exit(f"{program} has ended:\n{Path(f'{program}.log').read_text()[-4000:]}")


def start_control_plane(daemons):
    etcd, token = "http://127.0.0.1:2379", secrets.token_hex(16)
    daemons.start("etcd", "--unsafe-no-fsync", listen_client_urls=etcd, advertise_client_urls=etcd)
    certificate, key = (str(Path(name).absolute()) for name in ("api.crt", "api.key"))
    daemons.start(
        "kube-apiserver",
        etcd_servers=etcd,
        advertise_address=ADDRESS,
        service_cluster_ip_range=SERVICES,
        kubelet_preferred_address_types="InternalIP",
        tls_cert_file=certificate,
        tls_private_key_file=key,
        token_auth_file=write("tokens.csv", f"{token},tests,tests,system:masters\n"),
        service_account_issuer="tests",
        service_account_key_file=certificate,
        service_account_signing_key_file=key,
    )
    authority = str(Path("authority.pem").absolute())
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": authority}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "node", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "tests"}}],
        "current-context": "node",
    }
    kubeconfig = write(os.environ["KUBECONFIG"], config)
    daemons.wait_for("kubectl", "get", "--raw=/readyz")
    flags = {"kubeconfig": kubeconfig, "leader_elect": "false", "secure_port": 0}
    daemons.start("kube-controller-manager", flex_volume_plugin_dir=VOLUME_PLUGINS, **flags)
    daemons.start("kube-scheduler", **flags)


def start_containerd(daemons, cni_plugins):
    config = f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{Path("sandbox-image").read_text()}"
        # A machine that is itself a sandbox may allow none of these.
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{ bin_dir = "{cni_plugins}", conf_dir = "{Path("cni").absolute()}" }}
    """
    daemons.start("containerd", config=write("containerd.toml", config))
    daemons.wait_for("ctr", "version")
    call("ctr", "--namespace=k8s.io", "images", "import", "images.tar")


def start_kubelet(daemons):
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # It must neither change the machine, nor react to how full the machine is.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "volumePluginDir": VOLUME_PLUGINS,
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }
    flags = {"kubeconfig": os.environ["KUBECONFIG"], "node_ip": ADDRESS}
    daemons.start("kubelet", config=write("kubelet.json", config), **flags)
    daemons.wait_for("kubectl", "wait", "--for=condition=Ready", "--timeout=2s", "node/node")


def start_dns(daemons):
    """Names are cached for 30 s, as in a cluster that kubeadm has made."""
    corefile = f"""
        cluster.local {{
            bind {ADDRESS}
            kubernetes {{
                kubeconfig {os.environ["KUBECONFIG"]} node
                ttl 30
            }}
            cache 30
        }}
    """
    daemons.start("coredns", "-conf", write("Corefile", corefile))


def main(cni_plugins):
    assert os.getpid() == 1, "outside namespaces of its own, this would rearrange the machine"
    isolate_files()
    make_network()
    daemons = Daemons()
    start_control_plane(daemons)
    start_containerd(daemons, cni_plugins)
    start_dns(daemons)
    start_kubelet(daemons)
    Path("ready").touch()
    daemons.reap()


if __name__ == "__main__":
    main(sys.argv[1])
