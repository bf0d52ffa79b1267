"""The console, in Chromium. The tests share one browser and one server, so each has tenants and names of its own."""

import contextlib
import re
import shutil
import zipfile
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.engines import checked_engine, eventually
from tests.support.pictures import encoded, picture, says
from tests.support.scripted import saying
from tests.support.serving import serving
from tests.support.tenants import Client, tenant

MARKUP = '<img src=x onerror="window.hacked=1"><b>&amp;/?#\\'

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
expect.set_options(timeout=30_000)


class Server:
    """A server that can be stopped, and started again on the same port."""

    def __init__(self, engine):
        self.engine = engine
        self._running = contextlib.ExitStack()
        self.start(port=0)

    def start(self, port):
        self.http = self._running.enter_context(serving(self.engine, port=port, admin="boss"))
        self.admin = Client(self.http, "boss")

    def stop(self):
        self._running.close()

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start(self.http.base_url.port)


@pytest.fixture(scope="module")
def server(vlm):
    with contextlib.closing(checked_engine(vlm, ["A"])) as engine:
        server = Server(engine)
        yield server
        server.stop()


@pytest.fixture(scope="module")
def tab():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*flags, "--disable-gpu"])
        yield browser.new_page(reduced_motion="reduce")
        browser.close()


@pytest.fixture
def page(tab):
    """Afterwards: no script failed, nothing was asked of another server, and no markup became an element."""
    errors = []
    urls = []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.append(message.text) if "Content Security" in message.text else None,
        "request": lambda request: urls.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1000, "height": 600})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    origin, hacked = tab.evaluate("sessionStorage.clear(), [location.origin, window.hacked]")
    elements = tab.locator("b, img:not(#preview)").count()
    tab.unroute_all()
    tab.goto("about:blank")
    assert not errors and all(url.startswith((f"{origin}/", "data:")) for url in urls)
    assert hacked is None and elements == 0


def sign_in(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def visit(page, server, address, key="boss"):
    assert page.goto(f"{server.http.base_url}/#{address}").status == 401
    sign_in(page, key)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).press("Enter")  # a click would cost the browser more frames


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).press("Enter")


def submit(page, fields=(), refusal=None):
    """Fills the open dialog and submits it. It must close, or stay open and show the refusal."""
    dialog = page.locator("dialog").first.element_handle()
    for label, value in dict(fields).items():
        page.locator("dialog").get_by_label(label, exact=True).fill(value)
    page.locator("dialog footer button").last.press("Enter")
    if refusal:
        expect(page.locator("dialog").get_by_role("alert")).to_contain_text(refusal)
        expect(page.locator("dialog").get_by_role("alert")).to_be_in_viewport()
    else:
        dialog.wait_for_element_state("hidden")


def confirm(page, within, name):
    press(within, name)
    submit(page)


def choose_files(page, folder):
    page.get_by_label("Files of a PEFT folder").set_input_files(sorted(folder.iterdir()))


def choose_tenant(page, name):
    page.locator("#tenant").fill(name)
    page.keyboard.press("Enter")


def version_row(page, version, table="#versions"):
    return page.locator(f"{table} tbody tr", has_text=f"Version {version}")


