"""The token, the page's policy, and text that looks like markup."""

import json

import pytest
from playwright.sync_api import Error, Page, expect
from steps import button, confirm, expect_verdict, find, panel

from cluster import Cluster

MARKUP = "<img src=x onerror=alert(1)><b id=injected>&amp;\"'</b></code>"


def test_a_token_unlocks_keys_and_controls(cluster: Cluster, page: Page) -> None:
    cluster.add_stream(4)
    cluster.settings["admin"] = {"token": "open-sesame"}
    cluster.join("a")
    cluster.publish("private-key", outcome="retry")
    page.goto(cluster.url("a"))
    expect(panel(page, "Access")).to_contain_text("need the admin token")
    expect_verdict(page, "Needs attention")
    expect(page.get_by_text("Hidden without the token: 1 notice")).to_be_visible()
    assert "private-key" not in json.dumps(cluster.status())
    expect(page.get_by_role("option")).to_have_count(4)
    for name in ("Pause the cluster", "Find", "List them"):
        expect(button(page, name)).to_be_disabled()

    page.get_by_label("Admin token").fill("wrong")
    button(page, "Unlock").click()
    expect(panel(page, "Access")).to_contain_text("That token was refused")
    page.get_by_label("Admin token").fill("open-sesame")
    page.keyboard.press("Enter")
    expect(panel(page, "Stuck keys")).to_contain_text("private-key")
    expect(panel(page, "Access")).to_be_hidden()
    assert "open-sesame" not in page.url + page.content()

    page.reload()
    confirm(page, "Skip private-key")
    expect(page.get_by_role("status")).to_have_text("The message is now a dead letter.")
    button(page, "List them").click()
    expect(panel(page, "Dead letters")).to_contain_text("private-key")
    button(page, "Lock").click()
    expect(panel(page, "Access")).to_contain_text("need the admin token")
    assert "private-key" not in page.content()


def test_it_explains_a_lock_that_no_token_opens(solo: Cluster, page: Page) -> None:
    page.goto(solo.url("a").replace("127.0.0.1", "admin.test"))
    expect(panel(page, "Access")).to_contain_text("locked: without admin.token")
    expect(page.get_by_label("Admin token")).to_be_hidden()
    expect(button(page, "Pause the cluster")).to_be_disabled()


def test_markup_stays_text(cluster: Cluster, page: Page) -> None:
    cluster.add_etcd()
    cluster.add_stream(2)
    cluster.settings["leadership"] = {"advertise": MARKUP}
    cluster.settings["jobs"] = [{"name": "echo", "run": ["echo", MARKUP]}]
    cluster.join("a")
    cluster.wait_for_shares(a=2)
    page.goto(cluster.url("a"))
    cluster.publish(MARKUP, outcome="retry", error=f"error {MARKUP}")
    cluster.publish("\u202egnp.exe\n", outcome="reject", error=MARKUP)
    expect(panel(page, "Stuck keys").locator("code")).to_have_text(MARKUP)
    expect(panel(page, "Stuck keys")).to_contain_text(f"error {MARKUP}")
    expect(page.locator("#findings")).to_contain_text("<img src=x")
    expect(panel(page, "Members")).to_contain_text(MARKUP)
    confirm(page, "Run echo")
    expect(panel(page, "Jobs").locator("pre")).to_have_text(MARKUP)
    find(page, MARKUP)
    expect(panel(page, "Find a key").locator("code")).to_have_text(MARKUP)
    confirm(page, f"Skip {MARKUP}")
    expect(panel(page, "Stuck keys")).to_contain_text("No key is stuck")
    button(page, "List them").click()
    letters = panel(page, "Dead letters")
    expect(letters.locator("code")).to_have_text([r"\u{202e}gnp.exe\u{a}", MARKUP])
    expect(letters.locator("pre").last).to_contain_text(json.dumps(MARKUP))

    file = cluster.folder / "bodies.jsonl"
    file.write_text(json.dumps({"ID": f"busy {MARKUP}"}))
    cluster.load("--count=100000", "--rate=50", f"--file={file}")
    expect(panel(page, "Busiest keys")).to_contain_text(f"busy {MARKUP}")
    expect(page.locator("#injected, main img, dialog img")).to_have_count(0)


def test_the_browser_enforces_the_policy(
    solo: Cluster, page: Page, tolerated: list[str]
) -> None:
    tolerated += ["TrustedHTML", "frame-ancestors", "404"]  # /healthz has no icon
    page.goto(solo.url("a"))
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = 'text'")
    page.goto(f"{solo.url('a')}healthz")
    with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        page.set_content(f"<iframe src='{solo.url('a')}'></iframe>")


def test_bad_requests_are_refused_in_json(solo: Cluster, page: Page) -> None:
    for route, body, status, cause in [
        ("steer", {"action": "explode"}, 422, "unknown variant `explode`"),
        ("steer", {"action": "pause", "shard": 4}, 409, "there is no shard 4"),
        ("steer", {"action": "cordon", "member": MARKUP}, 409, "there is no member"),
        ("locate", {}, 422, "missing field `key`"),
        ("skip", b"key=k", 415, "application/json"),
    ]:
        answer = page.request.post(f"{solo.url('a')}v1/{route}", data=body)
        assert answer.status == status and cause in answer.json()["error"]
