import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files

import pooch
import pytest
import yaml

from mf_torch.errors import UserError
from mf_torch.preprocessing.downloads import fetch

CONTENT = bytes(range(256)) * 1000
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        if self.path == "/dropped":
            return
        body = {"/truncated": CONTENT[:1000], "/changed": CONTENT[::-1]}.get(self.path, CONTENT)
        self.send_response(404 if self.path == "/absent" else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_download_is_cached_and_repeated_if_corrupt(server):
    path = fetch("tiny", f"{server.url}/complete", CHECKSUM)
    assert fetch("tiny", f"{server.url}/complete", CHECKSUM) == path
    assert (path.name, path.read_bytes(), server.request_count) == ("tiny.zip", CONTENT, 1)
    path.write_bytes(b"damaged")
    assert fetch("tiny", f"{server.url}/complete", CHECKSUM).read_bytes() == CONTENT


def test_progress_bar_is_shown_on_a_tty(server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fetch("tiny", f"{server.url}/complete", CHECKSUM)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("truncated", "broke off"),
        ("dropped", "no connection"),
        ("changed", "checksum"),
        ("absent", "404"),
    ],
)
def test_failed_download_leaves_no_file_and_suggests_manual_download(server, tmp_path, path, cause):
    with pytest.raises(UserError, match=f"{cause}.*fetch {server.url}/{path} .*data.path=tiny.zip"):
        fetch("tiny", f"{server.url}/{path}", CHECKSUM)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.parametrize("size", ["100k", "1m", "10m", "20m", "25m", "32m", "latest-small"])
def test_each_named_dataset_has_url_and_checksum(size):
    config = yaml.safe_load((files("mf_torch.configs") / "data" / f"ml-{size}.yaml").read_text())
    assert config["name"] == f"ml-{size}"
    assert config["url"] == f"https://files.grouplens.org/datasets/movielens/ml-{size}.zip"
    assert re.fullmatch("md5:[0-9a-f]{32}", config["checksum"])
