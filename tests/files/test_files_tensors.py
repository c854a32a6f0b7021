"""Tensor and token files, against torch, NumPy and safetensors."""

import collections
import mmap
import os
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import shardfeed
import torch
from formats import assert_same, inspect, read, refusal

LAYOUTS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 4": {"pickle_protocol": 4},
}
PLAIN = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64"
NOT_IN_NUMPY = "bfloat16 float8_e4m3fn float8_e5m2"
BAD_OPTION = (shardfeed.DatasetError, ValueError)


def counting(*shape, start=0):
    return torch.arange(start, start + int(np.prod(shape)), dtype=torch.float32).reshape(shape)


def of_each_type(names):
    signed = (counting(4, 3) - 5) * 1.25
    return {
        name: (signed.abs() if name.startswith("u") else signed).to(getattr(torch, name))
        for name in sorted(names.split())
    }


def by_name(batch):
    return dict(sorted(batch.items()))


def saved(path, value, **options):
    torch.save(value, path, **options)
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_and_shared_storages_equal_torch_load(tmp_path, layout):
    base = counting(12, 10)
    views = {
        "slice": base[3:9],
        "columns": base[:6, 2:5],
        "steps": base[::2, 1::3],
        "transposed": base[:, :6].T,
        "permuted": base.view(4, 6, 5).permute(1, 2, 0),
        "same_rows": base[7].expand(6, 10),
        "same_columns": base[:6, 4:5].expand(6, 3),
        "overlapping": base.flatten()[:9].unfold(0, 4, 1),
        "column": base[6:, 9],
        "parameter": torch.nn.Parameter(counting(6, 2)),
    }
    path = saved(tmp_path / "views.pt", views, **LAYOUTS[layout])
    assert_same(read(path), torch.load(path, weights_only=False))


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_every_type_of_a_pt_file_arrives_as_it_is(tmp_path, layout):
    tensors = of_each_type(f"{PLAIN} complex128 {NOT_IN_NUMPY}")
    assert_same(read(saved(tmp_path / "types.pt", tensors, **LAYOUTS[layout])), tensors)


def test_a_lazily_conjugated_or_negated_tensor_is_never_read_wrong(tmp_path):
    numbers = torch.complex(counting(3, 2), counting(3, 2, start=1))
    for name, view in {"conj": numbers.conj(), "neg": numbers.conj().imag}.items():
        path = saved(tmp_path / f"{name}.pt", view)
        try:
            assert_same(read(path), torch.load(path))
        except shardfeed.DatasetError as error:
            assert path.name in str(error)


def test_a_pt_file_from_a_big_endian_machine_equals_torch_load(tmp_path):
    little = saved(tmp_path / "little.pt", counting(4, 3))
    with zipfile.ZipFile(little) as old, zipfile.ZipFile(tmp_path / "big.pt", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("/byteorder"):
                content = b"big"
            elif "/data/" in name:
                content = np.frombuffer(content, "<f4").byteswap().tobytes()
            new.writestr(name, content)
    assert_same(torch.load(tmp_path / "big.pt"), counting(4, 3))
    assert_same(read(tmp_path / "big.pt"), counting(4, 3))


def write_huge(path):
    """A sparse file with a view beyond 4 GiB of its storage, and a storage beyond that."""
    size = (1 << 32) + 4096
    with open(path.with_name("zeros"), "wb") as file:
        file.truncate(size)
    huge = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    with torch.serialization.skip_data():
        torch.save([huge[-12:].view(3, 4), torch.empty(2, 4, dtype=torch.uint8)], path)
    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        for key, content in enumerate([bytes(range(1, 13)), bytes(range(13, 21))]):
            entry = archive.getinfo(f"{path.stem}/data/{key}")
            lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, entry.header_offset + 26))
            end = entry.header_offset + 30 + sum(lengths) + entry.file_size
            os.pwrite(file.fileno(), content, end - len(content))


