"""The manual's `sh` and `python` blocks run. Its `bash` blocks, which need more, are parsed."""

import re
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from mf_torch import config
from mf_torch.cli.arguments import parse_arguments
from mf_torch.cli.main import main
from mf_torch.cli.train_command import TrainCommand
from mf_torch.training.validation import list_known_keys, validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def run(line):
    words = shlex.split(line, comments=True)
    if words[:1] != ["mf-torch"]:
        subprocess.run(line, shell=True, check=True)
    elif ">" in words:
        with Path(words[-1]).open("w") as file, redirect_stdout(file):
            main(words[1:-2])
    else:
        main(words[1:])


def parse(line):
    words = shlex.split(line, comments=True)
    program = next((n for n, word in enumerate(words) if word in ("mf-torch", "mf_torch")), None)
    if program is None:
        subprocess.run(["bash", "-n", "-c", line], check=True)
    elif words[program + 1] == "train":
        typed = [word for word in words[program + 2 :] if word != "-m"]
        command = TrainCommand.parse(typed, None, "-m" in words)
        assert set(command.keys) & {"resume"} or validate(config.resolve_config(command.composed))
    else:
        parse_arguments(words[program + 1 :])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_work_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    names = {"__name__": "__main__"}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, names)
        elif language in ("sh", "bash"):
            for line in block.replace("\\\n", " ").splitlines():
                (run if language == "sh" else parse)(line)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_every_key_is_documented_once():
    tables = [page.read_text("utf-8").split("\n\n") for page in PAGES]
    rows = [
        row
        for page in tables
        for table in page
        if table.startswith("| Key |")
        for row in table.splitlines()
    ]
    documented = [key for row in rows for key in re.findall(r"`([\w.]+)`", row.split("|")[1])]
    assert sorted(documented) == sorted(list_known_keys())
