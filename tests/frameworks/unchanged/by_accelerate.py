import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from mishap import kill_a_worker, print_weights
from torch.utils.data import DataLoader, TensorDataset

set_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
dataset = TensorDataset(torch.randn(300, 5), torch.randn(300, 1))
loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2)
model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(loader))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
assert accelerator.num_processes == 2
for _ in range(2):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        kill_a_worker()
print_weights(model)
accelerator.end_training()
