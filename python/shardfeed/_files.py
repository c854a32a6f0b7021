"""`Files`: a source made of files, as a map-style dataset."""

import json
import operator
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, SupportsIndex

from shardfeed import _native, _output
from shardfeed._errors import DatasetError
from shardfeed._indexing import callers_seed, within
from shardfeed._loader import settings

_FILTERED_AT_ONCE = 256
_WASTEFUL = (
    "Files decodes far more than it delivers, since a sample costs a whole block unless its "
    "neighbours are read with it; give it to shardfeed.load, which shuffles block by block, or "
    "raise shuffle_window, which is how much it keeps decoded"
)


class Files:
    """Files as an ordinary map-style dataset. They are indexed at the first use.

    Given to `load`, it is read as its source would be.

    Args:
        source: A file, folder, glob, brace range or URL. Or a list of those, read in that order.
        transform: Is applied to each sample.
        cache_dir: Keeps indexes, recoded blocks and copies of remote objects. By default
            `shardfeed` in the user's cache folder. "none" turns it off.
        cache_size: The limit on its size. By default, half of the disk space available to it.
        split: A split of a folder, a slice, or both, such as "train", "[:90%]" or "train[1000:]".
        split_seed: Makes the slice a random one, spread evenly over the data.
        filter: Says whether to keep a sample. It runs once for each, at the start.
        format: The files' format. By default it goes by their extension.
        columns: The fields to read. By default, all.
        raw: Fields of JSON records that arrive as `json.loads` gives them.
        select: The key of a JSON file's records, or an index or key to apply to each element of a
            tensor file's list.
        rows: Which rows of each selected tensor are samples.
        row_dims: How many of a tensor's last dimensions make one row, or "all". By default, all
            but the first.
        dtype: The stored type of a raw token file, such as "uint16".
        header_bytes: Bytes to skip at the start of a token, CSV or JSON file.
        seq_len: Tokens in each pack, or in each window of a raw token file.
        stride: Tokens from the start of one window to the next. By default, `seq_len`.
        tokenizer: A tokenizer.json, its folder, or a model's name on the Hugging Face hub. Or a
            callable from a sample to a list of ids, to a dict with `input_ids` and `labels`, or
            to None.
        bos: A token or its id, to put before each document that a tokenizer.json encodes.
        eos: A token or its id, to put after each document. It is also the padding, and marks
            where a token file's documents end.
        pack: Joins documents into samples of `seq_len` tokens. "cut" cuts them where a sample is
            full, and "fit" places whole ones and pads.
        too_long: What "fit" does with a document of more than `seq_len` tokens.
        image: Decodes images. Its keys are `field`, `size`, `crop`, `scale`, `ratio`, `resize`,
            `flip`, `mean` and `std`.
        cast: The type to deliver, such as "int64".
        delimiter: What separates a CSV file's cells. By default it is found from the header.
        header: Whether a CSV file's first row names the columns. By default it does.
        quote: How a CSV file writes a quote within quotes. By default "double".
        decimal: A CSV file's decimal mark. By default it is found from the cells.
        encoding: The encoding of a text file, by default UTF-8. A byte-order mark overrides it.
        shuffle_window: How much decoded data is shuffled together. By default "256MiB".
        block_bytes: Cuts compressed files and large row groups into blocks of about this size,
            such as "4MiB".
        bad_files: "skip" leaves out the files that are found to be bad during indexing.
    """

    __module__ = "shardfeed"

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        transform: Callable[[Any], Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        # Written from the tables in options/src, as are their lines in the docstring.
        split: str | None = None,
        split_seed: int | None = None,
        filter: str | Callable[[Any], Any] | None = None,
        format: str | None = None,
        columns: str | Sequence[str] | None = None,
        raw: str | Sequence[str] | None = None,
        select: int | str | None = None,
        rows: Literal["all", "last"] | None = None,
        row_dims: int | Literal["all"] | None = None,
        dtype: Any = None,
        header_bytes: int | None = None,
        seq_len: int | None = None,
        stride: int | None = None,
        tokenizer: str | os.PathLike[str] | Callable[[Any], Any] | None = None,
        bos: int | str | None = None,
        eos: int | str | None = None,
        pack: Literal["cut", "fit"] | None = None,
        too_long: Literal["raise", "chunk", "truncate", "drop"] | None = None,
        image: Mapping[str, Any] | None = None,
        cast: Any = None,
        delimiter: str | None = None,
        header: bool | None = None,
        quote: Literal["double", "backslash", "none"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        shuffle_window: int | str | None = None,
        block_bytes: int | str | None = None,
        bad_files: Literal["raise", "skip"] | None = None,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform is a callable, not {transform!r}")
        if not (filter is None or callable(filter)):
            raise TypeError(f"the filter of Files is a callable, not {filter!r}")
        self.transform, self._filter = transform, filter
        self._tokenizer = tokenizer if callable(tokenizer) else None
        given = {
            "source": _locate_all(source),
            "cache_dir": settings.folder(cache_dir),
            "cache_size": cache_size,
            # Written from the tables in options/src, down to the closing brace.
            "split": split,
            "split_seed": split_seed,
            "filter": settings.source_name(filter),
            "format": format,
            "columns": settings.names(columns),
            "raw": settings.names(raw),
            "select": settings.text(select),
            "rows": rows,
            "row_dims": row_dims,
            "dtype": settings.type_name(dtype),
            "header_bytes": header_bytes,
            "seq_len": seq_len,
            "stride": stride,
            "tokenizer": settings.tokenizer(tokenizer),
            "bos": bos,
            "eos": eos,
            "pack": pack,
            "too_long": too_long,
            "image": settings.table(image),
            "cast": settings.type_name(cast),
            "delimiter": delimiter,
            "header": header,
            "quote": quote,
            "decimal": decimal,
            "encoding": encoding,
            "shuffle_window": shuffle_window,
            "block_bytes": block_bytes,
            "bad_files": bad_files,
        }
        self._settings: dict[str, Any] = {
            key: value for key, value in given.items() if value is not None
        }
        self._opened = _Opened(
            json.dumps(self._settings, default=operator.index), filter, self._tokenizer
        )

    def __len__(self) -> int:
        return len(self._opened.index())

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        # Loaders prefer this method, and would go around what a subclass does to a sample.
        if type(self).__getitem__ is not Files.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        return f"Files({', '.join(f'{key}={value!r}' for key, value in self._settings.items())})"

    @property
    def classes(self) -> list[str]:
        """The names of a folder's classes, in the order of their labels."""
        if (classes := self._opened.index().classes) is None:
            raise AttributeError("only a folder of images has classes")
        return classes

    def _image_seed(self) -> int | None:
        """The caller's generator is left alone unless there is something to draw."""
        if (image := self._settings.get("image")) is None:
            return None
        return callers_seed() if image.get("flip") or image.get("crop") == "random" else 0

    def _read(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        samples = self._opened.read(indices, self._image_seed())
        if self.transform is None:
            return samples
        with _seeded_by_caller():
            return [self.transform(sample) for sample in samples]


class _Opened:
    """The index, and this process's reader. A copy makes its own, and must find the same files."""

    __slots__ = (
        "_filter",
        "_identity",
        "_index",
        "_kept",
        "_readers",
        "_settings",
        "_tokenizer",
        "_told_of_waste",
    )

    def __init__(
        self,
        settings: str,
        filter: Callable[[Any], Any] | None,
        tokenizer: Callable[[Any], Any] | None,
        identity: tuple[str, str] | None = None,
        kept: bytes | None = None,
    ) -> None:
        _native.FileIndex.check(settings)
        self._settings, self._filter, self._identity = settings, filter, identity
        self._tokenizer = tokenizer
        # The filter's answers, compressed. A copy has no need to ask it again.
        self._kept = kept
        self._index: _native.FileIndex | None = None
        # By process. A fork leaves its parent's alone, since another thread may have been using it.
        self._readers: dict[int, _native.FileReader] = {}
        self._told_of_waste = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Opened, (self._settings, self._filter, self._tokenizer, self._identity, self._kept)

    def index(self) -> _native.FileIndex:
        if self._index is None:
            index = _native.FileIndex(self._settings)
            of_files, of_samples = self._identity or (None, None)
            _check_unchanged("the files", of_files, index.identity)
            of_files = index.identity
            if self._filter is not None:
                self._kept = self._kept or zlib.compress(_flags(index, self._filter))
                index = index.filtered(zlib.decompress(self._kept))
            index = index.packed(self._tokenizer)
            _check_unchanged("the tokens", of_samples, index.identity)
            if self._identity is None:
                for text in index.warnings:
                    warnings.warn(text, RuntimeWarning, stacklevel=3)
            self._index, self._identity = index, (of_files, index.identity)
        return self._index

    def read(self, indices: Iterable[SupportsIndex], seed: int | None) -> list[Any]:
        index = self.index()
        if (reader := self._readers.get(os.getpid())) is None:
            reader = self._readers[os.getpid()] = _native.FileReader(index, _output.choose(None))
        samples, is_wasteful = reader.read([within(each, len(index)) for each in indices], seed)
        if is_wasteful and not self._told_of_waste:
            self._told_of_waste = True
            warnings.warn(_WASTEFUL, RuntimeWarning, stacklevel=4)
        return samples


def _check_unchanged(what: str, before: str | None, now: str) -> None:
    if before not in (None, now):
        raise DatasetError(
            f"{what} have changed since this Files was copied or pickled; make a new one"
        )


def _flags(index: _native.FileIndex, keeps: Callable[[Any], Any]) -> bytes:
    reader, flags = _native.FileReader(index, _output.choose(None)), bytearray()
    for first in range(0, len(index), _FILTERED_AT_ONCE):
        samples, _ = reader.read(
            list(range(first, min(first + _FILTERED_AT_ONCE, len(index)))), None
        )
        for sample in samples:
            if (answer := keeps(sample)) is None:
                raise ValueError("the filter returned None, and not True or False")
            flags.append(bool(answer))
    return bytes(flags)


def _locate_all(source: Any) -> list[str]:
    """With their paths made absolute."""
    if isinstance(source, set | frozenset):
        raise TypeError("a set of sources has no order; pass sorted(sources)")
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    located = [_native.locate(os.fspath(each)) for each in sources]
    if not located:
        raise ValueError("the list of sources is empty")
    if python := [name for name, _, is_files in located if not is_files]:
        raise ValueError(f"{python[0]!r} names Python code, and Files reads files")
    return [name for name, _, _ in located]


@contextmanager
def _seeded_by_caller() -> Iterator[None]:
    """Seeds the global generators with a draw from torch's, or NumPy's, and then puts them back."""
    from shardfeed._generators import restore_globals, seed_globals

    states = seed_globals(callers_seed())
    try:
        yield
    finally:
        restore_globals(states)
