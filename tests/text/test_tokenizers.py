"""A `tokenizer.json` gives the ids that Python's `tokenizers` gives, or a clear error."""

import json
import shutil

import mock_stores
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import tokenizers
from formats import refusal, samples, warned, write, write_lines
from harness import cli
from models import BERT, GPT2, SMOLLM2, T5, downloaded
from texts import BOS, EOS, real_texts, write_texts


def ids(source, **options):
    return [sample["input_ids"] for sample in samples(source, **options)]


def expected(path, texts):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


@pytest.mark.parametrize("model", [GPT2, SMOLLM2, BERT, T5])
def test_ids_equal_those_of_pythons_tokenizers_on_real_text(model, tmp_path):
    # The last is encoded in chunks.
    texts = [*real_texts(), ("\n".join(real_texts()) * 3)[:1_300_000]]
    path = write_lines(tmp_path / "a.jsonl", ({"text": text} for text in texts))
    wanted = expected(downloaded(model), texts)
    assert ids(path, tokenizer=model) == wanted


def test_a_file_or_its_folder_serves_and_its_truncation_and_padding_are_ignored(tmp_path, words):
    tokenizer = tokenizers.Tokenizer.from_file(words["tokenizer"])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    file = write(tmp_path / "model" / "tokenizer.json", "\ufeff" + tokenizer.to_str())
    path = write_texts(tmp_path / "a.jsonl", [[5, 6, 7], []])
    assert ids(path, tokenizer=file) == ids(path, tokenizer=str(file.parent)) == [[5, 6, 7], []]
    assert ids(path, tokenizer=file, bos="<bos>", eos=EOS) == [[BOS, 5, 6, 7, EOS], [BOS, EOS]]


def test_a_config_files_tokenizer_is_found_beside_it(tmp_path, words, start_server):
    write_texts(tmp_path / "a.jsonl", [[5, 6]])
    (tmp_path / "model").mkdir()
    shutil.copy(words["tokenizer"], tmp_path / "model")
    config = '[datasets.a]\nsource = "a.jsonl"\ntokenizer = "model"\neos = 0\nworkers = 1\n'
    server = start_server("--config", write(tmp_path / "shardfeed.toml", config))
    (sample,) = server.connect(batch_size=None)
    assert sample["input_ids"].tolist() == [5, 6, EOS]


@pytest.fixture
def hub(monkeypatch, tmp_path, words):
    with mock_stores.Web() as hub, open(words["tokenizer"], "rb") as file:
        hub.put("team/model/resolve/main/tokenizer.json", file.read())
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", "secret")
        yield hub


def test_a_name_is_asked_of_the_hub_and_its_copy_serves_when_that_fails(hub, tmp_path):
    path = write_texts(tmp_path / "a.jsonl", [[5, 6]])
    assert ids(path, tokenizer="team/model") == [[5, 6]]
    assert [request.headers["authorization"] for request in hub.requests] == ["Bearer secret"]
    assert "has no model of that name" in refusal(path, tokenizer="team/other")

    hub.fault = lambda request: "denied"
    done = cli("inspect", path, "--tokenizer", "team/model")
    assert "tokens   2 in 1 documents" in done.stdout
    assert "an earlier download" in done.stderr
    assert "HF_TOKEN" in refusal(path, tokenizer="team/other")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "n,text\n1,w5 w6\n2,w7\n", {}),
        ("a.jsonl", '{"content": "w5 w6"}\n{"content": "w7"}', {}),
        ("a.jsonl", '{"a": "w9", "b": "w5 w6"}\n{"a": "w9", "b": "w7"}', {"columns": "b"}),
        ("a.jsonl", '{"a": {"b": "w5 w6"}, "n": 1}\n{"a": {"b": "w7"}}', {"columns": "a"}),
        ("a.jsonl", '{"text": "w5 w6"}\n{"text": "w7"}', {"raw": "text"}),
        ("a.json", '[{"text": "w5 w6"}, {"text": "w7"}]', {}),
    ],
)
def test_the_text_is_found_in_any_table(name, content, options, tmp_path, words):
    assert ids(write(tmp_path / name, content), **words, **options) == [[5, 6, EOS], [7, EOS]]


