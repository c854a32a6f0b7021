"""Documents for the tests of text, and what packs of them have to be."""

import functools
import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import shardfeed
from formats import compress, write
from tokenizers import Tokenizer, models, pre_tokenizers

EOS, BOS = 0, 1
WORDS = ["<eos>", "<bos>", "<unk>", *(f"w{number}" for number in range(3, 1000))]


def write_tokenizer(path, words=WORDS):
    """It gives the word `w7` the id 7."""
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return write(path, tokenizer.to_str())


def documents(count, longest=40, seed=0):
    """Lists of ids, without `EOS`."""
    chance = random.Random(seed)
    return [chance.choices(range(3, 1000), k=chance.randint(1, longest)) for _ in range(count)]


def as_text(ids):
    return " ".join(f"w{id}" for id in ids)


def write_texts(path, all_ids):
    lines = (json.dumps({"text": as_text(ids), "n": n}) + "\n" for n, ids in enumerate(all_ids))
    return write(path, compress("".join(lines).encode(), path.suffix))


def ended(all_ids):
    return [[*ids, EOS] for ids in all_ids]


def write_megatron(path, all_ids, dtype=np.uint16):
    """Each document is two sequences, as when sentences are split."""
    sequences = [part for ids in all_ids for part in (ids[:1], ids[1:])]
    lengths = np.array([len(ids) for ids in sequences], np.int32)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    code = {np.uint16: 8, np.int32: 4}[dtype]
    starts = np.arange(0, len(sequences) + 1, 2, dtype=np.int64)
    counts = np.array([len(sequences), len(starts)], np.uint64)
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([code])
    arrays = (array.tobytes() for array in (counts, lengths, offsets, starts))
    write(path.with_suffix(".idx"), b"".join([header, *arrays]))
    return write(path, np.concatenate(all_ids).astype(dtype).tobytes())


def packs(source, **options):
    """All of them, as a dict of arrays."""
    options = {"batch_size": 512, "workers": 2, "output": "numpy", **options}
    with shardfeed.load(source, **options) as loader:
        batches = list(loader)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def pieces(batch):
    """The ids of each piece of each pack. It checks labels and positions, and drops the padding."""
    found = []
    fields = (np.asarray(batch[name]) for name in ("input_ids", "labels", "position_ids"))
    for ids, labels, positions in zip(*fields, strict=True):
        starts = np.flatnonzero(positions == 0)
        assert starts[0] == 0
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            assert positions[start:end].tolist() == list(range(end - start))
            if end == len(ids) and end - start > 1 and (labels[start:] == -100).all():
                assert (ids[start:] == EOS).all()
            else:
                assert labels[start:end].tolist() == [-100, *ids[start + 1 : end]]
                found.append(ids[start:end].tolist())
    return found


def whole_documents(batch):
    """Of packs that were fitted, in a sorted list. Padding of one token looks like a piece."""
    return sorted(piece for piece in pieces(batch) if piece != [EOS])


@functools.cache
def real_texts():
    """Prose, code, and text in other scripts, all from Python's own library."""
    library = Path(sysconfig.get_path("stdlib"))
    code = [path.read_text()[:6000] for path in sorted(library.glob("*.py"))[::3]]
    scripts = [path.read_text() for path in sorted(library.glob("test/cjkencodings/*-utf8.txt"))]
    odd = ["", " ", "\n\n", "naïve café 😀👩‍👩‍👧", "<|endoftext|> [SEP] </s>", "Привет, мир! مرحبا"]
    return [*(text[:6000] for text in topics.values()), *code, *scripts, *odd]
