import faiss
import numpy as np
import pandas as pd
import pytest

import mf_torch
from mf_torch import UserError
from mf_torch.storage import export
from tests.planted import make_low_rank_ratings
from tests.queries.models import make_random_model


def read_npz(path):
    with np.load(path, allow_pickle=False) as file:
        sides = [
            pd.DataFrame(file[f"{side}_factors"], file[f"{side}_ids"])
            .add_prefix("factor_")
            .assign(bias=file[f"{side}_bias"], ratings=file[f"{side}_counts"])
            for side in ("user", "item")
        ]
        return *sides, file["mean"], file["scale"], file["min_ratings"]


def read_table(path):
    table = pd.read_csv(path, dtype={"id": str}) if path.suffix == ".csv" else pd.read_parquet(path)
    sides = [table[table["kind"] == side].set_index("id") for side in ("user", "item")]
    first_row = table.iloc[0]
    return (
        *sides,
        first_row["mean"],
        (first_row["scale_min"], first_row["scale_max"]),
        first_row["min_ratings"],
    )


@pytest.mark.parametrize("suffix", [".npz", ".parquet", ".csv"])
def test_an_export_alone_reproduces_predictions_and_neighbours(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(export, "_BLOCK_ROWS", 16)
    model = make_random_model(min_ratings=9)
    path = tmp_path / f"model{suffix}"
    model.export(path)
    users, items, mean, scale, minimum = (read_npz if suffix == ".npz" else read_table)(path)
    assert items.index.tolist() == [str(number) for number in range(1, 51)]

    user = users["ratings"].idxmax()
    factors = items.filter(like="factor_")
    scores = mean + users["bias"][user] + items["bias"] + factors @ users[factors.columns].loc[user]
    np.testing.assert_allclose(scores.clip(*scale), model.predict(user, items.index), atol=1e-5)

    item = items["ratings"].idxmax()
    unit = factors.div(np.linalg.norm(factors, axis=1), axis=0)[items["ratings"] >= minimum]
    nearest = (unit @ unit.loc[item]).drop(item).nlargest(10)
    assert nearest.index.tolist() == model.similar(item)["item"].tolist()


def test_only_csv_alters_titles(model, tmp_path):
    for name in ("a.npz", "a.parquet", "a.csv"):
        model.export(tmp_path / name)
    with np.load(tmp_path / "a.npz") as file:
        assert file["item_titles"][5] == "=SUM(1,2) (1999)"
    assert read_table(tmp_path / "a.parquet")[1]["title"]["5"] == "=SUM(1,2) (1999)"
    assert read_table(tmp_path / "a.csv")[1]["title"]["5"] == "'=SUM(1,2) (1999)"


def test_export_replaces_a_file_only_with_overwrite(model, tmp_path):
    path = tmp_path / "existing.csv"
    path.write_text("existing content")
    with pytest.raises(UserError, match="overwrite=True"):
        model.export(path)
    assert path.read_text() == "existing content"
    model.export(path, overwrite=True)
    assert path.read_text().startswith("kind,id,title")


def test_unknown_extension_is_rejected(model, tmp_path):
    with pytest.raises(UserError, match=r"\.npz, \.parquet or \.csv"):
        model.export(tmp_path / "model.pkl")


def test_one_long_title_does_not_multiply_the_size(tmp_path, monkeypatch):
    model = make_random_model(3, 2000, titles={"7": "é" * 4000, "8": "Up"})
    model.export(tmp_path / "a.npz")
    assert (tmp_path / "a.npz").stat().st_size < 300_000  # with the padding, 32 MB
    with np.load(tmp_path / "a.npz") as file:
        assert file["item_titles"][5:8].tolist() == ["", "é" * 4000, "Up"]
    monkeypatch.setattr(export, "_MOST_PADDING_BYTES", 10**7)
    with pytest.raises(UserError, match=r"4,000 characters.*\.parquet"):
        model.export(tmp_path / "b.npz")


@pytest.mark.parametrize("ranker", ["ials", "none"])
@pytest.mark.parametrize("query", ["recommend", "similar"])
def test_faiss_index_of_exported_vectors_reproduces_query_scores(query, ranker, tmp_path):
    model = mf_torch.train(make_low_rank_ratings(), k=4, ranker=ranker)
    for extension in ("npz", "parquet", "csv"):
        model.export(tmp_path / f"vectors.{extension}", vectors=query)
    arrays = dict(np.load(tmp_path / "vectors.npz"))
    is_candidate = arrays["item_counts"] >= arrays["min_ratings"]
    index = faiss.IndexFlatIP(arrays["item_vectors"].shape[1])
    index.add(arrays["item_vectors"][is_candidate])
    side, skipped = ("user", 0) if query == "recommend" else ("item", 1)
    scores, rows = index.search(
        arrays[f"{side}_vectors"][arrays[f"{side}_ids"] == "7"], 10 + skipped
    )
    expected = model.similar(7) if skipped else model.recommend(7, include_seen=True)
    assert [*arrays["item_ids"][is_candidate][rows[0, skipped:]]] == [*expected["item"]]
    np.testing.assert_allclose(scores[0, skipped:], expected["score"], atol=1e-5)

    all_vectors = np.vstack([arrays["user_vectors"], arrays["item_vectors"]])
    np.testing.assert_equal(
        np.stack(pd.read_parquet(tmp_path / "vectors.parquet")["vector"]), all_vectors
    )
    csv_vectors = pd.read_csv(tmp_path / "vectors.csv").filter(like="vector_")
    np.testing.assert_allclose(csv_vectors, all_vectors, atol=1e-6)