def test_a_pt_file_over_4_gib_equals_torch_load(tmp_path):
    write_huge(path := tmp_path / "huge.pt")
    assert path.stat().st_size > 1 << 32
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        expected = torch.cat(torch.load(path, mmap=True))
    assert expected.flatten().tolist() == list(range(1, 21))
    assert_same(read(path), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pt_file_that_names_a_function_is_refused_and_nothing_runs(tmp_path, layout):
    class Touch:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    message = refusal(saved(tmp_path / "code.pt", [counting(2, 2), Touch()], **LAYOUTS[layout]))
    assert "code.pt" in message
    assert "posix.system" in message or "os.system" in message
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def prompts(tmp_path):
    """Two files of prompts with three layers each. One prompt has no tokens."""
    prompts = [
        [counting(tokens, 4, start=1000 * prompt + 100 * layer) for layer in range(3)]
        for prompt, tokens in enumerate([3, 1, 0, 5, 2])
    ]
    torch.save(prompts[:3], tmp_path / "group_0.pt")
    torch.save(tuple(map(tuple, prompts[3:])), tmp_path / "group_1.pt")
    return prompts


@pytest.mark.parametrize(("select", "rows"), [(0, "all"), (-1, "all"), (1, "last")])
def test_select_picks_a_layer_and_rows_its_tokens(tmp_path, prompts, select, rows):
    expected = torch.cat([prompt[select][-1 if rows == "last" else 0 :] for prompt in prompts])
    assert_same(read(tmp_path / "group_*.pt", select=select, rows=rows), expected)


def test_a_batch_that_holds_rows_several_times_has_each_in_its_place(tmp_path, prompts):
    rows = torch.cat([prompt[0] for prompt in prompts])
    padded = read(tmp_path / "group_*.pt", select=0, batch_size=30, tail="pad")
    assert_same(padded, rows[torch.arange(30) % len(rows)])


def test_without_select_nested_lists_give_all_their_rows(tmp_path, prompts):
    assert_same(read(tmp_path), torch.cat([layer for prompt in prompts for layer in prompt]))


@pytest.mark.parametrize("select", [3, "resid"])
def test_a_select_that_finds_nothing_names_the_file(tmp_path, prompts, select):
    message = refusal(tmp_path, select=select)
    assert all(word in message for word in ["group_0.pt", "select", str(select)]), message


@pytest.mark.parametrize("key", ["resid", 12])
def test_select_picks_a_key_of_each_entry(tmp_path, key):
    entries = [{"text": "a", 0: counting(1, 2), key: counting(n, 3, start=n)} for n in (2, 4)]
    expected = torch.cat([entry[key] for entry in entries])
    assert_same(read(saved(tmp_path / "a.pt", entries), select=key), expected)


def test_a_tensor_counts_as_the_list_of_its_rows(tmp_path):
    path = saved(tmp_path / "a.pt", layers := counting(5, 3, 4))
    assert_same(read(path, select=1), layers[:, 1])
    path = saved(tmp_path / "b.pt", tokens := counting(5, 3, 2, 4))
    assert_same(read(path, select=1, rows="last"), tokens[:, 1, -1])


def test_select_picks_a_key_of_a_dict_or_goes_to_each_value(tmp_path):
    content = {"mlp": counting(4, 2, 3), "attention": counting(4, 2, 5)}
    path = saved(tmp_path / "a.pt", content)
    assert_same(read(path, select="attention"), content["attention"])
    assert_same(read(path, select=1), {name: value[:, 1] for name, value in content.items()})


def test_a_dict_gives_a_field_for_each_tensor(tmp_path):
    images, labels, mask = counting(4, 2, 3), torch.tensor([3, 1, 4, 1]), counting(4, 2) > 2
    content = collections.OrderedDict(
        images=images, note="v2", labels=labels, extra={"mask": mask, "sizes": [1, 2.5, None]}
    )
    path = saved(tmp_path / "a.pt", content)
    assert_same(read(path), {"images": images, "labels": labels, "extra.mask": mask})
    assert_same(read(path, columns=["labels", "images"]), {"labels": labels, "images": images})
    with shardfeed.load(str(path), batch_size=None, workers=1) as loader:
        samples = list(loader)
    assert len(samples) == 4
    assert_same(samples[2]["images"], images[2])
    assert samples[2]["labels"] == 4


def test_a_vector_or_a_scalar_is_one_row(tmp_path):
    vectors = [counting(3), counting(0), counting(3, start=5)]
    assert_same(read(saved(tmp_path / "vectors.pt", vectors)), torch.stack(vectors[::2]))
    scalars = [torch.tensor(7), torch.tensor(8)]
    assert_same(read(saved(tmp_path / "scalars.pt", scalars)), torch.stack(scalars))


def test_vectors_of_several_lengths_arrive_as_a_list(tmp_path):
    vectors = [torch.arange(length) for length in (3, 3, 1, 5)]
    torch.save(vectors[:2], tmp_path / "a.pt")
    torch.save(vectors[2:], tmp_path / "b.pt")
    assert_same(read(tmp_path), vectors)
    (field,) = inspect(tmp_path)["fields"]
    assert (field["name"], field["type"], field["shape"]) == ("", "int64", [None])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (counting(2, 3).double(), ["a.pt", "b.pt", "float32", "float64"]),
        (counting(2, 3, 7), ["a.pt", "b.pt", "7"]),
        ({"left": counting(2, 3), "right": counting(5, 3)}, ["b.pt", "right", "rows"]),
    ],
    ids=["type", "shape", "rows"],
)
def test_rows_that_do_not_agree_are_an_error(tmp_path, second, words):
    torch.save(counting(2, 3), tmp_path / "a.pt")
    torch.save(second, tmp_path / "b.pt")
    message = refusal(tmp_path)
    assert all(word in message for word in words), message