def test_an_operator_runs_a_canary(page, server, vlm, tmp_path):
    engine = server.engine
    client = tenant(server.http, "canary")
    visit(page, server, "adapters")
    press(page, "Add an adapter")
    expect(page.locator("dialog h2")).to_have_text("Add an adapter for every tenant")
    (tmp_path / "adapter_config.json").write_text("{")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"")
    choose_files(page, tmp_path)
    submit(page, {"Name": MARKUP}, refusal="adapter_config.json")
    choose_files(page, vlm.adapters["B"])
    page.locator("dialog .primary").dblclick()
    expect(page.get_by_role("status")).to_have_text(
        f"Version 1 of {MARKUP} is serving for every tenant. These parts are not used: README.md"
    )

    follow(page, MARKUP)
    press(page, "Add a version")
    submit(page, {"Or a source": str(vlm.adapters["tower"])})
    expect(page.locator("#versions tbody tr")).to_contain_text(["Version 2staged0%", "Version 1current100%"])
    press(page, "Split traffic")
    submit(page, {"Version 2, %": "10"}, refusal="come to 110%")
    submit(page, {"Version 1 (current), %": "90"})
    assert engine.adapter(MARKUP).traffic == {"1": 90, "2": 10}
    expect(page.locator("#versions tbody tr")).to_contain_text(["in the split10%", "current90%"])

    for model, tokens in (f"{MARKUP}@1", 2), (f"{MARKUP}@1", 4), (f"{MARKUP}@2", 7):
        client.ask(model=model, max_tokens=tokens).raise_for_status()
    client.upload(quote(MARKUP), vlm.adapters["B"]).raise_for_status()  # its own namesake must not count
    client.ask(model=MARKUP).raise_for_status()
    confirm(page, version_row(page, 2), "Promote")
    assert engine.adapter(MARKUP).version == 2 and engine.adapter(MARKUP).traffic is None
    seconds = re.compile(r"[\d.]+ m?s")
    for version, requests, tokens in (1, "2", "3"), (2, "1", "7"):
        cells = version_row(page, version, "#results").get_by_role("cell")
        expect(cells).to_have_text([f"Version {version}", requests, "100%", "0%", tokens, seconds, seconds])

    follow(page, "Compare their answers")
    expect(page.locator("#choices label:has(:checked)")).to_have_text([f"{MARKUP}@2", f"{MARKUP}@1"])
    page.go_back()
    confirm(page, page, "Roll back to 1")
    assert engine.adapter(MARKUP).version == 1
    confirm(page, version_row(page, 2), "Suspend")
    expect(version_row(page, 2)).to_contain_text("rolled backsuspended by the operator")
    confirm(page, version_row(page, 2), "Remove")
    assert [stored.version for stored in engine.adapter_versions(MARKUP)] == [1]
    press(page, "Pin")
    expect(page.locator("#rollout-title")).to_contain_text("pinned")
    confirm(page, page, "Remove")
    expect(page.locator("#adapter-list a")).to_have_text(["A"])


def test_an_operator_manages_a_tenant_its_limits_and_its_keys(page, server):
    def stored():
        return server.admin.get("/admin/tenants/acme").json()

    visit(page, server, "tenants")
    press(page, "Add a tenant")
    submit(page, {"Id": "default", "Weight": "2"}, refusal="exists already")
    page.get_by_label("Control tokens typed").select_option(label="Kept as text")
    submit(page, {"Id": "acme", "Tokens a month": "1000", "Requests in flight": "7", "MiB of adapters": "1.5"})
    limits = {name: value for name, value in stored()["limits"].items() if value is not None}
    assert limits == {"tokens_per_month": 1000, "max_concurrent": 7, "max_adapter_bytes": 3 << 19}

    press(page, "Make a key")
    submit(page, {"Label": MARKUP})
    key = page.get_by_label("New key", exact=True).input_value()
    client = Client(server.http, key)
    client.ask().raise_for_status()
    page.get_by_label("New key", exact=True).press("Enter")  # this dialog has nothing to submit
    expect(page.get_by_role("button", name="Done")).to_be_enabled()
    press(page, "Done")
    expect(page.locator("#keys td").first).to_have_text(MARKUP)

    press(page, "Edit")
    server.admin.put("/admin/tenants/acme", json={"sharing": "private"}).raise_for_status()
    page.get_by_label("Control tokens typed in messages").select_option("text")
    submit(page, {"Requests in flight": ""})
    assert stored()["control_tokens"] == "text"
    assert (stored()["weight"], stored()["sharing"], stored()["limits"]["max_concurrent"]) == (2, "private", None)
    assert stored()["control_tokens"] == "text"
    expect(page.locator("#tenant-figures")).to_contain_text("Tokens this month7of 1,000")
    press(page, "Relabel")
    submit(page, {"Label": "billing"})

    follow(page, "Usage")
    page.get_by_label("Period").select_option(index=3)  # this month
    page.get_by_label("Divided by").select_option("key")
    expect(page.locator("#usage-list td")).to_contain_text(["acme", "billing", "1", "3", "0", "4"])
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert download.value.path().read_text().splitlines()[1:] == [f"acme,{stored()['keys'][0]['id']},1,3,0,4,billing"]

    follow(page, "Tenants")
    confirm(page, page, "Suspend")
    assert client.ask().status_code == 403
    press(page, "Resume")
    expect(page.get_by_role("status")).to_have_text("acme is resumed")
    press(page, "Make a key")
    page.get_by_label("Its other keys").select_option(label="expire in an hour")
    submit(page)
    press(page, "Done")
    old, new = sorted(stored()["keys"], key=lambda key: key["created"])
    assert old["expires"] - new["created"] == pytest.approx(3600, abs=60) and new["expires"] is None
    expect(page.locator("#keys tbody tr")).to_have_count(2)
    confirm(page, page.locator("#keys tr", has_text="billing"), "Revoke")
    assert client.ask().status_code == 401
    press(page, "Remove")
    submit(page, {"Type its id to confirm": "acm"}, refusal="not acme")
    submit(page, {"Type its id to confirm": "acme"})
    page.get_by_label("Find a tenant").fill("E")
    expect(page.locator("#tenant-list")).to_contain_text("default")
    expect(page.locator("#tenant-list")).not_to_contain_text("acme")


