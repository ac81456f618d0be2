"""The two loops that import nothing of ours, and the way back from each."""

import functools
import http.server
import re
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from export.stock import Stock
from oracles import assert_close, normal, stock_onnxruntime
from safetensors.numpy import load_file

import stageline as sl

EXAMPLES = Path(__file__).parents[2] / "examples"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
DRIVER = """
import { chromium } from "playwright-core";
const browser = await chromium.launch({ executablePath: process.argv[2] });
const page = await browser.newPage();
await page.goto(process.argv[3]);
await page.getByText(/^(Done|Failed)/).waitFor({ timeout: 200000 });
console.log(await page.textContent("#status"));
if (await page.isVisible("#save")) {
  const [download] = await Promise.all([page.waitForEvent("download"), page.click("#save")]);
  await download.saveAs("state.safetensors");
  await page.screenshot({ path: "page.png" });
}
await browser.close();
"""


def export_digits(folder):
    runpy.run_path(str(EXAMPLES / "anywhere/export_digits.py"))["main"](folder)


def test_the_python_loop(tmp_path):
    export_digits(tmp_path / "step")
    np.savez(tmp_path / "data.npz", images=normal(70, 1, 28, 28), labels=np.arange(70, dtype=np.int32) % 10)
    command = [sys.executable, EXAMPLES / "anywhere/loop.py", "step", "data.npz", "state.safetensors"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert printed.splitlines()[-1].startswith("update 3: loss ")
    sl.merge_state(tmp_path / "step", tmp_path / "state.safetensors", tmp_path / "tuned.onnx")
    stock, feeds = Stock(tmp_path / "step"), {"images": normal(3, 1, 28, 28), "labels": np.arange(3)}
    stock.state = load_file(tmp_path / "state.safetensors")
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", feeds)["logits"], stock.predict(feeds)["logits"])


@pytest.mark.slow
@pytest.mark.skipif(not (BROWSER and shutil.which("npm")), reason="needs Chromium and Node.js")
def test_the_page_learns_the_digits(tmp_path, shared):
    shutil.copytree(shared("mnist"), tmp_path / "mnist")
    shutil.copy(EXAMPLES / "anywhere/index.html", tmp_path)
    export_digits(tmp_path / "step")
    install = ["npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit"]
    subprocess.run([*install, "onnxruntime-web@1", "playwright-core@1"], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "drive.mjs").write_text(DRIVER)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["node", "drive.mjs", BROWSER, f"http://127.0.0.1:{server.server_port}/"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout.startswith("Done"), result.stdout + result.stderr[-2000:]
    shown = float(re.search(r"([\d.]+)%", result.stdout)[1]) / 100
    assert shown >= 0.9

    sl.merge_state(tmp_path / "step", tmp_path / "state.safetensors", tmp_path / "tuned.onnx")
    _, (images, labels) = runpy.run_path(str(EXAMPLES / "digits.py"))["load"](tmp_path / "mnist")
    logits = stock_onnxruntime(tmp_path / "tuned.onnx", {"images": images, "labels": labels.astype(np.int64)})["logits"]
    assert (logits.argmax(1) == labels).mean() == pytest.approx(shown, abs=0.002)
