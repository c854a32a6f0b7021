"""`load`: a loader with a service of its own."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

from shardfeed import _native
from shardfeed._files import Files
from shardfeed._loader import settings
from shardfeed._loader.files import chain, first_source, unwrap, warn_of_paths
from shardfeed._loader.keywords import hiding_misplaced, refuse_keywords
from shardfeed._loader.loader import Loader
from shardfeed._loader.reading import Reading
from shardfeed._loader.service import Service
from shardfeed._loader.weights import Weights
from shardfeed._parts import has_parts, parts_of
from shardfeed._recipe import Recipe, is_factory, is_iterable
from shardfeed._relay import Relay, has_threads


@hiding_misplaced
def load(
    source: Any,
    *,
    batch_size: int | None = 1,
    shuffle: bool = False,
    seed: int = 0,
    weights: Weights | None = None,
    epoch_size: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    tail: Literal["spread", "drop", "pad", "uneven"] | None = None,
    drop_last: bool = False,
    in_order: bool = True,
    queue: None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: int = 100,
    output: Literal["torch", "numpy"] | None = None,
    pin_memory: bool = False,
    prefetch_next_epoch: bool | None = None,
    progress: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    # Written from the tables in options/src, as are their lines in the docstring.
    workers: int | None = None,
    retries: int = 2,
    sample_timeout: float | str | None = "2m",
    worker_memory: int | str | None = None,
    start: Literal["auto", "fork", "spawn"] = "auto",
    version: str | None = None,
    args: Mapping[str, Any] | None = None,
    collate: str | Callable[[list[Any]], Any] | None = None,
    transform: str | Callable[[Any], Any] | None = None,
    lanes: int | None = None,
    split: str | None = None,
    split_seed: int | None = None,
    filter: str | Callable[[Any], Any] | None = None,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    raw: str | Sequence[str] | None = None,
    select: int | str | None = None,
    rows: Literal["all", "last"] = "all",
    row_dims: int | Literal["all"] | None = None,
    dtype: Any = None,
    header_bytes: int = 0,
    seq_len: int | None = None,
    stride: int | None = None,
    tokenizer: str | os.PathLike[str] | Callable[[Any], Any] | None = None,
    bos: int | str | None = None,
    eos: int | str | None = None,
    pack: Literal["cut", "fit"] | None = None,
    too_long: Literal["raise", "chunk", "truncate", "drop"] = "raise",
    image: Mapping[str, Any] | None = None,
    cast: Any = None,
    delimiter: str | None = None,
    header: bool | None = None,
    quote: Literal["double", "backslash", "none"] | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    shuffle_window: int | str | None = None,
    block_bytes: int | str | None = None,
    bad_files: Literal["raise", "skip"] = "raise",
    **misplaced: NoReturn,
) -> Loader:
    """Returns a loader whose workers belong to this process, and end with it.

    The keywords from `batch_size` to `progress` are those of `connect`. A `queue` needs a server.

    Args:
        source: A dataset, a callable that returns one, or the name of either. Or `Files`, or a
            file, folder, glob, brace range or URL. Or a dict of such parts, by name.
        cache_dir: Keeps indexes, recoded blocks and copies of remote objects. By default
            `shardfeed` in the user's cache folder. "none" turns it off.
        cache_size: The limit on its size. By default, half of the disk space available to it.
        workers: The number of worker processes. By default, the CPUs allowed to this process.
        retries: How many more times a sample is tried after its worker died.
        sample_timeout: Seconds, or a time such as "30s", after which a stuck worker is replaced.
            None turns that off.
        worker_memory: Bytes, or a size such as "2GiB", above which a worker is replaced.
        start: "fork" builds the dataset once and forks the workers. With "spawn", each worker
            builds or unpickles its own. "auto" forks, unless building starts threads or CUDA.
        version: Your label for the data. A saved state fits only the same label.
        args: Keywords for a callable source.
        collate: Makes a batch of a list of samples. By default, as torch does it.
        transform: A function to apply to each sample.
        lanes: Processes among which an iterable dataset is split. By default 8 if the dataset
            uses `get_worker_info`, else 1.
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
    refuse_keywords("load", misplaced)
    if queue is not None:
        raise ValueError(
            "a queue needs a server that its consumers share; see connect and DataQueue"
        )
    reading = Reading(
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        weights=weights,
        epoch_size=epoch_size,
        rank=rank,
        world_size=world_size,
        tail=tail,
        drop_last=drop_last,
        in_order=in_order,
        queue=queue,
        on_error=on_error,
        max_skipped=max_skipped,
        output=output,
        pin_memory=pin_memory,
        prefetch_next_epoch=prefetch_next_epoch,
        progress=progress,
    )
    if transform is None:
        warn_of_paths(source)
    # A subclass may change its samples, and so is read as any dataset is.
    files = source if type(source) is Files else None
    if files is not None:
        source, transform = first_source(files), chain(files.transform, transform)
        if files._filter is not None and filter is not None:
            raise ValueError("both Files and load have a filter; join them in one")
        filter = files._filter if filter is None else filter
        if files._tokenizer is not None and tokenizer not in (None, files._tokenizer):
            raise ValueError("both Files and load have a tokenizer")
        tokenizer = tokenizer if files._tokenizer is None else files._tokenizer
    source, name, is_files = _locate(source)
    if is_of_parts := has_parts(source):
        source, name = parts_of(source), "parts"
    collate, transform, filter = (
        _locate(part, files=False)[0] for part in (collate, transform, filter)
    )
    given = {
        "source": source if is_files else None,
        "parts": {} if is_of_parts else None,
        "cache_dir": settings.folder(cache_dir),
        "cache_size": cache_size,
        # Written from the tables in options/src, down to the closing brace.
        "workers": workers,
        "retries": retries,
        "sample_timeout": settings.timeout(sample_timeout),
        "worker_memory": worker_memory,
        "start": start,
        "version": version,
        "args": settings.keywords(args),
        "collate": settings.source_name(collate),
        "transform": settings.source_name(transform),
        "lanes": lanes,
        "split": split,
        "split_seed": split_seed,
        "filter": settings.source_name(filter),
        "format": format,
        "columns": settings.names(columns),
        "raw": settings.names(raw),
        "select": settings.text(select),
        "rows": settings.unless_default(rows, "all"),
        "row_dims": row_dims,
        "dtype": settings.type_name(dtype),
        "header_bytes": settings.unless_default(header_bytes, 0),
        "seq_len": seq_len,
        "stride": stride,
        "tokenizer": settings.tokenizer(tokenizer),
        "bos": bos,
        "eos": eos,
        "pack": pack,
        "too_long": settings.unless_default(too_long, "raise"),
        "image": settings.table(image),
        "cast": settings.type_name(cast),
        "delimiter": delimiter,
        "header": header,
        "quote": quote,
        "decimal": decimal,
        "encoding": encoding,
        "shuffle_window": shuffle_window,
        "block_bytes": block_bytes,
        "bad_files": settings.unless_default(bad_files, "raise"),
    }
    if files is not None:
        given = unwrap(files, given)
    name_of_code = given["tokenizer"] if str(given["tokenizer"]).startswith("python:") else None
    code = collate, transform, filter, tokenizer if callable(tokenizer) else name_of_code
    recipe = Recipe(source, dict(args or {}), *code)
    # What is only named is imported in a new interpreter, so that it is built as a server would.
    named = all(isinstance(part, str | None) for part in (source, *code))
    spawn = start == "spawn" or named
    if not isinstance(source, str) and not is_factory(source):
        if is_iterable(source) and has_threads(source):
            recipe.source, spawn = Relay(source), False
            given.update(lanes=lanes or 1, start="fork")
        elif start == "auto" and is_of_parts:
            given["start"] = "fork"
    native = is_files and all(part is None for part in code)
    service = Service(name, None if native else recipe, given, spawn=spawn)
    try:
        if is_files or is_of_parts:
            service.wait_for_index(reading.progress)
        return Loader(_native.Loader.embed(service.native, reading.options), reading, service)
    except BaseException as error:
        # The traceback holds the service, which would go on building for as long as that is kept.
        service.native.close(wait=isinstance(error, Exception))
        raise


def _locate(thing: Any, files: bool = True) -> tuple[Any, str, bool]:
    """An object as it is, or a text with its path made absolute; its name; whether it is files."""
    if not isinstance(thing, str | os.PathLike):
        return thing, str(settings.source_name(thing)).rpartition(":")[2], False
    located = _native.locate(os.fspath(thing))
    if located[2] and not files:
        raise ValueError(
            f"{thing!r} is neither python:path/to/file.py:name nor python:package.module:name"
        )
    return located
