import pytest

from mf_torch.io.formats import columnar, text
from mf_torch.io.schema import id_column
from mf_torch.option_formatting import use_interface


@pytest.fixture
def write(tmp_path):
    """Return a function that writes `content` unchanged to `name`, and returns the path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_batches(monkeypatch):
    """Reduce the batch sizes, so that a small input streams in several batches."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 512)
    monkeypatch.setattr(columnar, "BATCH_ROWS", 50)
    monkeypatch.setattr(id_column, "MERGE_SIZE", 30)


@pytest.fixture(autouse=True)
def _train_interface():
    with use_interface("train"):
        yield