def test_the_chosen_tenant_outlasts_a_reload_and_its_adapters_can_be_found(page, server, vlm):
    tenant(server.http, "many")
    names = [f"many-{number:02}" for number in range(51)]
    for name in names:
        server.engine.add_adapter(name, vlm.adapters["projector"], tenant="many")
    visit(page, server, "adapters")
    choose_tenant(page, "many")
    expect(page.locator("#adapter-list a")).to_have_text(names[:50])
    page.reload()
    press(page, "Next")
    expect(page.locator("#adapter-list a")).to_have_text(names[50:])
    press(page, "Add an adapter")
    submit(page, {"Name": "100%_Y", "Or a source": str(vlm.adapters["B"])})
    assert server.engine.adapter("100%_Y", "many").tenant == "many"
    for search, found in ("Y-4", names[40:50]), ("_y", ["100%_Y"]), ("0%4", []):
        page.get_by_label("Find an adapter").fill(search)
        expect(page.locator("#adapter-list a")).to_have_text(found)

    follow(page, "Playground")
    expect(page.locator("#choices label").last).to_have_text(names[-1])
    for view in "Adapters", "Usage":
        follow(page, view)
        expect(page.locator("main > section:visible")).to_have_count(1)
        choose_tenant(page, "mnay")
        expect(page.locator("#problem")).to_contain_text("mnay")
        expect(page.locator("main > section:visible")).to_have_count(0)
        page.go_back()


def test_a_tenant_rolls_out_its_own_adapter_on_a_phone(page, server, vlm):
    ours = tenant(server.http, "ours")
    theirs = tenant(server.http, "theirs")
    theirs.upload("secret", vlm.adapters["B"]).raise_for_status()
    theirs.ask(model="secret").raise_for_status()
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, server, "tenants?tenant=theirs", key="wrong")
    expect(page.get_by_role("alert")).to_have_text("That key is not valid. It may be mistyped, revoked or expired")
    sign_in(page, ours.key)
    press(page, "Add an adapter")
    choose_files(page, vlm.adapters["B"])
    page.get_by_label("Stage it").check()
    submit(page, {"Name": "mine"})
    expect(page.locator("nav").get_by_role("link")).to_have_text(["Adapters", "Usage", "Playground"])
    expect(page.locator("#adapter-list tbody tr")).to_contain_text(["mineonly staged"])

    ours.ask(model="mine@1").raise_for_status()
    follow(page, "mine")
    confirm(page, page, "Promote")
    assert server.engine.adapter("mine", "ours").current
    expect(page.locator("#results td")).to_contain_text(["Version 1", "1", "100%", "0%", "4"])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert all(cell.bounding_box()["width"] > 280 for cell in page.locator("#versions td").all())
    with page.expect_download() as download:
        press(page, "Download")
    assert "adapter_model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    follow(page, "Usage")
    expect(page.locator("#usage-list td")).to_have_text(["mine", "1", "3", "0", "4"])
    assert "secret" not in page.locator("main").inner_html()

    server.admin.delete(f"/admin/tenants/ours/keys/{ours.key_id}").raise_for_status()
    follow(page, "Adapters")
    expect(page.get_by_role("alert")).to_contain_text("Your key is no longer valid")
    assert "mine" not in page.locator("main").text_content()


