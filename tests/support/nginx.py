"""A real web server on loopback, with TLS."""

import grp
import itertools
import os
import pwd
import socket
import subprocess
from contextlib import contextmanager

import pytest
from certificates import Authority
from formats import write
from harness import ROOT, reserved_port, wait_until

NGINX = ROOT / ".venv" / "tools" / "sbin" / "nginx"
CONFIG = """
user %s %s; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off; root files; gzip on; gzip_types *;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {
        listen 127.0.0.1:%d ssl; ssl_certificate %s; ssl_certificate_key %s;
        location /no-etag/ { etag off; }
        location /no-ranges/ { max_ranges 0; }
        location /signed/ { if ($arg_signature != "5be07c14") { return 403; } }
        location /moved/ { rewrite ^/moved/(.*) /$1 redirect; }
    }
}
"""


class Nginx:
    def __init__(self, folder, port, authority):
        self.url, self.settings = f"https://127.0.0.1:{port}", {"SSL_CERT_FILE": str(authority.pem)}
        self._files, self._times = folder / "files", itertools.count(1_700_000_000)

    def put(self, key, data, time=None):
        # Its ETag is the size and the time in whole seconds.
        time = time or next(self._times)
        os.utime(write(self._files / key, data), (time, time))


@contextmanager
def nginx(folder):
    if not NGINX.exists():
        pytest.skip("nginx is not installed; `tests/tools nginx` does that with micromamba")
    authority = Authority(folder)
    own = authority.issue("nginx")
    user = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name
    with reserved_port() as port:
        (folder / "nginx.conf").write_text(CONFIG % (*user, port, own.cert, own.key))
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:

            def listens():
                assert process.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            try:
                wait_until(listens, "nginx")
                yield Nginx(folder, port, authority)
            finally:
                process.kill()
