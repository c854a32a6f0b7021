"""What arrives equals what torch's own collation gives."""

import sys
from collections.abc import Mapping

import kinds
import numpy as np
import pytest
import shardfeed
import torch
from harness import Server, source
from torch.utils.data import default_collate

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("kinds") / "server.log"
    server = Server([source("kinds:Kinds"), "--workers", 1], log).start()
    yield server
    server.stop()


def batch_at(server, step, **options):
    with server.connect(**options) as loader:
        loader.set_epoch(0, step)
        return next(iter(loader))


def raw(tensor):
    return tensor.resolve_conj().resolve_neg().contiguous().flatten().view(torch.uint8).tolist()


def assert_same(got, expected):
    if isinstance(expected, torch.Tensor):
        assert (type(got), got.dtype, got.shape) == (torch.Tensor, expected.dtype, expected.shape)
        assert raw(got) == raw(expected)
    elif isinstance(expected, Mapping):
        assert (type(got), list(got)) == (dict, list(expected))
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(got) is type(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(got), got) == (type(expected), expected)


@pytest.mark.parametrize("older_torch", [False, True])
def test_batches_equal_those_of_default_collate(server, serve, older_torch, subtests):
    if older_torch:
        server = serve("kinds:of_an_older_torch", "--workers", 1)
    for step, (name, make) in enumerate(kinds.CASES.items()):
        with subtests.test(name):
            expected = default_collate([make(i) for i in range(4)])
            assert_same(batch_at(server, step, batch_size=4, output="torch"), expected)


def test_arrays_that_torch_refuses_arrive_too(server):
    for name, (make, dtype) in kinds.BEYOND_TORCH.items():
        got = batch_at(server, kinds.NAMES.index(name), batch_size=4)
        assert got.dtype == dtype
        assert np.array_equal(got, [make(i) for i in range(4)])


def test_numpy_output_holds_the_same_values(server, monkeypatch):
    for name in ("numpy types", "large"):
        arrays = batch_at(server, kinds.NAMES.index(name), batch_size=4)
        tensors = batch_at(server, kinds.NAMES.index(name), batch_size=4, output="torch")
        assert_same([torch.from_numpy(array) for array in arrays], tensors)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(shardfeed.Error, match="bfloat16, which NumPy does not have"):
        batch_at(server, 0, batch_size=4)


def test_single_samples_keep_their_structure(server):
    single = 4 * len(kinds.NAMES)
    assert_same(batch_at(server, single, batch_size=None), kinds.SINGLE)
    strided = batch_at(server, 4 * kinds.NAMES.index("strided"), batch_size=None, output="torch")
    assert_same(strided, tuple(map(torch.as_tensor, kinds.CASES["strided"](0))))
    with pytest.raises(shardfeed.SampleError, match="deeper than the limit of 32"):
        batch_at(server, single + 1, batch_size=None)


def test_a_named_tuple_needs_no_class_in_the_trainer(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "kinds")
    point = batch_at(server, kinds.NAMES.index("nested"), batch_size=4)[7]
    assert (type(point).__name__, point.name) == ("Point", ("p0", "p1", "p2", "p3"))
    assert "kinds" not in sys.modules


def test_transform_and_collate_are_applied(serve):
    flags = ["--transform", source("plain:doubled"), "--collate", source("plain:joined")]
    for dataset, args in [("plain:ten", {}), ("plain:Together", {"folder": ".", "at": -1})]:
        server = serve(dataset, *flags, **args)
        assert batch_at(server, 1, batch_size=3) == {"text": "6-8-10", "none": None}
        assert batch_at(server, 4, batch_size=None) == {"index": 8}