def test_the_page_says_when_the_server_is_gone_and_recovers(page, server, monkeypatch):
    client = tenant(server.http, "watched")
    visit(page, server, "overview")
    expect(page.locator("nav")).to_be_visible()
    page.route("**/admin/tenants", lambda route: route.abort(), times=1)
    page.reload()
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(page.locator("#figures")).to_contain_text("EnginehealthyAdapters registered")  # still the operator's view
    client.ask(prompt=[9] * 21).raise_for_status()
    expect(page.locator("#plots")).to_contain_text(re.compile(r"KV \d+%"))
    follow(page, "Usage")
    expect(page.locator("#updated")).to_contain_text("Updated at")

    with server.down():
        expect(page.locator("#status")).to_have_text("No connection")
        expect(page.locator("#updated")).to_contain_text("Out of date")
        press(page, "Download CSV")
        expect(page.get_by_role("status")).to_have_text("The server does not answer")
        follow(page, "Overview")
        expect(page.locator("#figures")).to_contain_text("EngineunknownAdapters registered\N{EN DASH}")
        follow(page, "Usage")
    expect(page.locator("#status")).to_have_text("Engine healthy")
    expect(page.locator("#usage-list")).to_be_visible()
    expect(page.locator("#updated")).to_contain_text("Updated at")
    expect(page.locator("#problem:visible, #notice:visible")).to_have_count(0)

    follow(page, "Overview")
    requests = page.locator(".plot", has_text="Requests")
    expect(requests.locator("path.line-0")).to_have_attribute("d", re.compile("M.*M"))  # the line has a gap
    expect(requests.locator(".times span")).to_have_text([re.compile(r"\d\d:\d\d:\d\d")] * 3)
    monkeypatch.setattr(type(server.engine), "healthy", False)
    expect(page.locator("#status")).to_have_text("Engine stopped")


def test_the_playground_asks_several_adapters_about_one_picture(page, server, vlm, tmp_path):
    engine = server.engine
    tenant(server.http, "players")
    engine.add_adapter(MARKUP, vlm.adapters["tower"], tenant="players")
    picture(0).save(tmp_path / "picture.png")
    visit(page, server, "playground?tenant=players")
    page.get_by_label("Prompt").fill("What?")
    page.get_by_label("Image", exact=True).set_input_files(tmp_path / "picture.png")
    page.get_by_label("Tokens", exact=True).fill("12")
    expect(page.locator("#preview")).to_be_visible()
    press(page, "Send")
    expect(page.locator(".foot")).to_contain_text(["Cut at the token limit12 tokens, the first after"] * 3)
    assert page.locator("#answers h3").all_text_contents() == ["base", f"{MARKUP}@1", "A@1"]
    names = ["base", MARKUP, "A"]
    messages = says(encoded(picture(0)), "What?")
    expected = [engine.chat(messages, name, max_tokens=12, temperature=0, tenant="players").text for name in names]
    assert page.locator(".answer").all_text_contents() == expected and len(set(expected)) == 3

    for name in names[:2]:
        page.get_by_label(name).uncheck()
    page.get_by_label("Tokens", exact=True).fill(str(len(MARKUP)))
    with saying(engine, MARKUP):
        press(page, "Send")
        expect(page.locator(".answer")).to_have_text([MARKUP])
        expect(page.locator("#send")).to_be_enabled()

    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=half))
    press(page, "Send")
    expect(page.locator("#answers")).to_have_text("AHalfThe connection closed before the answer ended")


def test_six_waiting_answers_leave_the_overview_live_and_can_be_stopped(page, server, vlm):
    def open_requests():
        return len(server.admin.get("/admin/requests").json()["data"])

    tenant(server.http, "patient")
    for name in "bcdefg":
        server.engine.add_adapter(name, vlm.adapters["B"], tenant="patient")
    visit(page, server, "playground?tenant=patient&models=b,c,d,e,f,g")
    page.get_by_label("Prompt").fill("What?")
    server.engine.pause()
    try:
        press(page, "Send")
        expect(page.locator(".foot.waiting")).to_have_count(6)
        follow(page, "Overview")
        expect(page.locator("#plots")).to_contain_text("waiting 5")
        follow(page, "Playground")
        press(page, "Stop")
        expect(page.locator(".foot")).to_have_text(["Stopped"] * 6)
    finally:
        server.engine.resume()
    eventually(lambda: not open_requests())


def test_the_overview_covers_every_replica(page, start, lm, tmp_path):
    engines = [start(lm, [name], state_dir=tmp_path) for name in "AB"]
    with serving(engines[0]) as http, serving(engines[1]):
        assert page.goto(f"{http.base_url}/console").status == 200
        expect(page.locator("#figures")).to_contain_text("Adapters registered2On the host2")
