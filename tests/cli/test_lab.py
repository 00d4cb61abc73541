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

KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


@pytest.fixture
def lab(tmp_path):
    """`workbench lab` on a copy of the notebooks, under a configuration that would let anybody in."""
    need("jupyterlab")
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    names += ("JUPYTER_DATA_DIR",)  # for the signatures of trusted notebooks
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
def run_in_a_browser(request, name, panel, without=()):
    """The page of a notebook that has run as far as a panel, and is scrolled to it. nbval runs the cells `without`."""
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
        page.wait_for_function(f"{KERNEL}?.status === 'idle'")
        script = """async ([panel, without]) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            without.forEach(index => notebook.model.cells.get(index).sharedModel.setSource('pass'));
            const index = notebook.model.toJSON().cells.findIndex(cell => cell.source.includes(panel));
            notebook.activeCellIndex = index + 1;
            await jupyterapp.commands.execute('notebook:run-all-above');
            await notebook.scrollToItem(index, 'start');
            return notebook.model.toJSON().cells.slice(0, index + 1).every(cell => cell.cell_type !== 'code'
                || (cell.execution_count && cell.outputs.every(output => output.output_type !== 'error')));
        }"""
        assert page.evaluate(script, [panel, list(without)])
        yield page, playwright.expect
        browser.close()


def shown(page, text):
    """A panel's text is also in its hidden still copy."""
    return page.get_by_text(text).locator("visible=true")


def upload_and_download(page, expect, folder):
    def choose(name):
        page.locator("input[accept^=audio]").set_input_files(folder / name)

    (folder / "notes.wav").write_text("not audio")
    page.get_by_label("Text", exact=True).fill(TEXT.upper())
    choose("notes.wav")
    expect(shown(page, "notes.wav cannot be read as audio")).to_be_visible(timeout=60_000)
    expect(page.locator(".wb-stage").first).to_be_hidden()

    late = np.concatenate([np.zeros(RATE, np.float32), SAMPLES])
    wavfile.write(folder / "large.wav", 12 * RATE, np.tile(late.repeat(12)[:, None], 2))
    assert (folder / "large.wav").stat().st_size > 12e6
    choose("large.wav")
    expect(shown(page, "large.wav is ready")).to_be_visible(timeout=60_000)
    expect(page.get_by_label("Language", exact=True)).to_have_value("Detect")
    page.get_by_role("button", name="Align", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="json", exact=True).click()
    assert download.value.suggested_filename == "large.aligned.json"
    found = wb.Alignment.load(download.value.path())
    assert ([word.text for word in found.words], found.language) == (TEXT.upper().split(), "en")
    assert found.duration == pytest.approx(len(late) / RATE, abs=0.01)


def test_words_play_and_move_and_a_large_upload_is_aligned_and_downloaded_in_a_browser(request, tiny, tmp_path):
    with run_in_a_browser(request, "04_whisper_alignment", "TimelinePanel", without=(5, 7, 9)) as (page, expect):
        page.get_by_role("button", name="Next", exact=True).click()
        expect(page.locator(".wb-transcript .wb-chosen")).to_contain_text("untranscribed: ", timeout=60_000)
        page.get_by_role("button", name="Next", exact=True).click()
        expect(page.locator(".wb-transcript .wb-chosen.wb-lost")).to_contain_text("Nobody", timeout=60_000)
        before = shown(page, "are not placed.").inner_text()
        page.get_by_role("button", name="▶", exact=True).click()
        expect(shown(page, "are not placed.")).not_to_have_text(before, timeout=60_000)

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
        expect(shown(page, "by the whisper method")).to_be_visible(timeout=60_000)
        expect(word).not_to_have_attribute("style", before)
        upload_and_download(page, expect, tmp_path)


@pytest.mark.matrix
def test_ticks_turn_the_probes_green_in_a_browser(request):
    with run_in_a_browser(request, "01_environment", "WorkaroundPanel") as (page, expect):
        page.get_by_label("fft_on_cpu").check()
        expect(shown(page, "7 of 11 probes fail")).to_be_visible(timeout=60_000)
        page.get_by_role("button", name="Tick all").click()
        expect(shown(page, "0 of 11 probes fail")).to_be_visible(timeout=60_000)


