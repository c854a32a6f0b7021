from pathlib import Path

import numpy as np
import timm
import torch
from mishap import kill_a_worker, print_weights
from PIL import Image
from timm.data import create_dataset, create_loader

pixels = np.random.default_rng(0).integers(0, 256, (48, 40, 40, 3), np.uint8)
for number, image in enumerate(pixels):
    Path(f"photos/{number % 3}").mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(f"photos/{number % 3}/{number}.jpg")

torch.manual_seed(0)
model = timm.create_model("test_resnet", num_classes=3)
# Its workers are persistent, and its worker_init_fn has the augmentations drawn as in torch.
options = {"is_training": True, "num_workers": 2, "device": torch.device("cpu")}
loader = create_loader(create_dataset("", "photos"), (3, 32, 32), batch_size=4, **options)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(2):
    for images, labels in loader:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        kill_a_worker()
print_weights(model)
