"""`workbench lab`, and the notebooks in a real browser."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
from scipy.io import wavfile

import workbench as wb
from tests.conftest import GPU, ROOT
from tests.helpers import missing, need
from tests.speech import RATE, SAMPLES, TEXT


@pytest.fixture
def lab(tmp_path):
    """`workbench lab` on a copy of the notebooks, under a configuration that would let anybody in."""
    need("jupyterlab")
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    private = {name: str(tmp_path / name) for name in names}
    (tmp_path / names[0]).mkdir()
    (tmp_path / names[0] / "jupyter_server_config.json").write_text('{"IdentityProvider": {"token": ""}}')
    (settings := tmp_path / names[2] / "@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "workbench", "lab", "--no-browser", "--folder", tmp_path / "notebooks"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, env=os.environ | private, cwd=ROOT, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while not (found := re.search(r"(http://127\.0\.0\.1:\d+)/lab/tree/00_\S+token=(\w{32,})\s", log.read_text())):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield found.groups()
    finally:
        server.terminate()
        server.wait(60)


def test_lab_wants_its_token(lab):
    address, token = lab
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="403"):
        direct.open(f"{address}/api/contents")
    assert b"03_fusion.ipynb" in direct.open(f"{address}/api/contents?token={token}").read()


@contextlib.contextmanager
def run_in_a_browser(request, name, panel):
    """The page of a notebook that has run as far as a panel, and is scrolled to it."""
    browsers = (os.environ.get("WORKBENCH_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, browsers)), None)):
        missing("there is no Chromium on PATH or in WORKBENCH_BROWSER")
    playwright = need("playwright.sync_api")
    address, token = request.getfixturevalue("lab")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1320, "height": 1080})
        page.set_default_timeout(240_000)
        page.goto(f"{address}/lab/tree/{name}.ipynb?token={token}&reset")
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        page.wait_for_function(f"{kernel}?.status === 'idle'")
        script = """async (panel) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            const index = notebook.model.toJSON().cells.findIndex(cell => cell.source.includes(panel));
            notebook.activeCellIndex = index + 1;
            await jupyterapp.commands.execute('notebook:run-all-above');
            await notebook.scrollToItem(index, 'start');
            return notebook.model.toJSON().cells.slice(0, index + 1).every(cell => cell.cell_type !== 'code'
                || (cell.execution_count && cell.outputs.every(output => output.output_type !== 'error')));
        }"""
        assert page.evaluate(script, panel)
        yield page, playwright.expect
        browser.close()


def upload_and_download(page, expect, folder):
    def choose(name):
        page.locator("input[accept^=audio]").set_input_files(folder / name)

    (folder / "notes.wav").write_text("not audio")
    page.get_by_label("Text", exact=True).fill(TEXT.upper())
    choose("notes.wav")
    expect(page.get_by_text("notes.wav cannot be read as audio")).to_be_visible(timeout=60_000)
    expect(page.locator(".wb-stage").first).to_be_hidden()

    late = np.concatenate([np.zeros(RATE, np.float32), SAMPLES])
    wavfile.write(folder / "large.wav", 12 * RATE, np.tile(late.repeat(12)[:, None], 2))
    assert (folder / "large.wav").stat().st_size > 12e6
    choose("large.wav")
    expect(page.get_by_text("large.wav is ready")).to_be_visible(timeout=60_000)
    expect(page.get_by_label("Language", exact=True)).to_have_value("Detect")
    page.get_by_role("button", name="Align", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="json", exact=True).click()
    assert download.value.suggested_filename == "large.aligned.json"
    found = wb.Alignment.load(download.value.path())
    assert ([word.text for word in found.words], found.language) == (TEXT.upper().split(), "en")
    assert found.duration == pytest.approx(len(late) / RATE, abs=0.01)


def test_words_play_and_move_and_a_large_upload_is_aligned_and_downloaded_in_a_browser(request, tiny, tmp_path):
    with run_in_a_browser(request, "04_whisper_alignment", "TimelinePanel") as (page, expect):
        page.get_by_role("button", name="Next", exact=True).click()
        expect(page.locator(".wb-transcript .wb-chosen.wb-lost")).to_contain_text("Nobody", timeout=60_000)
        before = page.get_by_text("are not placed.").inner_text()
        page.get_by_role("button", name="▶", exact=True).click()
        expect(page.get_by_text("are not placed.")).not_to_have_text(before, timeout=60_000)

        page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(3, 'start')")
        stage = page.locator(".wb-stage").first
        word, playhead = stage.locator(".wb-lane button", has_text="Dashwood"), stage.locator(".wb-playhead")
        start, end = map(float, re.search(r"([\d.]+) to ([\d.]+) s", word.get_attribute("title")).groups())
        playhead.evaluate("""head => {
            window.places = [];
            new MutationObserver(() => head.style.display === 'block' && places.push(parseFloat(head.style.left)))
                .observe(head, {attributes: true});
            const start = AudioBufferSourceNode.prototype.start;
            AudioBufferSourceNode.prototype.start = function () {
                window.played = Array.from(this.buffer.getChannelData(0));
                start.call(this);
            };
        }""")
        word.click()
        page.wait_for_function("new Set(places).size > 1")
        expect(playhead).to_be_hidden(timeout=60_000)
        assert page.evaluate("played") == SAMPLES[round(start * RATE) : round(end * RATE)].tolist()
        places = [percent / 100 * len(SAMPLES) / RATE for percent in page.evaluate("places")]
        assert start - 1e-3 <= places[0] < places[-1] <= end + 1e-3

        before = word.get_attribute("style")
        page.get_by_role("button", name="whisper", exact=True).click()
        expect(page.get_by_text("by the whisper method")).to_be_visible(timeout=60_000)
        expect(word).not_to_have_attribute("style", before)
        upload_and_download(page, expect, tmp_path)


def test_ticks_turn_the_probes_green_in_a_browser(request):
    with run_in_a_browser(request, "01_environment", "WorkaroundPanel") as (page, expect):
        page.get_by_label("fft_on_cpu").check()
        expect(page.get_by_text("7 of 11 probes fail")).to_be_visible(timeout=60_000)
        page.get_by_role("button", name="Tick all").click()
        expect(page.get_by_text("0 of 11 probes fail")).to_be_visible(timeout=60_000)


def test_a_slider_changes_the_curve_of_the_matrix_vector_kernel_in_a_browser(request):
    with run_in_a_browser(request, "05_blas_dispatch", "LinearPanel") as (page, expect):
        listing = page.locator(".jp-OutputArea pre", has_text="def gemv_kernel").first
        expect(listing).to_have_css("white-space", "pre")
        expect(listing).to_have_css("overflow-x", "auto")
        before = page.get_by_text("Recorded: one row").inner_text()
        page.locator(".noUi-handle").first.focus()
        page.keyboard.press("ArrowRight")
        expect(page.get_by_text("'outputs': 2")).to_be_visible(timeout=60_000)
        assert page.get_by_text("Recorded: one row").inner_text() != before


def test_a_slider_changes_the_measurement_in_a_browser(request):
    """With WORKBENCH_SCREENSHOT=docs/lab.png, this also takes the README's picture."""
    with run_in_a_browser(request, "03_fusion", "TuningPanel") as (page, expect):
        status, picture = page.get_by_text("of float64."), page.locator("img.widget-image").first
        before = status.inner_text(), picture.get_attribute("src")
        knob, value = re.search(r"config=\{'(\w+)': (\d+)", before[0]).groups()
        assert knob == ("block" if GPU else "tile")
        page.locator(".noUi-handle").first.focus()
        page.wait_for_timeout(2000)  # on two cores, drawing the page or searching it would slow the kernel
        page.keyboard.press("ArrowLeft")
        page.wait_for_timeout(3000)
        expect(status).to_contain_text(f"'{knob}': {int(value) // 2}", timeout=60_000)
        assert picture.get_attribute("src") != before[1]

        page.get_by_role("button", name="Sweep").click()
        page.get_by_text("wb.accelerate(model, config=").wait_for()
        if path := os.environ.get("WORKBENCH_SCREENSHOT"):
            page.locator(".jp-Cell", has=status).evaluate("cell => cell.scrollIntoView()")
            page.wait_for_timeout(1500)
            page.screenshot(path=path)
