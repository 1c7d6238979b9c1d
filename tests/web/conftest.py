import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from cluster import Cluster

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        pytest.exit("Put chromium on the PATH, or set CHROMIUM to such a browser.", 1)
    names = "MAP admin.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[f"--host-resolver-rules={names}"]
        )


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[Cluster]:
    print(f"The logs and a screenshot are in {tmp_path}")
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def trio(cluster: Cluster) -> Cluster:
    """a leads, and b and c own three shards each."""
    cluster.add_etcd()
    cluster.add_stream(6)
    cluster.join("a", "b", "c")
    cluster.wait_for_shares(b=3, c=3)
    return cluster


@pytest.fixture
def solo(cluster: Cluster) -> Cluster:
    """a is standalone, with four shards."""
    cluster.add_stream(4)
    cluster.join("a")
    cluster.wait_for_shares(a=4)
    return cluster


@pytest.fixture
def tolerated() -> list[str]:
    """Parts of the console errors that a test causes on purpose."""
    return []


@pytest.fixture
def page(browser: Browser, cluster: Cluster, tolerated: list[str]) -> Iterator[Page]:
    """Fails its test on a console error, or on a request to anything but a member."""
    errors: list[str] = []
    urls: list[str] = []

    def note(message: ConsoleMessage) -> None:
        if message.type in ("error", "warning"):
            errors.append(message.text)

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("console", note)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.screenshot(path=cluster.folder / "page.png", full_page=True)
    page.close()
    assert [it for it in errors if not any(part in it for part in tolerated)] == []
    hosts = {urlsplit(url).netloc.replace("admin.test", "127.0.0.1") for url in urls}
    assert hosts <= set(cluster.admins.values())
