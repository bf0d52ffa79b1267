"""The console, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.engines import eventually
from tests.support.pictures import encoded, picture, says
from tests.support.scripted import saying
from tests.support.serving import serving
from tests.support.tenants import ADMIN, tenant

MARKUP = '<img src=x onerror="window.hacked=1"><b>&amp;/?#'

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser):
    """Afterwards: no script failed, nothing was asked of another server, and no markup became an element."""
    context, errors, urls, origins = browser.new_context(), [], [], set()
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if "Content Security" in message.text else None)
    page.on("request", lambda request: urls.append(request.url))

    def visit(http, key=None):
        origins.add(f"{http.base_url}/")
        assert page.goto(f"{http.base_url}/console").status == (401 if key else 200)
        if key:
            page.get_by_label("Key").fill(key)
            page.get_by_role("button", name="Sign in").click()
        return page

    yield visit
    assert not errors and all(url.startswith((*origins, "data:")) for url in urls)
    assert page.evaluate("window.hacked") is None and page.locator("b, img:not(#preview)").count() == 0
    context.close()


def upload(page, name, folder):
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Files of a PEFT folder").set_input_files(sorted(folder.iterdir()))
    page.get_by_role("button", name="Upload").click()


def test_an_operator_uploads_rolls_back_and_watches(visit, start, lm, tmp_path):
    engine = start(lm, ["A"])
    with serving(engine, admin="boss") as http:
        page = visit(http, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("valid key")
        page.get_by_label("Key").fill("boss")
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#figures")).to_contain_text("Adapters registered1")

        page.get_by_role("link", name="Adapters").click()
        for version, name in enumerate("BC", 1):
            upload(page, MARKUP, lm.adapters[name])
            expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP} is at version {version}")
        cells = page.locator("#adapter-rows tr").first.get_by_role("cell")
        expect(cells).to_contain_text([MARKUP, "2", "40", "MiB", "host"])
        cells.get_by_role("button", name="Versions").click()
        page.get_by_role("button", name="Roll back to 1").click()
        expect(cells.nth(2)).to_have_text("3")
        assert engine.adapter(MARKUP).version == 1
        (tmp_path / "adapter_config.json").write_text("{")
        (tmp_path / "adapter_model.safetensors").write_bytes(b"")
        upload(page, "broken", tmp_path)
        expect(page.locator("#notice.failed")).to_contain_text("adapter_config.json")

        page.get_by_role("link", name="Overview").click()
        client = tenant(http, "acme", limits={"max_concurrent": 7})
        for _ in range(2):
            client.ask(model=MARKUP, prompt=[9] * 21).raise_for_status()
        expect(page.locator("#plots")).to_contain_text("KV 48%")
        line = page.locator("polyline").first
        eventually(lambda: len({point.split(",")[1] for point in line.get_attribute("points").split()}) > 1)
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("#tenant-rows")).to_contain_text("max concurrent 7")
        expect(page.locator("#usage-rows td")).to_have_text(["acme", MARKUP, "2", "42", "20", "8"])
        page.reload()
        page.get_by_role("link", name="Adapters").click()
        expect(cells.nth(4)).to_have_text("device")


def test_a_tenant_sees_only_its_own(visit, start, lm):
    with serving(start(lm, ["A"]), admin="boss") as http:
        ours, theirs = tenant(http, "ours"), tenant(http, "theirs")
        theirs.upload("secret", lm.adapters["B"]).raise_for_status()
        theirs.ask(model="secret").raise_for_status()
        page = visit(http, ours.key)
        upload(page, "mine", lm.adapters["C"])
        expect(page.locator("#adapter-rows tr")).to_contain_text(["mine"])
        expect(page.get_by_role("link")).to_have_text(["Adapters", "Usage", "Playground"])
        page.get_by_role("link", name="Playground").click()
        expect(page.locator("#choices label")).to_have_text(["base", "A", "mine"])
        assert "secret" not in page.content() and "theirs" not in page.content()
        assert http.get("/admin/adapters/mine?tenant=ours", headers=ADMIN).is_success
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Key")).to_be_visible()


def test_the_playground_asks_several_adapters_about_one_picture(visit, start, vlm, tmp_path):
    engine = start(vlm, ["A"])
    engine.add_adapter(MARKUP, vlm.adapters["tower"])
    picture(0).save(tmp_path / "picture.png")
    with serving(engine) as http:
        page = visit(http)
        page.get_by_role("link", name="Playground").click()
        page.get_by_label("Prompt").fill("What?")
        page.get_by_label("Image", exact=True).set_input_files(tmp_path / "picture.png")
        page.get_by_label("Tokens", exact=True).fill("12")
        expect(page.locator("#preview")).to_be_visible()
        expect(page.locator("#choices label")).to_have_count(3)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answers .quiet")).to_contain_text(["tokens, the first after"] * 3)
        names = ["base", MARKUP, "A"]
        assert page.locator("#answers h3").all_text_contents() == names
        messages = says(encoded(picture(0)), "What?")
        expected = [engine.chat(messages, name, max_tokens=12, temperature=0).text for name in names]
        assert page.locator(".answer").all_text_contents() == expected and len(set(expected)) == 3

        for name in names[:2]:
            page.get_by_label(name).uncheck()
        page.get_by_label("Tokens", exact=True).fill(str(len(MARKUP)))
        with saying(engine, MARKUP):
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".answer")).to_have_text([MARKUP])


def test_the_overview_covers_every_replica(visit, start, lm, tmp_path):
    engines = [start(lm, [name], state_dir=tmp_path) for name in "AB"]
    with serving(engines[0]) as http, serving(engines[1]):
        expect(visit(http).locator("#figures")).to_contain_text("Adapters registered2On the host2")
