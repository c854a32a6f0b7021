"""What tensor files hold besides tensors, and how `row_dims` cuts them."""

import argparse
import datetime
import itertools
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from formats import assert_same, plain, read, refusal, samples, warned

X = torch.arange(6.0).reshape(2, 3)
WAYS = [
    {},
    {"pickle_protocol": 4},
    {"pickle_protocol": 5},
    {"_use_new_zipfile_serialization": False},
]


def saved(folder, value, **how):
    torch.save(value, folder / "a.pt", **how)
    return folder / "a.pt"


def test_pythons_values_are_warned_of_and_read_when_named(tmp_path):
    columns = {
        "x": X,
        "label": [7, np.int64(8)],
        "score": [1, 0.5],
        "ok": [True, False],
        "name": ["é\0", ""],
        "ids": [[1, 2, 3], [4]],
    }
    path = saved(tmp_path, columns)
    assert warned(path, "a.pt", '"label"', '"ids"', "columns") == [{"x": x} for x in X.tolist()]
    assert len(samples(path, columns="x")) == 2
    expected = columns | {
        "label": torch.tensor([7, 8]),
        "score": torch.tensor([1, 0.5], dtype=torch.float64),
        "ok": torch.tensor([True, False]),
        "ids": [torch.tensor([1, 2, 3]), torch.tensor([4])],
    }
    assert_same(read(path, columns=list(columns)), expected)


def test_a_list_of_samples_with_their_labels(tmp_path):
    rows = [{"x": x, "label": label} for x, label in zip(X, [7, 8], strict=True)]
    path = saved(tmp_path, rows)
    assert len(warned(path, '"label"')) == 2
    assert samples(path, columns=["x", "label"]) == plain(rows)


def test_a_value_that_is_no_row_is_refused_by_name(tmp_path):
    path = saved(tmp_path, {"x": X, "label": [7, None]})
    assert '"label" has a value' in refusal(path, columns=["x", "label"])


def test_settings_beside_the_tensors_are_passed_over(tmp_path):
    notes = [argparse.Namespace(a=1), pathlib.Path("a"), datetime.date.today(), np.float64(0.5)]
    path = saved(tmp_path, {"x": X, "notes": notes})
    assert warned(path, '"notes"') == samples(path, columns="x")


@pytest.mark.parametrize(
    "kind", [tuple, list, lambda parts: torch.utils.data.TensorDataset(*parts)]
)
def test_inputs_and_targets_are_read_as_torch_batches_them(tmp_path, kind):
    parts = X, torch.tensor([7, 8])
    path = saved(tmp_path, kind(parts))
    assert samples(path) == [[[0, 1, 2], 7], [[3, 4, 5], 8]]
    assert_same(read(path), list(parts))
    assert_same(read(path, transform=lambda sample: sample), list(parts))


def test_tuples_whose_parts_could_be_rows_are_warned_of(tmp_path):
    path = saved(tmp_path, (X, -X))
    assert warned(path, 'columns=["0", "1"]') == samples(path, row_dims=1) == plain([*X, *-X])
    assert_same(read(path, columns=["0", "1"]), [X, -X])


def test_a_list_of_images_with_their_labels(tmp_path):
    pairs = [(X, 7), (-X, 8)]
    path = saved(tmp_path, pairs)
    assert len(warned(path, 'columns=["0", "1"]')) == 4
    assert samples(path, columns=["0", "1"], row_dims="all") == plain(pairs)


