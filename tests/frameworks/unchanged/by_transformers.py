import torch
from language import ARGUMENTS, Mishap, small_model
from mishap import print_weights
from transformers import Trainer, TrainingArguments

model = small_model(50)
dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (70, 6))]
args = TrainingArguments(**ARGUMENTS, ddp_backend="gloo")
assert args.world_size == 2
Trainer(model, args, train_dataset=dataset, callbacks=[Mishap()]).train()
print_weights(model)
torch.distributed.destroy_process_group()
