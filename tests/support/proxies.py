"""Real proxies on loopback, set up as docs/proxies.md shows."""

import grp
import os
import pwd
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest
from harness import ROOT, cli, reserved_port, wait_until
from nginx import NGINX
from stock import program

NGINX_CONFIG = """
user %s %s; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t; %s
    %s
}
"""


def documented(language):
    page = (ROOT / "docs" / "proxies.md").read_text()
    return re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]


def with_backends(config, addresses):
    """The manual's example names `feed-1` and `feed-2`, on a line each."""
    config = re.sub(r".*feed-2:7461.*\n", "", config)
    line = re.search(r".*feed-1:7461.*\n", config)[0]
    return config.replace(line, "".join(line.replace("feed-1:7461", one) for one in addresses))


@contextmanager
def running(command, port):
    with subprocess.Popen(command, env={}) as process:

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens, "the proxy")
            address = f"127.0.0.1:{port}"
            wait_until(lambda: cli("health", address).returncode == 0, "its routes")
            yield address
        finally:
            process.kill()


@contextmanager
def nginx(folder, addresses, more=""):
    """Gives its address."""
    if not NGINX.exists():
        pytest.skip("nginx is not installed; `tests/tools nginx` does that with micromamba")
    user = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    with reserved_port() as port:
        own = documented("nginx").replace("listen 7461", f"listen 127.0.0.1:{port}")
        config = NGINX_CONFIG % (*user, more, with_backends(own, addresses))
        (folder / "nginx.conf").write_text(config)
        with running([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port) as address:
            yield address


@contextmanager
def traefik(folder, addresses):
    (routes := folder / "routes.yaml").write_text(with_backends(documented("yaml"), addresses))
    with reserved_port() as port:
        command = [
            program("traefik"),
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            f"--entryPoints.feed.address=127.0.0.1:{port}",
            f"--providers.file.filename={routes}",
        ]
        with running(command, port) as address:
            yield address