@pytest.mark.parametrize("how", WAYS, ids=str)
def test_numpys_arrays_in_a_pt_file(tmp_path, how):
    noise = np.random.default_rng(0).normal(size=(300, 5))
    arrays = {
        "plain": noise.astype("f4"),
        "fortran": np.asfortranarray(noise),
        "swapped": (noise * 1000).astype(">i4"),
        "labels": noise[:, 0] > 0,
    }
    names = [f"é{n}" for n in range(300)]
    path = saved(tmp_path, arrays | {"name": np.array(names)}, **how)
    assert_same(read(path, shuffle_window=1), arrays | {"name": names})
    assert "object array" in refusal(saved(tmp_path, {"x": np.array([{}, 1])}, **how))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_text_in_an_npz_file(tmp_path, save):
    texts = {"name": ["left", "語😀"], "code": [b"a\0b", b""]}
    save(path := tmp_path / "a.npz", x=X.numpy(), big=np.array(["a", "bc"], ">U2"), **texts)
    assert_same(read(path), {"x": X, "big": ["a", "bc"], **texts})
    save(path, y=[1, 2], name=texts["name"])
    assert samples(path) == [{"y": 1, "name": "left"}, {"y": 2, "name": "語😀"}]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_row_dims_cuts_as_reshape_does(tmp_path, order):
    tensor = torch.arange(24).reshape(2, 3, 4).permute(order)
    path = saved(tmp_path, tensor)
    for count in range(4):
        expected = tensor.reshape(-1, *tensor.shape[3 - count :])
        assert_same(read(path, row_dims=count), expected)
    assert_same(read(path, row_dims=1, rows="last"), tensor[:, -1])
    assert_same(read(path, row_dims=0, select=1), tensor[:, 1].flatten())


def test_labels_are_cut_as_the_tensor_beside_them(tmp_path):
    acts, tokens = np.arange(24).reshape(2, 3, 4), np.arange(6).reshape(2, 3)
    np.savez(path := tmp_path / "a.npz", acts=acts, tokens=tokens)
    assert_same(read(path, row_dims=1), {"acts": acts.reshape(6, 4), "tokens": tokens.flatten()})


def test_a_lone_vector_is_warned_of(tmp_path):
    np.save(path := tmp_path / "y.npy", np.arange(5))
    assert warned(path, "row_dims=0") == samples(path, row_dims=1) == [[0, 1, 2, 3, 4]]
    assert samples(path, row_dims=0) == [0, 1, 2, 3, 4]


def test_a_folder_with_a_sample_in_each_file(tmp_path):
    images = np.arange(96).reshape(2, 3, 4, 4)
    for label, image in enumerate(images):
        np.savez(tmp_path / f"{label}.npz", image=image, label=label)
    assert 'row_dims="all"' in refusal(tmp_path)
    assert_same(read(tmp_path, row_dims="all"), {"image": images, "label": np.arange(2)})


def test_lists_of_tokens_in_listed_records_stay_whole(tmp_path):
    rows = [{"ids": [1, 2, 3], "tags": [4, 5, 6], "y": 0}, {"ids": [7], "tags": [8], "y": 1}]
    for columns in ["ids", "tags"], ["ids", "tags", "y"]:
        expected = [{name: row[name] for name in columns} for row in rows]
        assert samples(saved(tmp_path, rows), columns=columns) == expected
    pairs = [(torch.tensor(row["ids"]), row["tags"]) for row in rows]
    assert samples(saved(tmp_path, pairs), columns=["0", "1"]) == plain(pairs)


@pytest.mark.parametrize(
    "parts", [[X, X + 1, X + 2, X + 3], [X[0], X[1]]], ids=["alike", "vectors"]
)
def test_a_tensor_dataset_has_its_own_samples(tmp_path, parts):
    dataset = torch.utils.data.TensorDataset(*parts)
    assert samples(saved(tmp_path, dataset)) == plain(list(dataset))


def test_vectors_that_make_one_sample_are_warned_of(tmp_path):
    np.savez(path := tmp_path / "a.npz", user=[1, 2], rating=[0.5, 4])
    assert len(warned(path, "row_dims=0")) == 1
    assert samples(path, row_dims=0) == [{"user": 1, "rating": 0.5}, {"user": 2, "rating": 4}]


def test_naming_a_dict_reads_its_tensors_and_warns_of_the_rest(tmp_path):
    path = saved(tmp_path, {"x": X, "meta": {"y": torch.tensor([7, 8]), "count": 2}})
    assert [row["meta.y"] for row in warned(path, "meta.count", columns=["x", "meta"])] == [7, 8]


def test_an_object_array_of_python_2_can_be_left_out(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    whole = (tmp_path / "x.npy").read_bytes()
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", whole)
        archive.writestr("old.npy", whole.replace(b"'<f4'", b"'|O8'"))
    assert "object array" in refusal(path)
    assert len(samples(path, columns="x")) == 2
