"""Today's build keeps what every release has promised. See README.md beside this file."""

import functools
import re

import pytest
import shardfeed
import tomllib
import torch
from harness import ROOT, cli
from released import config, protocol
from released.fixtures import RELEASES, module, read_checkpoint, read_json, unpack_data
from released.states import resumed
from released.surface import surface
from stock import output

pytestmark = pytest.mark.filterwarnings(
    "ignore:(a shuffle window|This DataLoader will create|ComplexHalf)"
)
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each(table):
    """Each case of a table in each release's cases.py."""
    cases = [
        pytest.param(release, name, case, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, case in getattr(module(release, "cases"), table).items()
    ]
    return pytest.mark.parametrize(("release", "name", "case"), cases)


@pytest.fixture(scope="module")
def data_of(tmp_path_factory):
    return functools.cache(lambda release: unpack_data(release, tmp_path_factory.mktemp("data")))


@each("LOADER_STATES")
def test_a_loaders_state_resumes(data_of, release, name, case):
    stored = read_json(release / "states" / f"loader-{name}.json")
    assert resumed(case, data_of(release), stored["state"]) == stored["following"]


@each("DATALOADER_STATES")
def test_a_dataloaders_state_resumes(data_of, release, name, case):
    state = read_checkpoint(release / "states" / f"dataloader-{name}.pt.xz")
    stored = read_json(release / "states" / f"dataloader-{name}.json")
    assert resumed(case, data_of(release), state) == stored["following"]


@each("ORDERS")
def test_an_order_and_its_fingerprint_are_unchanged(data_of, release, name, case):
    assert case(data_of(release)) == read_json(release / "orders.json")[name]


def settings(release):
    return tomllib.loads((release / "shardfeed.toml").read_text())


@each_release
def test_the_config_file_is_served(data_of, tmp_path_factory, release):
    # A socket's path has to be short.
    folder = tmp_path_factory.mktemp("config")
    with config.serving(release, data_of(release), folder) as server:
        assert config.served(server) == read_json(release / "served.json")
        module(release, "cases").check_settings(server, folder)


@pytest.mark.parametrize("table", ["", "[datasets.any]"], ids=["server", "dataset"])
def test_every_key_of_today_is_in_a_config_file(tmp_path, table):
    # The answer to a key that is like none lists them all.
    (tmp_path / "odd.toml").write_text(f"{table}\n0 = 0")
    refusal = cli("serve", "--config", tmp_path / "odd.toml").stderr
    known = re.search("the keys here are (.*)", refusal)[1].split(", ")
    files = [settings(release) for release in RELEASES]
    tables = [own for file in files for own in file["datasets"].values()] if table else files
    assert set(known) - {key for own in tables for key in own} == set()


@each_release
def test_the_protocol_has_no_breaking_change(release):
    output(protocol.buf("breaking", ROOT / "proto", "--against", release / "protocol.binpb"))


def spelt(value):
    """Equal for values of equal structure, types and bits."""
    if isinstance(value, torch.Tensor):
        bits = value.flatten().view(torch.uint8).tolist()
        return type(value), vars(value), value.dtype, value.shape, bits
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [spelt(item) for item in items]
    return type(value), value


def fields_in(node):
    inner = getattr(node, node.WhichOneof("kind"))
    children = [
        child for field in ("items", "keys", "values") for child in getattr(inner, field, ())
    ]
    return {field.name for field, _ in node.ListFields()}.union(*map(fields_in, children))


@each_release
def test_a_stored_batch_of_every_kind_decodes_the_same(release):
    messages = protocol.messages(release)
    batch = messages["Batch"].FromString((release / "batch.binpb").read_bytes())
    root = messages["Node"].FromString(batch.data[batch.layout_offset :])
    assert fields_in(root) == set(root.DESCRIPTOR.fields_by_name)

    with protocol.replaying(release, batch) as address, shardfeed.connect(address) as loader:
        (decoded,) = loader
    assert spelt(decoded) == spelt(module(release, "cases").every_kind())


def test_nothing_public_is_removed_or_changed(tmp_path):
    today = surface(tmp_path)
    for release in RELEASES:
        lines = (release / "surface.txt").read_text().splitlines()
        gone = [line for line in lines if line not in today]
        assert not gone, "\n".join([f"{release.name} had:", *gone])
