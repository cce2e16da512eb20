import pytest

from mf_torch.errors import UserError
from mf_torch.io import find_table, read_item_table, read_ratings
from mf_torch.preprocessing.attributes import extract_titles


def list_triples(rows):
    users = rows.user_ids.to_pylist()
    items = rows.item_ids.to_pylist()
    assert len(set(users)) == len(users) == len(set(rows.users))
    assert len(set(items)) == len(items) == len(set(rows.items))
    columns = zip(rows.users, rows.items, rows.values.tolist(), strict=True)
    return [(users[user], items[item], value) for user, item, value in columns]


def read(source, **options):
    return list_triples(read_ratings(source, **options))


def get_error_message(source, reader=read_ratings, **options):
    with pytest.raises(UserError) as error_info:
        reader(source, **options)
    return str(error_info.value)


def format_csv(rows, header="user,item,rating\n"):
    return header + "".join(",".join(map(str, row)) + "\n" for row in rows)


def index_titles(table):
    return (
        {} if table is None else dict(zip(*extract_titles(table).to_pydict().values(), strict=True))
    )


def read_titles(source, **columns):
    return index_titles(read_item_table(source, **columns))


def find_titles(source):
    return index_titles(find_table(source, "items"))
