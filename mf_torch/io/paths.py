"""Resolves a source path (a file, a directory or a zip archive) to files, and opens them."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import pyarrow as pa

from mf_torch.errors import UserError

Source: TypeAlias = Any  # a path, or a table as `in_memory.py` takes it
File: TypeAlias = Path | zipfile.Path

_EXTENSION = r"\.(dat|csv|tsv|txt|jsonl|parquet|xlsx)"
_STANDARD_FILE_NAMES = {
    "ratings": re.compile(rf"(u\.data|ratings?{_EXTENSION}|.+\.inter)(\.gz)?"),
    "items": re.compile(rf"(u\.item|(movies|items){_EXTENSION}|.+\.item)(\.gz)?"),
    "users": re.compile(r"(users\.dat|.+\.user)(\.gz)?"),  # a users.csv may be a list of accounts
}
_NAME_WITH_SIBLINGS = re.compile(
    rf"{_STANDARD_FILE_NAMES['ratings'].pattern}|[ur]\w\.(base|train|test)"
)
_NON_DATA_FILE = re.compile(r"readme.*|licen[cs]e.*|.*\.(md|crc)")
_HELD_OUT = re.compile(r"(?i)(^|split=|[-_./])(test|val|valid|validation|probe)(?![a-z])")
_DECOMPRESSORS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """Yield the file's bytes, decompressed."""
    with _translate_os_errors(file), ExitStack() as stack:
        stream = stack.enter_context(file.open("rb"))
        prefix = stream.read(8)
        stream.seek(0)
        modules = [module for magic, module in _DECOMPRESSORS.items() if re.match(magic, prefix)]
        yield stack.enter_context(modules[0].open(stream)) if modules else stream


def to_path(source: Source) -> Path | None:
    """Return the source's path, or None for a table in memory."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def locate_file(path: Path, kind: str) -> File | list[Path]:
    """Return the file at `path`, the standard-named `kind` file inside it, or its part files."""
    if (contents := _list_contents(path)) is None:
        return path
    candidates = [
        file for file in contents if _STANDARD_FILE_NAMES[kind].fullmatch(file.name.lower())
    ]
    depths = {file: len(Path(str(file)).parts) for file in candidates}
    shallowest = [file for file in candidates if depths[file] == min(depths.values())]
    if len(shallowest) == 1 or (len(contents) == 1 and not path.is_dir()):
        return (shallowest or contents)[0]
    hint = "Give the path of the file itself" + ("." if path.is_dir() else ", unzipped.")
    if shallowest:
        raise UserError(
            f"{path} holds several {kind} files: {shallowest[0]}, {shallowest[1]}. {hint}"
        )
    if path.is_dir() and (parts := _list_parts(path)):
        return parts
    raise UserError(
        f"{path} holds no {kind} file with a standard name, nor a table's parts. {hint}"
    )


def has_parts(source: Source) -> bool:
    return (path := to_path(source)) is not None and isinstance(locate_file(path, "ratings"), list)


def find_sibling_file(source: Source, side: str) -> File | None:
    """Return the `side` ("items" or "users") file next to the ratings in `source`, or None."""
    file = (path := to_path(source)) and locate_file(path, "ratings")
    if not isinstance(file, File) or not _NAME_WITH_SIBLINGS.fullmatch(name := file.name.lower()):
        return None
    directory: Any = file.parent
    siblings = sorted(directory.glob("*")) if isinstance(file, Path) else directory.iterdir()
    candidates = [
        sibling
        for sibling in siblings
        if _STANDARD_FILE_NAMES[side].fullmatch(sibling.name.lower())
    ]
    # MovieLens releases use different item ids, and may be extracted to one directory.
    release_marker = "u." if re.match(r"u\w?\.", name) else Path(name).suffix
    return max(candidates, key=lambda sibling: release_marker in sibling.name, default=None)


def list_files(source: Source, kind: str = "ratings") -> list[Path]:
    """Return the files that reading `source` opens, including the sibling files of ratings."""
    if not (path := to_path(source)):
        return []
    located = locate_file(path, kind)
    siblings = [find_sibling_file(path, side) for side in ("items", "users") if kind == "ratings"]
    files = located if isinstance(located, list) else [located, *siblings]
    return [file for file in files if isinstance(file, Path)] or [path]


def _list_contents(path: Path) -> Sequence[File] | None:
    """List a zip, or a directory and its non-partition subdirectories. Return None for a file."""
    with _translate_os_errors(path):
        if path.is_dir():
            nested_paths = [file for file in path.glob("*/*") if "=" not in file.parent.name]
            return sorted(filter(Path.is_file, [*path.glob("*"), *nested_paths]))
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a pipe or a device. Save its contents to a file first.")
        with path.open("rb") as stream:
            if stream.read(4) != b"PK\x03\x04":
                return None
        archive = zipfile.ZipFile(path)
    members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX", name)]
    is_workbook = _WORKBOOK_MEMBERS.intersection(members)
    return None if is_workbook else [zipfile.Path(archive, name) for name in members]


def _list_parts(directory: Path) -> list[Path]:
    """Return the part files in natural order (2 before 10).

    Return [] if they mix file types, or mix held-out and training file names.
    """
    from pyarrow import dataset

    if (directory / "_delta_log").exists():
        raise UserError(f"{directory} is a Delta table, which keeps old rows. Save it as Parquet.")
    with _translate_os_errors(directory):
        paths = dataset.dataset(directory.absolute(), schema=pa.schema([])).files
    names = [os.path.relpath(name, directory) for name in paths]
    names = [name for name in names if not _NON_DATA_FILE.fullmatch(Path(name).name.lower())]
    names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
    extensions = {Path(re.sub(r"\.(gz|bz2|xz|\d+)$", "", name)).suffix for name in names}
    held_out = {bool(_HELD_OUT.search(name)) for name in names}
    return [directory / name for name in names] if len(extensions) == len(held_out) == 1 else []


@contextmanager
def _translate_os_errors(name: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 30) : error.end + 10]
        raise UserError(
            f"{name} changes its encoding near {context!r}. Save it as UTF-8."
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"{name} is damaged or truncated: {error}.") from error
    except FileNotFoundError as error:
        raise UserError(f"{name} does not exist.") from error
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from error
    except RuntimeError as error:  # an encrypted zip, or an unsupported compression method
        raise UserError(f"Cannot read {name}: {error}. Unzip it first.") from error
