"""The systemd unit and the nginx site in `deploy/`, under the programs that read them."""

import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import trustme

from tests.support.server import wait_until
from tests.support.team import bearing

DEPLOY = Path(__file__).parents[3] / "deploy"
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TEMPORARY_FOLDERS = " ".join(
    f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_takes_the_unit(tmp_path):
    unit = tmp_path / "quantmesh.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/quantmesh", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # An unknown key is only a warning.
    assert unit.name not in result.stderr


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_nginx_passes_a_large_request_and_a_stream(mesh, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "chain.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    site = (DEPLOY / "nginx.conf").read_text().replace("listen 443", f"listen {address}")
    site = site.replace("/etc/quantmesh", str(tmp_path)).replace("http://127.0.0.1:8000", mesh.url)
    main = f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {TEMPORARY_FOLDERS}"
    (tmp_path / "nginx.conf").write_text(f"{main}\n{site}}}")
    body = {
        "model": "m",
        "prompt": "a",
        "user": "x" * 5_000_000,
        "stream": True,
        "ignore_eos": True,
        "max_tokens": 99_000,
    }
    with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
        try:
            wait_until(lambda: (tmp_path / "nginx.pid").exists() or nginx.poll() is not None)
            assert nginx.poll() is None, (tmp_path / "error.log").read_text()
            headers = bearing("ann") | {"x-request-id": "proxied"}
            with httpx.stream(
                "POST", f"https://{address}/v1/completions", json=body, headers=headers, verify=trust
            ) as reply:
                assert next(reply.iter_lines()).startswith("data: ")
            wait_until(lambda: "request=proxied route=/v1/completions status=499" in mesh.output)
        finally:
            nginx.terminate()
