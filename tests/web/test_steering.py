"""Each button, against the cluster's own account of what it did."""

import re
import zlib
from pathlib import Path

from playwright.sync_api import Page, expect
from processes import wait_for
from steps import (
    ask,
    button,
    confirm,
    expect_event,
    expect_outcome,
    expect_verdict,
    find,
    panel,
    proceed,
    row,
    shards_of,
)

from cluster import BINARY, Cluster


def test_pause_drain_and_resume(trio: Cluster, page: Page) -> None:
    page.goto(trio.url("c"))
    expect(button(page, "Resume the cluster")).to_be_disabled()
    for name, field in [
        ("Pause the cluster", "paused"),
        ("Drain the shards", "draining"),
    ]:
        confirm(page, name)
        wait_for("routing to stop", lambda: not trio.status()["routing"])
        assert trio.status()[field]
        for _ in range(7):
            trio.publish("k")
        expect(panel(page, "Backlog")).to_contain_text("7 to route")
        button(page, "Resume the cluster").click()
        expect(panel(page, "Backlog")).to_contain_text("0 on shards0 to route")
        expect_verdict(page, "All is well")

    shard = zlib.crc32(b"k") % 6
    page.get_by_role("option", name=f"Shard {shard},").click()
    confirm(page, f"Pause shard {shard}")
    expect_event(page, "control", f"the pause of shard {shard} began")
    trio.publish("k")
    cell = page.get_by_role("option", name=f"Shard {shard}, backlog 1, paused")
    expect(cell).to_have_class("cell heat-1 paused")
    expect_verdict(page, "Needs attention")
    confirm(page, "Pause the cluster")
    expect_verdict(page, "Paused")
    question = ask(page, "Resume the cluster")
    expect(question).to_contain_text(f"also ends the pause of shard {shard}.")
    button(page, "Go back").click()
    assert trio.status()["paused_shards"] == [shard]
    ask(page, "Resume the cluster")
    trio.command("pause", f"--shard={(shard + 1) % 6}")
    expect_outcome(page, "was not done, since the cluster changed")
    expect(page.get_by_role("dialog")).to_be_hidden()
    button(page, "Dismiss").click()
    confirm(page, "Resume the cluster")
    expect_verdict(page, "All is well")
    confirm(page, f"Pause shard {shard}")
    button(page, f"Resume shard {shard}").click()
    expect(
        page.get_by_role("option", name=f"Shard {shard}, backlog 0", exact=True)
    ).to_be_visible()


def test_cordon_and_switch_the_leader(trio: Cluster, page: Page) -> None:
    page.goto(trio.url("a"))
    expect(ask(page, "Cordon c")).not_to_contain_text("Without")
    proceed(page)
    expect(shards_of(page, "b")).to_have_count(6)
    expect(button(page, "Promote c")).to_be_disabled()
    confirm(page, "Promote b")
    expect(row(page, trio.admins["b"])).to_contain_text("leader")
    expect_event(page, "election", "b was elected leader, after a")
    confirm(page, "Switch leader")
    expect_event(page, "election", "a was elected leader, after b")

    trio.members["c"].child.terminate()
    expect(row(page, "c")).to_contain_text("gone")
    button(page, "Uncordon c").click()
    expect(row(page, "c")).to_have_count(0)
    assert trio.status()["cordoned"] == []

    confirm(page, "Cordon a")
    expect_event(page, "control", "the cordon of a began")
    expect(ask(page, "Cordon b")).to_contain_text("the whole cluster stops")
    proceed(page)
    expect_verdict(page, "Work is held up")
    expect(shards_of(page, "No owner")).to_have_count(6)
    button(page, "Uncordon b").click()
    expect(shards_of(page, "b")).to_have_count(6)


def test_a_refusal_is_shown_until_dismissed(
    trio: Cluster, page: Page, tolerated: list[str]
) -> None:
    tolerated.append("409")
    page.goto(trio.url("a"))
    button(page, "Promote b").click()
    trio.command("cordon", "b")
    button(page.get_by_role("dialog"), "Promote").click()
    expect(page.get_by_role("status")).to_contain_text(
        "Promote b failed: b cannot lead"
    )
    button(page, "Dismiss").click()
    expect(page.get_by_role("status")).to_be_empty()