@pytest.mark.matrix
def test_a_slider_changes_the_curve_of_the_matrix_vector_kernel_in_a_browser(request):
    with run_in_a_browser(request, "05_blas_dispatch", "LinearPanel") as (page, expect):
        before = shown(page, "Recorded: one row").inner_text()
        page.locator(".noUi-handle").first.focus()
        page.keyboard.press("ArrowRight")
        expect(shown(page, "config = {'outputs': 2")).to_be_visible(timeout=60_000)
        assert shown(page, "Recorded: one row").inner_text() != before


@pytest.mark.matrix
def test_a_slider_a_typed_shape_and_a_stopped_sweep_in_a_browser(request):
    """With WORKBENCH_SCREENSHOT=docs/lab.png, this also takes the README's picture."""
    with run_in_a_browser(request, "03_fusion", "TuningPanel", without=(3, 5, 7, 11)) as (page, expect):
        listing = page.locator(".jp-OutputArea pre", has_text="def polyphase_kernel").first
        expect(listing).to_have_css("white-space", "pre")
        expect(listing).to_have_css("overflow-x", "auto")
        panel = page.locator(".widget-vbox", has=page.get_by_role("button", name="Measure again"))
        status, picture = panel.get_by_text("alias_free_snake passes with"), panel.locator("img.widget-image").first
        before = status.inner_text(), picture.get_attribute("src")
        if path := os.environ.get("WORKBENCH_SCREENSHOT"):  # from the cell's code down to the speed-up
            (cell := page.locator(".jp-Cell", has=panel)).evaluate("cell => cell.scrollIntoView()")
            page.wait_for_timeout(1500)
            box, last = cell.bounding_box(), panel.get_by_text("times as fast as").bounding_box()
            left = cell.locator(".jp-InputArea-editor").bounding_box()["x"] - 8
            size = {"width": box["x"] + box["width"] - left, "height": last["y"] + last["height"] - box["y"]}
            page.screenshot(path=path, clip={"x": left, "y": box["y"], **size})
        knob, value = re.search(r"\{'(\w+)': (\d+)", before[0]).groups()
        assert knob == ("block" if GPU else "tile")
        page.locator(".noUi-handle").first.focus()
        page.keyboard.press("ArrowLeft")
        expect(status).to_contain_text(f"'{knob}': {int(value) // 2}", timeout=60_000)
        assert picture.get_attribute("src") != before[1]
        page.keyboard.press("ArrowRight")
        expect(panel.get_by_text("Measured earlier")).to_be_visible(timeout=60_000)

        sweep, stop = (panel.get_by_role("button", name=name, exact=True) for name in ("Sweep", "Stop"))
        sweep.dblclick()
        panel.get_by_text(re.compile(r"^[1-9] of \d+$")).wait_for()
        stop.click()
        panel.get_by_text("stopped after").wait_for()
        expect(stop).to_be_hidden()
        panel.get_by_label("new shape").fill("1 x 48 x 40001")
        page.keyboard.press("Enter")
        expect(panel.get_by_label("shape", exact=True)).to_have_value("(1, 48, 40001)", timeout=60_000)
        expect(panel.get_by_text("stopped after")).to_be_visible()


@pytest.mark.matrix
def test_your_kernel_is_heard_and_tuned_and_its_last_result_outlives_the_kernel_in_a_browser(request, tmp_path):
    need("triton")
    with run_in_a_browser(request, "07_your_kernel", "TuningPanel(bench)") as (page, expect):
        expect(page.locator("audio")).to_have_count(3)
        assert page.locator("audio").last.evaluate("async sound => (await sound.play(), sound.duration)") > 2
        page.locator(".noUi-handle").first.focus()
        page.keyboard.press("ArrowRight")
        result = shown(page, "snake passes with {'BLOCK': 2048")
        expect(result).to_have_count(1, timeout=60_000)
        page.get_by_role("button", name="Sweep", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="json", exact=True).click()
        assert len(wb.bench.load_sweep(download.value.path()).rows) == 15

        # Without the cells that have not run, the notebook is trusted, and so JupyterLab tries to show its widgets.
        model = "jupyterapp.shell.currentWidget.model.sharedModel"
        page.evaluate(f"{model}.deleteCellRange(12, {model}.cells.length)")
        page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        page.reload()
        page.wait_for_function(f"{KERNEL}?.status === 'idle'")
        page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(11, 'start')")
        expect(page.get_by_text("Run the cell to get the controls back").first).to_be_visible(timeout=60_000)
        expect(result).to_have_count(1)
        expect(page.get_by_text("pass it to your function")).to_be_visible()
        page.get_by_text("model not found").wait_for(state="attached", timeout=60_000)
        expect(page.get_by_text("model not found")).to_be_hidden()
