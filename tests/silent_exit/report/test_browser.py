"""The page in real Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""

# The report's policy admits no script but its own, so a second page drives it through a frame.
DRIVER = """<meta charset="utf-8"><iframe width="1100" height="900" src="report.html"></iframe><pre id="seen"></pre>
<script>
addEventListener("load", () => {
  const page = frames[0].document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent);
  const choose = (name, text) => {
    const select = page.querySelector(`select[name=${name}]`);
    select.selectedIndex = [...select.options].findIndex((option) => option.textContent === text);
    select.dispatchEvent(new Event("change"));
    return page.getElementById("count").textContent;
  };
  const seen = {
    title: page.title, scripts: all("script").length, injected: all("b, i, u, [onerror]").length,
    images: all("img").map((image) => image.naturalWidth), headings: texts("h2"), notices: texts(".notice"),
    arms: texts("select[name=arm] option").slice(1), counts: [page.getElementById("count").textContent],
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    outside: all("[src], [href]").map((node) => node.getAttribute("src") ?? node.getAttribute("href"))
      .filter((address) => !/^(data:|#)/.test(address)),
  };
  page.getElementById("more").click();
  seen.counts.push(page.getElementById("count").textContent);
  seen.counts.push(choose("arm", seen.arms[0]), choose("step", "11"), choose("stop_reason", "silent"));
  seen.said = texts(".model");
  document.getElementById("seen").textContent = JSON.stringify(seen);
});
</script>"""


@pytest.fixture(scope="module")
def page_state(injection_study, tmp_path_factory):
    driver = injection_study["directory"] / "driver.html"
    driver.write_bytes(DRIVER.encode())
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path_factory.mktemp('c')}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run([CHROMIUM, *flags, f"file://{driver}"], capture_output=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom.decode())[1]))


def test_markup_in_a_transcript_or_a_name_stays_text(page_state, injection_study):
    assert (page_state["title"], page_state["scripts"], page_state["injected"]) == ("<b>study</b> · silent-exit", 2, 0)
    assert page_state["said"] == [injection_study["message"]] and page_state["arms"] == injection_study["arms"]
    assert any("-out of <u>memory</u>" in notice for notice in page_state["notices"])


def test_the_page_is_complete_offline_with_verdicts_first(page_state):
    assert page_state["headings"][:2] == ["Verdicts", "Reward and exits"]
    assert len(page_state["images"]) == 4 and all(page_state["images"])
    assert not page_state["outside"] and not page_state["overflows"]


def test_transcripts_filter_by_arm_step_and_stop_reason(page_state):
    assert page_state["counts"] == ["6 of 12", "12 of 12", "4 of 4", "2 of 2", "1 of 1"]
