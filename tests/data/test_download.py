import gzip
import io
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rrg.core.errors import UserError
from rrg.data import download
from rrg.data.download import IU_IMAGES, IU_REPORTS, download_iu, unpack

PIXELS = random.Random(0).randbytes(20_000)


def packed(name, content=b"x", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


IMAGES = packed("./CXR1_IM-0001-1001.png", PIXELS)


class Archives(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path[1:])
        if (body := self.server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body[: self.server.cut_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Archives) as server:
        server.files = {IU_REPORTS: packed("ecgen-radiology/1.xml"), IU_IMAGES: IMAGES}
        server.requests, server.cut_after = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetched(folder, server):
    download_iu(folder, server.url)
    assert sorted(path.name for path in folder.iterdir()) == ["NLMCXR_png", IU_IMAGES, IU_REPORTS]
    return (folder / "NLMCXR_png" / "CXR1_IM-0001-1001.png").read_bytes()


def test_downloads_once(tmp_path, server):
    assert fetched(tmp_path, server) == fetched(tmp_path, server) == PIXELS
    assert server.requests == [IU_REPORTS, IU_IMAGES]


def test_the_next_run_fetches_what_a_dropped_connection_left(tmp_path, server):
    server.cut_after = 4000
    with pytest.raises(UserError, match="cannot download.*run again"):
        download_iu(tmp_path, server.url)
    server.cut_after = None
    assert fetched(tmp_path, server) == PIXELS and server.requests[2:] == [IU_IMAGES]


@pytest.mark.parametrize(
    ("files", "message"), [({}, "404.*run again"), ({IU_REPORTS: b"<html>Down for repairs"}, "other than an archive")]
)
def test_a_failing_server(tmp_path, server, files, message):
    server.files = files
    with pytest.raises(UserError, match=message):
        download_iu(tmp_path, server.url)
    assert not list(tmp_path.iterdir())


UNSAFE = {
    "parent": (packed("a/../../../outside.png"), "outside the destination"),
    "symbolic link": (packed("a", b"", type=tarfile.SYMTYPE, linkname=".."), "outside the destination"),
    "hard link": (packed("a", b"", type=tarfile.LNKTYPE, linkname="../outside.png"), "outside the destination"),
    "pipe": (packed("a", b"", type=tarfile.FIFOTYPE), "special file"),
    "too large": (packed("a", bytes(40_000)), "more than the limit"),
    "cut": (IMAGES[:9000], "damaged"),
    "one wrong byte": (IMAGES[:9000] + bytes([IMAGES[9000] ^ 1]) + IMAGES[9001:], "damaged"),
    "not an archive": (b"hello", "damaged"),
}


@pytest.mark.parametrize("fault", UNSAFE)
def test_a_bad_archive_leaves_nothing(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(download, "MAX_ARCHIVE_BYTES", 30_000)
    (content, message), archive = UNSAFE[fault], tmp_path / IU_IMAGES
    archive.write_bytes(content)
    with pytest.raises(UserError, match=message):
        unpack(archive)
    assert list(tmp_path.iterdir()) == [archive]


def test_an_archive_that_a_browser_half_unpacked(tmp_path):
    (tmp_path / IU_IMAGES).write_bytes(gzip.decompress(IMAGES))
    unpack(tmp_path / IU_IMAGES)
    assert (tmp_path / "NLMCXR_png/CXR1_IM-0001-1001.png").read_bytes() == PIXELS