@pytest.mark.parametrize("cast", ["float32", "bfloat16", "int32"])
def test_cast_converts_the_fields_of_its_kind_as_torch_does(tmp_path, cast):
    tensors = of_each_type(f"bool uint16 int64 float16 {NOT_IN_NUMPY}")
    tensors["rounded"] = torch.tensor([[0.1, 1.00390625, 1.01171875, float("inf"), -1e-3]] * 4)
    to = getattr(torch, cast)
    expected = {
        name: tensor.to(to)
        if name != "bool" and tensor.is_floating_point() == to.is_floating_point
        else tensor
        for name, tensor in tensors.items()
    }
    assert_same(read(saved(tmp_path / "a.pt", tensors), cast=cast), expected)


def test_an_integer_that_does_not_fit_its_cast_is_an_error(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2], [3, 70_000]]))
    with pytest.raises(shardfeed.SampleError, match="int16") as raised:
        read(tmp_path, cast="int16")
    assert raised.value.file.endswith("a.npy")


def test_safetensors_equal_their_own_reader(tmp_path):
    path = tmp_path / "a.safetensors"
    tensors = {**of_each_type(f"{PLAIN} {NOT_IN_NUMPY}"), "labels": torch.arange(4)}
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    assert_same(by_name(read(path)), by_name(safetensors.torch.load_file(path)))
    assert_same(read(path, select="bfloat16", rows="last"), tensors["bfloat16"][-1:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files_of_every_type_and_order_equal_numpy(tmp_path, save):
    arrays = {name: tensor.numpy() for name, tensor in of_each_type(PLAIN).items()}
    for name, array in list(arrays.items()):
        arrays[f"big_{name}"] = array.astype(array.dtype.newbyteorder(">"))
    arrays["fortran"] = np.asfortranarray(counting(4, 3, 2))
    save(tmp_path / "a.npz", **arrays)
    with np.load(tmp_path / "a.npz") as expected:
        assert_same(read(tmp_path), dict(expected))


def test_npy_files_of_every_order_and_version_equal_numpy(tmp_path):
    for index, (dtype, order, version) in enumerate(
        [("<f4", "C", (1, 0)), (">f4", "C", (2, 0)), ("<f4", "F", (3, 0)), (">f4", "F", (1, 0))]
    ):
        array = counting(5, 3, 2, start=100 * index).numpy().astype(dtype, order=order)
        with open(tmp_path / f"{index}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version)
    np.save(tmp_path / "none.npy", np.zeros((0, 3, 2), np.float32))
    expected = np.concatenate([np.load(path) for path in sorted(tmp_path.iterdir())])
    assert_same(read(tmp_path), expected)


def test_object_time_and_structured_arrays_are_refused(tmp_path):
    np.save(tmp_path / "good.npy", np.zeros((2, 2)))
    np.save(tmp_path / "objects.npy", np.array([{}, None]))
    np.save(tmp_path / "records.npy", np.zeros(2, [("a", "i4"), ("b", "f4")]))
    np.save(tmp_path / "times.npy", np.zeros(2, "datetime64[s]"))
    report = inspect(tmp_path, bad_files="skip")
    names = [os.path.basename(bad["file"]) for bad in report["bad_files"]]
    assert (report["samples"], names) == (2, ["objects.npy", "records.npy", "times.npy"])


@pytest.mark.parametrize("stride", [None, 3, 11])
def test_token_windows_never_cross_files(tmp_path, stride):
    files = [np.arange(length, dtype="<u2") + 65_000 + length for length in (30, 7, 8, 17)]
    for index, tokens in enumerate(files):
        (tmp_path / f"{index}.tok").write_bytes(b"abc" + tokens.tobytes())
    expected = [t[at : at + 8] for t in files for at in range(0, len(t) - 7, stride or 8)]
    options = {"stride": stride, "cast": "int64"} if stride else {}
    got = read(tmp_path / "*.tok", dtype="uint16", seq_len=8, header_bytes=3, **options)
    assert_same(got, np.array(expected, "int64" if stride else "uint16"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seq_len": 4}, ["dtype"]),
        ({"dtype": "uint16"}, ["seq_len"]),
        ({"dtype": "uint32", "seq_len": 4}, ["train.bin", "uint32", "102"]),
        ({"dtype": "uint16", "seq_len": 4, "header_bytes": 200}, ["train.bin", "header_bytes"]),
        ({"dtype": "uint17", "seq_len": 4}, ["uint17"]),
        ({"dtype": "uint16", "seq_len": 0}, ["seq_len"]),
        ({"dtype": "uint16", "seq_len": 4, "stride": 0}, ["stride"]),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_a_token_file_that_its_options_do_not_fit_says_so(tmp_path, options, words):
    (tmp_path / "train.bin").write_bytes(bytes(range(102)))
    message = refusal(tmp_path / "train.bin", BAD_OPTION, **options)
    assert all(word in message for word in words), message
