"""Runs a pretrained ResNet-18 on shardfeed's centre crops and on torchvision's."""

import argparse

import shardfeed
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import datasets, models, transforms

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder

    model = models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))

    image = {"size": 224, "resize": 256, "mean": MEAN, "std": STD}
    with shardfeed.load(folder, image=image, batch_size=32) as loader:
        ours = torch.cat([model(batch["image"]).softmax(1) for batch in loader])
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    dataset = datasets.ImageFolder(
        folder, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    )
    batches = torch.utils.data.DataLoader(dataset, batch_size=32)
    theirs = torch.cat([model(images).softmax(1) for images, _ in batches])

    print(f"same prediction: {(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)}")
    print(f"largest difference in a probability: {(ours - theirs).abs().max():.3f}")


if __name__ == "__main__":
    main()
