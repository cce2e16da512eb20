import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)


@pytest.fixture
def tensorboard_url(working_directory, command):
    command(
        "train", "-m", "data.path=ratings.csv", "solver=sgd,svd", "k=4", "hydra.sweep.dir=sweep"
    )
    options = ["--logdir=sweep", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(
                match[0] for line in server.stderr if (match := re.search(r"http://127\S+", line))
            )
        finally:
            server.terminate()


@pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium on the PATH")
def test_tensorboard_shows_a_sweeps_curves_and_hyperparameters(tensorboard_url):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
            viewport={"width": 1800, "height": 1000}
        )
        page.route(lambda url: not url.startswith(tensorboard_url), lambda route: route.abort())
        page.goto(f"{tensorboard_url}#custom_scalars")
        charts = page.locator("tf-custom-scalar-multi-line-chart-card")
        expect(charts).to_contain_text(["train and test", "validation and test"])
        for chart in charts.all():
            lines = chart.locator("path.line, .line path[d], path[class*=line]")
            expect(lines.first).to_be_attached()

        page.goto(f"{tensorboard_url}#hparams")
        table = page.locator("tf-hparams-table-view")
        for text in ["solver=sgd", "solver=svd", "gamma", "final/valid_rmse", "final/test_rmse"]:
            expect(table).to_contain_text(text)