def test_text_files_and_parquet_are_tokenised(tmp_path, words):
    write(tmp_path / "books" / "a.txt", "w5\nw6\n")
    write(tmp_path / "books" / "b.txt", "w7")
    pq.write_table(pa.table({"text": ["w5 w6", "w7"]}), tmp_path / "a.parquet", row_group_size=1)
    assert ids(tmp_path / "books", format="text", **words) == [[5, 6, EOS], [7, EOS]]
    assert ids(tmp_path / "a.parquet", **words) == [[5, 6, EOS], [7, EOS]]


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        ({"text": None}, "is missing or null"),
        ({"other": "w5"}, "is missing or null"),
        ({"text": 5}, "is not valid text"),
        ({"text": "half a pair \ud83d"}, "is not valid text"),
    ],
)
def test_a_row_without_text_is_named_unless_it_is_left_out(third, cause, tmp_path, words):
    write_texts(tmp_path / "a.jsonl", [[5]])
    write_lines(tmp_path / "b.jsonl", [{"text": "w6", "n": 1}, {"text": "w7", "n": 2}, third])
    error = f'b.jsonl: row 2: the field "text" {cause}'
    assert error in refusal(tmp_path, **words)
    kept = [[5, EOS], [6, EOS], [7, EOS]]
    assert ids(tmp_path, split="[:3]", **words) == kept
    assert ids(tmp_path, filter=lambda row: row["n"] is not None, **words) == kept
    # The cache now has the file's other rows.
    assert error in refusal(tmp_path, **words)
    assert error in refusal(tmp_path, split="[1:]", **words)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eos": "<end>"}, 'eos: the tokenizer has no token "<end>"'),
        ({"bos": 1000}, "bos: the tokenizer has no token with the id 1000"),
        ({"tokenizer": "/absent/tokenizer.json"}, "cannot be loaded: No such file"),
        ({"tokenizer": "/"}, "cannot be loaded: tokenizer.json: No such file"),
        ({"tokenizer": __file__}, "cannot be loaded: the tokenizers crate cannot read it"),
        ({"tokenizer": "never/downloaded"}, "HF_HUB_OFFLINE is set"),
        ({"columns": "n"}, 'the field "n" is int64, and not text'),
        ({"columns": ["a", "b"]}, 'no field "text" to tokenise; name one of ["a", "b"]'),
        ({"pack": "cut"}, "pack needs seq_len"),
        ({"pack": "cut", "seq_len": 8, "eos": None}, "pack needs eos"),
        ({"seq_len": 8}, "seq_len does not apply to jsonl files without pack"),
        ({"pack": "cut", "seq_len": 8, "too_long": "drop"}, 'without pack="fit"'),
        ({"tokenizer": None, "pack": "cut", "seq_len": 8}, "pass the token's id"),
        ({"tokenizer": None, "pack": "cut", "seq_len": 8, "eos": 0}, "pack needs a tokenizer"),
        ({"cache_dir": "none"}, "name a folder with cache_dir"),
    ],
)
def test_options_that_cannot_work_are_refused_at_the_start(options, cause, tmp_path, words):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "w5", "a": "w6", "b": "w7", "n": 1}])
    with pytest.raises(shardfeed.DatasetError) as raised:
        shardfeed.load(path, workers=1, **{**words, **options})
    assert cause in str(raised.value)


def test_a_tokenizer_object_is_refused_with_a_hint(tmp_path, words):
    with pytest.raises(TypeError, match="pass its name or folder"):
        shardfeed.load(tmp_path, tokenizer=tokenizers.Tokenizer.from_file(words["tokenizer"]))


def test_an_edited_tokenizer_never_reuses_old_tokens_or_a_saved_state(tmp_path, words):
    path = write_texts(tmp_path / "a.jsonl", [[5, 6]])
    with shardfeed.load(path, workers=1, **words) as loader:
        state = loader.state_dict()
    with open(words["tokenizer"]) as file:
        edited = json.load(file)
    edited["model"]["vocab"].update(w5=6, w6=5)
    with open(words["tokenizer"], "w") as file:
        json.dump(edited, file)

    assert ids(path, **words) == [[6, 5, EOS]]
    with shardfeed.load(path, workers=1, **words) as loader, pytest.raises(shardfeed.StateMismatch):
        loader.load_state_dict(state)


def test_beside_a_filters_field_the_first_is_tokenised_with_a_warning(tmp_path, words):
    path = write_lines(tmp_path / "a.jsonl", [{"content": "w5", "language": "w6", "stars": 1}])
    assert ids(path, columns=["stars", "content"], filter=bool, **words) == [[5, EOS]]
    options = {"columns": ["language", "content"], "filter": bool, **words}
    assert warned(path, 'only the first, "language"', **options) == [{"input_ids": [6, EOS]}]


def test_a_source_with_no_rows_left_says_so(tmp_path, words):
    path = write_texts(tmp_path / "a.jsonl", [[5]])
    assert warned(path, "leave none", filter=lambda row: False, **words) == []
