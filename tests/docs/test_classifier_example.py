"""examples/classifier, on fewer photos than it takes by default."""

import re

from harness import run_example
from models import RESNET, downloaded
from pictures import photographs


def test_a_classifier_learns_and_a_pretrained_one_predicts_as_on_torchvisions_crops(tmp_path):
    downloaded(RESNET, "model.safetensors")
    (wallpapers := tmp_path / "wallpapers").mkdir()
    for path in photographs()[2::3]:
        (wallpapers / path.name).symlink_to(path)
    run_example("classifier/photos.py", wallpapers, photos := tmp_path / "photos", "--each=20")

    trained = run_example("classifier/train.py", photos, "--size=32", "--epochs=20")
    assert float(trained.split()[-1]) >= 0.8
    same, count, most = re.findall(r"[\d.]+", run_example("classifier/compare.py", photos))
    assert int(same) >= 0.95 * int(count) > 0
    assert float(most) < 0.1
