import pytest
from texts import write_tokenizer


@pytest.fixture
def words(tmp_path_factory, cache_dir):
    """The options of a small tokeniser, with an empty cache."""
    path = write_tokenizer(tmp_path_factory.mktemp("words") / "tokenizer.json")
    return {"tokenizer": str(path), "eos": "<eos>"}
