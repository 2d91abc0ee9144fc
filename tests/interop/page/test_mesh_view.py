"""The view of the mesh."""

import contextlib
import re
import shutil
import subprocess

import psutil
from playwright.sync_api import expect

from tests.interop.page.driving import PHONE, frozen
from tests.support.server import command, wait_until

SINCE = r"since .*\d:\d\d:\d\d"
SIZE = re.compile(r"[1-9][\d.]* MB")


def wait_for_refresh(tab):
    updated = tab.page.locator("#updated")
    expect(updated).not_to_have_text(updated.inner_text())


def test_it_shows_each_model_and_fits_a_phone(visit, server):
    tab = visit(server.url, PHONE)
    tab.show_mesh()
    expect(tab.page.get_by_role("heading", level=2)).to_have_text(["embedder", "m", "short", "Shared memory"])
    expect(tab.figure("m", "Replicas ready")).to_have_text("1 of 1")
    expect(tab.figure("m", "Weights")).to_have_text(SIZE)
    expect(tab.figure("short", "Context")).to_have_text("512")
    expect(tab.section("m")).to_contain_text("F32")
    assert tab.fits


def test_a_refresh_keeps_focus_selection_and_scrolling(visit, server):
    tab = visit(server.url, {"viewport": {"width": 360, "height": 640}})
    tab.go_on()
    tab.show_mesh()
    layers = tab.section("m").locator(".wide").last
    layers.focus()
    layers.evaluate("(table) => (table.scrollLeft = 20)")
    tab.figure("m", "Context").evaluate("(figure) => getSelection().selectAllChildren(figure)")
    rate = tab.figure("m", "Output tokens/s")
    expect(rate).not_to_have_text(rate.inner_text())
    wait_for_refresh(tab)
    expect(layers).to_be_focused()
    assert layers.evaluate("(table) => table.scrollLeft") == 20
    assert tab.selection == "131,072"


def test_a_hung_or_unreachable_server_fades_the_figures_and_says_since_when(tab, server):
    tab.show_mesh()
    figures = tab.page.locator("#figures")
    expect(tab.figure("m", "Replicas ready")).to_have_text("1 of 1")
    with frozen(server.process.pid):
        expect(tab.alert).to_have_text(re.compile(f"The server does not answer. Nothing .* {SINCE}"))
        expect(figures).not_to_have_css("opacity", "1")
        assert tab.page.locator("#updated").inner_text().removeprefix("Updated at ") in tab.alert.inner_text()
    expect(tab.alert).to_have_count(0)
    expect(figures).to_have_css("opacity", "1")
    tab.page.context.set_offline(True)
    expect(tab.alert).to_have_text(re.compile(f"The server cannot be reached. Nothing .* {SINCE}"))
    expect(figures).not_to_have_css("opacity", "1")


def test_a_silent_controller_gives_no_zeros(visit, serve):
    with serve() as server:
        tab = visit(server.url)
        tab.show_mesh()
        expect(tab.figure("m", "Weights")).to_have_text(SIZE)
        with frozen(server.status()["controller"]["pid"]):
            expect(tab.alert).to_have_text(re.compile(f"Nothing has been heard from the controller {SINCE}"))
            expect(tab.figure("m", "Weights")).to_have_text(SIZE)
            tab.page.reload()
            expect(tab.figure("m", "Weights")).to_have_text("unknown")
            expect(tab.figure("m", "Restarts")).to_have_text("unknown")
            expect(tab.figure("m", "Replicas ready")).to_have_text("1 of 1")
        expect(tab.alert).to_have_count(0)
        expect(tab.figure("m", "Weights")).to_have_text(SIZE)


def test_a_model_shows_while_it_loads_and_after_it_has_failed(visit, serve, folder, tmp_path):
    with serve() as server:
        tab = visit(server.url)
        tab.show_mesh()

        def deploy(model, name):
            options = ("--served-model-name", name, "--threads", 1, "--address", server.grpc_address)
            return subprocess.Popen(command("deploy", model, *options))

        with contextlib.ExitStack() as deploying:
            with frozen(server.status()["loaders"][0]["pid"]):
                deploying.enter_context(deploy(folder, "slow"))
                expect(tab.section("slow")).to_contain_text("It is loading, and does not answer yet.")
            expect(tab.figure("slow", "Replicas ready")).to_have_text("1 of 1")
            expect(tab.section("slow")).not_to_contain_text("It is loading")

        broken = shutil.copytree(folder, tmp_path / "<b>broken")
        (broken / "model.safetensors").write_bytes(b"cut")
        assert deploy(broken, "broken").wait() != 0
        expect(tab.section("broken")).to_contain_text(re.compile("It failed to load. .*model.safetensors"))
        expect(tab.section("broken").locator("b")).to_have_count(0)
        expect(tab.figure("m", "Replicas ready")).to_have_text("1 of 1")


def test_a_replica_that_keeps_crashing_shows_its_cause(visit, serve):
    with serve() as server:
        tab = visit(server.url)
        tab.show_mesh()

        def kill_until_seen():
            for rank in server.replicas()[0]["ranks"]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(rank["pid"]).kill()
            return re.search(r"A replica is restarting\. \w", tab.section("m").inner_text())

        wait_until(kill_until_seen, pause=0.5)
        expect(tab.section("m")).to_contain_text("A replica is ready again after a restart.", timeout=180_000)
        [replica] = server.replicas()
        assert replica["last_restart_cause"]
        expect(tab.section("m")).to_contain_text(replica["last_restart_cause"], ignore_case=True)
        expect(tab.figure("m", "Restarts")).to_have_text(str(replica["restarts"]))