def test_stuck_keys_are_skipped_into_dead_letters(trio: Cluster, page: Page) -> None:
    page.goto(trio.url("a"))
    stuck, letters = panel(page, "Stuck keys"), panel(page, "Dead letters")
    button(page, "List them").click()
    expect(letters).to_contain_text("0 dead letters")
    trio.publish("order-7", outcome="retry", error="no such customer")
    expect(stuck).to_contain_text(re.compile("order-7.*no such customer"))
    expect(page.get_by_role("option", name="stuck")).to_have_count(1)
    confirm(page, "Skip order-7")
    expect(page.get_by_role("status")).to_have_text("The message is now a dead letter.")
    expect(stuck).to_contain_text("No key is stuck")

    long_key = "k" * 300
    trio.publish(long_key, outcome="retry")
    expect(stuck).to_contain_text("This key is cut short")
    find(page, long_key)
    confirm(page, f"Skip {long_key}")
    expect(stuck).to_contain_text("No key is stuck")

    button(page, "List them").click()
    expect(letters.locator("code")).to_have_text([long_key, "order-7"])
    letters.locator("summary").get_by_text("no such customer").click()
    expect(letters.get_by_text('"ID": "order-7"')).to_be_visible()


def test_jobs_and_leadership_with_etcd_alone(
    cluster: Cluster, page: Page, tmp_path: Path
) -> None:
    held_from_7 = "until [ $NSQSHARD_ITEM -lt 7 ] || [ -e go ]; do sleep 0.1; done"
    cluster.add_etcd()
    cluster.settings["leadership"] = {"advertise": "db.internal:3306"}
    cluster.settings["jobs"] = [
        {"name": "reindex", "items": 10, "run": ["sh", "-c", held_from_7]},
        {
            "name": "report",
            "schedule": "0 0 29 2 *",
            "run": ["sh", "-c", "echo no disk; exit 3"],
        },
    ]
    cluster.join("a", "b")
    page.goto(cluster.url("b"))
    expect_verdict(page, "All is well")
    expect(page.get_by_role("heading", level=2)).to_have_text(
        ["All is well", "Members", "Jobs", "Recent events"]
    )
    expect(row(page, "leader")).to_contain_text("at db.internal:3306")
    expect(row(page, "report")).to_contain_text(re.compile("next at (Feb|Mar)"))

    confirm(page, "Run reindex")
    expect(row(page, "reindex")).to_contain_text("3 of 10 items remaining")
    expect(button(page, "Run reindex")).to_have_count(0)
    confirm(page, "Promote b")
    expect(row(page, cluster.admins["b"])).to_contain_text("leader")
    (tmp_path / "go").touch()
    expect(row(page, "reindex")).to_contain_text("succeeded")

    confirm(page, "Run report")
    row(page, "report").get_by_text("failed").first.click()
    expect(page.get_by_text("on b; exit status 3")).to_be_visible()
    expect(page.get_by_text("no disk", exact=True)).to_be_visible()
    expect(page.get_by_text("The last run of report did not succeed")).to_be_visible()


def test_a_run_is_paused_cancelled_and_names_its_failed_items(
    cluster: Cluster, page: Page
) -> None:
    cluster.add_etcd()
    cluster.settings["leader_consumes"] = "always"
    # Each of the first two items waits for the other, so both members run one.
    script = (
        "touch began-$NSQSHARD_ITEM; until [ -e began-0 -a -e began-1 ]; do sleep 0.1; done; "
        "[ $NSQSHARD_ITEM != 1 -a $NSQSHARD_ITEM != 3 ]"
    )
    cluster.settings["jobs"] = [
        {"name": "check", "items": 4, "concurrency": 1, "run": ["sh", "-c", script]},
        {"name": "endless", "items": 9999, "run": ["sleep", "0.5"]},
    ]
    cluster.join("a", "b")
    page.goto(cluster.url("a"))
    confirm(page, "Run check")
    facts = "on a, b, 4 items, 2 failed (items 1, 3)"
    expect(row(page, "check")).to_contain_text(facts)

    confirm(page, "Run endless")
    expect(row(page, "endless")).to_contain_text("running")
    confirm(page, "Pause the cluster")
    expect(row(page, "endless")).to_contain_text("paused")
    earlier = {
        "action": "cancel_job",
        "name": "endless",
        "fire_time": "2020-01-01T00:00:00Z",
    }
    refusal = page.request.post(f"{cluster.url('a')}v1/steer", data=earlier).json()
    assert "nothing was cancelled" in refusal["error"]
    confirm(page, "Cancel run of endless")
    button(page, "Resume the cluster").click()
    expect(row(page, "endless")).to_contain_text("cancelled")
    expect(button(page, "Run endless")).to_be_enabled()


def test_a_reshard_is_cancelled(cluster: Cluster, page: Page) -> None:
    cluster.add_etcd()
    cluster.add_stream(2)
    cluster.settings["handler"] = {"type": "none"}
    cluster.join("a")
    cluster.publish("never consumed, so the reshard waits")
    page.goto(cluster.url("a"))
    expect(panel(page, "Backlog")).to_contain_text("1 on shards")
    cluster.start("reshard", BINARY, "reshard", "3", "--config", cluster.file)
    confirm(page, "Cancel reshard")
    expect_event(page, "reshard", "was cancelled")
    expect(button(page, "Cancel reshard")).to_have_count(0)
    assert cluster.status()["shard_count"] == 2
