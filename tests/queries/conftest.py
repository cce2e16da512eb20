import pytest

from tests.queries.models import make_random_model

TITLES = {
    "1": "Star Wars (1977)",
    "2": "Matrix, The (1999)",
    "3": "Matrix Reloaded, The (2003)",
    "4": "Amélie à Noël, señor (2016)",
    "5": "=SUM(1,2) (1999)",
    "6": "7 (2007)",
    "7": "2001: A Space Odyssey (1968)",
    "8": "[bold]Loud[/bold] \x1b[31mand\nred",
    "9": "千と千尋の神隠し (2001)",
    "never-rated": "Lost Film (1927)",
}


@pytest.fixture
def model():
    """Users and items "0" were never trained."""
    users, items = ([str(row) for row in range(count)] for count in (30, 50))
    return make_random_model(users=users, items=items, titles=TITLES)


@pytest.fixture
def saved(model, tmp_path, monkeypatch):
    """The model as the only run under the working directory's outputs/."""
    monkeypatch.chdir(tmp_path)
    model.save("outputs/run/model")
    return tmp_path / "outputs/run/model"
