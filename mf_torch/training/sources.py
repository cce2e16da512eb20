"""Find a run's interaction source, and its item and user attributes."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mf_torch.data.entities import Kind
from mf_torch.data.randomness import compute_digest, hash_ids
from mf_torch.errors import UserError
from mf_torch.io import Source, find_table, read_item_table, read_user_table
from mf_torch.option_formatting import format_setting
from mf_torch.preprocessing.attributes import (
    build_attribute_table,
    extract_titles,
    merge_attributes,
)
from mf_torch.preprocessing.demo import make_demo
from mf_torch.preprocessing.downloads import fetch
from mf_torch.preprocessing.events import read_embedded_titles
from mf_torch.preprocessing.features import Features
from mf_torch.training.settings import DataOptions


@dataclass(frozen=True, eq=False)
class Attributes:
    items: pa.RecordBatch
    users: pa.RecordBatch
    item_features: Features
    user_features: Features

    def compute_digest(self) -> str:
        """Return a checksum of the titles and features that is independent of the row order."""
        titles = extract_titles(self.items).to_pydict().values()
        digest = f"{zlib.crc32(json.dumps(sorted(zip(*titles, strict=True))).encode()):08x}"
        for features in filter(None, (self.item_features, self.user_features)):
            columns = np.arange(len(features.groups), dtype=np.uint64)
            digest += f"{compute_digest(features.matrix, hash_ids(features.ids), columns):016x}"
        return digest

    def describe(self) -> Iterator[str]:
        yield from self.item_features.describe("item", self.items)
        yield from self.user_features.describe("user", self.users)


def find_sources(data: DataOptions, kind: Kind) -> tuple[Source, Attributes]:
    source = data.path
    items = data.items_path
    if source is None and data.url is None:
        if data.test_path is not None:
            raise UserError(
                f"A test file needs the training ratings too: {format_setting('data.path')}"
            )
        source, demo_items = make_demo()
        items = demo_items if items is None else items
    elif source is None:
        source = fetch(data.name, str(data.url), str(data.checksum))

    columns = dict(data.item_columns)
    if items is not None:
        items = read_item_table(items, **columns)
    elif (items := find_table(source, "items", **columns)) is None:
        items = build_attribute_table()
        for event_source in (data.test_path, source) if kind == "events" else ():
            if (
                event_source is not None
                and (titles := read_embedded_titles(event_source, data.columns)) is not None
            ):
                items = merge_attributes(items, titles)
    if data.users_path is not None:
        users = read_user_table(data.users_path)
    elif not data.user_features or (users := find_table(source, "users")) is None:
        users = build_attribute_table()
    item_features = Features.from_table(items, data.item_features)
    user_features = Features.from_table(users, data.user_features, of_users=True)
    return source, Attributes(items, users, item_features, user_features)
