"""The manual's web app, under gunicorn's forked workers."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

import mf_torch

PAGE = Path(__file__).parents[1] / "docs/serving.md"


def test_the_workers_answer_as_the_model_does(tmp_path):
    model = mf_torch.train(epochs=2, **{"ranker.k": 16, "ranker.lambda": 0.02})
    model.save(tmp_path / "current")
    app = re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "app.py").write_text(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = ["--preload", "--workers=2", f"--bind=fd://{listener.fileno()}", "app:app"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *words], cwd=tmp_path, pass_fds=[listener.fileno()]
        )
        port = listener.getsockname()[1]

    def get(path):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.get(f"http://127.0.0.1:{port}/{path}", timeout=60)

    try:
        with ThreadPoolExecutor(4) as pool:
            answers = [*pool.map(get, [f"recommend/{user}" for user in range(1, 9)])]
        for user, answer in enumerate(answers, 1):
            assert [row["item"] for row in answer.json()] == [*model.recommend(user)["item"]]
        assert all("War" in row["title"] for row in get("recommend/7?where=genre=war epic").json())
        assert get("recommend/nobody").json()[0]["ratings"] == model.item_counts.max()
        assert get("similar/99999").status_code == 400
    finally:
        server.terminate()
        server.wait()
