"""By keyboard, in the dark and on a phone."""

from typing import Literal

import pytest
from playwright.sync_api import Locator, Page, expect
from steps import button, expect_verdict, panel

from cluster import Cluster

# The WCAG contrast of each visible text against the colours behind it, which a canvas blends.
CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const linear = (c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) => it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
  const texts = [...document.querySelectorAll("body *")].filter((it) =>
    it.checkVisibility() && [...it.childNodes].some((node) => node.data?.trim()));
  return texts.map((it) => {
    const [back, front] = [luminance(behind(it)), luminance([getComputedStyle(it).color])];
    return [it.textContent, front / back];
  });
}"""


def tab_to(page: Page, target: Locator) -> None:
    expect(target).to_be_enabled()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("it => it === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def test_the_keyboard_is_enough(trio: Cluster, page: Page) -> None:
    page.goto(trio.url("a"))
    tab_to(page, page.get_by_role("listbox"))
    owned = {it["id"]: it["shards"] for it in trio.status()["members"]}
    for key, shard in [
        ("ArrowRight", owned["b"][0]),
        ("ArrowRight", owned["b"][1]),
        ("ArrowDown", owned["c"][1]),
        ("End", owned["c"][2]),
        ("ArrowUp", owned["b"][2]),
        ("ArrowLeft", owned["b"][1]),
        ("Home", owned["b"][0]),
    ]:
        page.keyboard.press(key)
        expect(page.get_by_role("option", selected=True).locator("b")).to_have_text(
            str(shard)
        )

    tab_to(page, button(page, "Cordon c"))
    for refusal in ("Escape", "Enter"):
        page.keyboard.press("Enter")
        expect(button(page, "Cancel")).to_be_focused()
        page.keyboard.press(refusal)
        expect(button(page, "Cordon c")).to_be_focused()
    expect(page.get_by_role("status")).to_be_empty()
    assert trio.status()["cordoned"] == []
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(button(page, "Uncordon c")).to_be_focused()
    page.keyboard.press("Space")
    expect(button(page, "Cordon c")).to_be_focused()

    tab_to(page, page.get_by_role("textbox", name="Key", exact=True))
    page.keyboard.type("half")
    trio.command("pause")
    expect_verdict(page, "Paused")
    page.keyboard.type("-typed\n")
    expect(panel(page, "Find a key").locator("dd").first).to_have_text("half-typed")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out(
    solo: Cluster, page: Page, scheme: Literal["light", "dark"]
) -> None:
    page.emulate_media(color_scheme=scheme)
    solo.publish("k", outcome="retry", error="no")
    page.goto(solo.url("a"))
    expect(button(page, "Skip k")).to_be_visible()
    contrasts = page.evaluate(CONTRASTS)
    assert len(contrasts) > 40
    lightness = {
        text: ratio if scheme == "dark" else 1 / ratio for text, ratio in contrasts
    }
    assert {text: ratio for text, ratio in lightness.items() if ratio < 4.5} == {}


def test_it_fits_a_phone(trio: Cluster, page: Page) -> None:
    page.set_viewport_size({"width": 390, "height": 800})
    trio.publish("k" * 150, outcome="retry", error="e" * 300)
    page.goto(trio.url("a"))
    expect(panel(page, "Stuck keys")).to_contain_text("eeee")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
