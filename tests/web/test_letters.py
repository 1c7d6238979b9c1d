"""Dead letters that cannot all be read."""

from playwright.sync_api import Page, expect
from processes import http
from steps import button, panel

from cluster import Cluster


def test_letters_that_cannot_be_read_never_show_as_none(
    solo: Cluster, page: Page, tolerated: list[str]
) -> None:
    tolerated.append("409")
    page.goto(solo.url("a"))
    letters = panel(page, "Dead letters")
    for order in [
        "pub?topic=orders.dead",
        "pub?topic=orders.why",
        "topic/pause?topic=orders.why",
    ]:
        assert http(f"http://{solo.home['http']}/{order}", "no key")[0] == 200
    button(page, "List them").click()
    expect(letters).to_contain_text("At least 1 dead letter")
    expect(letters).to_contain_text("the reasons could not be read")

    solo.nsqd.kill()
    button(page, "List them").click()
    expect(letters).to_contain_text(f"They could not be read: nsqd {solo.home['tcp']}")
    expect(letters).not_to_contain_text("0 dead letters")
