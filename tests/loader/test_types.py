"""Tensor subclasses, images, paths and registered classes, with `load` and over gRPC."""

import dataclasses
import subprocess
import warnings

import detection
import pytest
import shardfeed
import torch
from harness import Server, python_command, source
from torchvision.transforms.v2 import functional


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    (folder / "config").write_text(
        "".join(
            f"[datasets.{name}]\nsource = '{source(f'detection:{name}')}'\nworkers = 1\n"
            for name in ("Scenes", "Everything", "Lossy", "endless")
        )
    )
    server = Server(["--config", folder / "config"], folder / "log").start()
    yield server.address
    server.stop()


@pytest.fixture(params=["load", "connect"])
def open_loader(request, address):
    def open_it(name, **options):
        if request.param == "connect":
            return shardfeed.connect(address, name, **options)
        return shardfeed.load(getattr(detection, name)(), workers=1, **options)

    return open_it


def assert_same_tensor(got, sent):
    assert (type(got), vars(got), got.dtype) == (type(sent), vars(sent), sent.dtype)
    assert torch.equal(got, sent)


def assert_intact(got, sent):
    for name in ("image", "mask", "boxes"):
        assert_same_tensor(got[name], sent[name])
    annotation = got["annotation"]
    assert type(annotation) is detection.Annotation
    assert (annotation.source, annotation.area) == (sent["annotation"].source, 1.5)
    assert_same_tensor(annotation.boxes, sent["boxes"])
    assert (type(got["span"]), vars(got["span"])) == (detection.Span, vars(sent["span"]))
    # Pillow compares the mode, the size, the palette, `info` and the pixels.
    assert got["pictures"] == sent["pictures"]
    assert functional.horizontal_flip(got["boxes"])[0, 0] == 8


@pytest.mark.filterwarnings("error")
def test_each_type_arrives_intact(open_loader):
    with open_loader("Everything", batch_size=None) as loader:
        samples = list(loader)
    assert len(samples) == 4
    for index, sample in enumerate(samples):
        assert_intact(sample, detection.Everything()[index])


@shardfeed.register_type
@dataclasses.dataclass
class Derived:
    given: int
    unset: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.twice = 2 * self.given


def test_a_dataclass_has_the_attributes_that_it_had():
    with shardfeed.load([Derived(2)], batch_size=None, workers=1) as loader:
        assert [vars(sample) for sample in loader] == [{"given": 2, "twice": 4}]


def test_they_do_through_a_remote_dataset(address):
    remote = shardfeed.RemoteDataset(address, "Everything")
    assert_intact(remote[2], detection.Everything()[2])
    [batch] = shardfeed.DataLoader(remote, 4, collate_fn=list)
    assert_intact(batch[3], detection.Everything()[3])


def test_stacked_boxes_and_masks_are_warned_of(open_loader):
    with open_loader("Scenes", batch_size=4) as loader, pytest.warns(RuntimeWarning) as caught:
        [batch] = loader
    assert [str(it.message).split()[2] for it in caught] == ["['mask']", "['boxes']"]
    assert {*map(type, batch.values())} == {torch.Tensor}


def test_each_field_that_loses_its_type_is_named_once(open_loader):
    with warnings.catch_warnings(record=True) as caught, open_loader("Lossy", batch_size=2) as it:
        warnings.simplefilter("always")
        batches = [*it, *it]
    assert [str(warning.message).split(";")[0] for warning in caught] == [
        "the field ['target']['boxes'] has lost its type 'BoundingBoxes' in a stack",
        "the field ['tagged'] has lost its type 'Tagged'",
        "the field ['masked'] has lost its type 'MaskedArray'",
    ]
    assert type(batches[0]["tagged"]) is type(batches[0]["target"]["boxes"]) is torch.Tensor


def test_a_trainer_that_has_registered_nothing_gets_plain_values_and_imports_nothing(address):
    script = """
        import sys, shardfeed
        loader = shardfeed.connect(sys.argv[1], "Everything", batch_size=None, output="numpy")
        sample = next(iter(loader))
        print(sample["span"], sorted(sample["annotation"]), type(sample["boxes"]).__name__)
        print({"detection", "torch", "torchvision"} & {*sys.modules})
    """
    done = subprocess.run(python_command(script, address), capture_output=True, text=True)
    assert done.stdout == "(0, 'end') ['area', 'boxes', 'source'] ndarray\nset()\n", done.stderr
    assert "['span'] has lost its type 'Span'; call shardfeed.register_type" in done.stderr
    assert """['mask'] has lost its type 'Mask', which needs output="torch\"""" in done.stderr


def test_a_class_of_the_script_is_found_by_its_name_and_checked(address):
    script = """
        import dataclasses, sys, shardfeed
        loader = shardfeed.connect(sys.argv[1], "Everything", batch_size=None, output="numpy")
        for fields in (["area", "boxes", "source"], ["boxes", "depth"]):
            shardfeed.register_type(dataclasses.make_dataclass("Annotation", fields))
            print(next(iter(loader))["annotation"].source)
    """
    done = subprocess.run(python_command(script, address), capture_output=True, text=True)
    assert done.stdout == "clips/0.mp4\n"
    assert "cannot unflatten the Annotation" in done.stderr and "field 'depth'" in done.stderr


def test_a_class_that_flattens_to_itself_is_refused_at_the_depth_limit(address):
    with (
        shardfeed.connect(address, "endless", batch_size=None) as loader,
        pytest.raises(shardfeed.SampleError, match="nested deeper than the limit of 32"),
    ):
        list(loader)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((detection.Tagged,), "only a dataclass needs neither"),
        ((dataclasses.make_dataclass("Half", ["a"]), vars), "pass both"),
        ((dict, dict, dict), "built-in"),
        (("Span",), "takes a class"),
    ],
)
def test_what_cannot_be_registered(arguments, message):
    with pytest.raises(TypeError, match=message):
        shardfeed.register_type(*arguments)
