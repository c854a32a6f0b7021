import sys

from datasets import Dataset
from language import ARGUMENTS, Mishap, small_model
from mishap import print_weights
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
chats = [
    [
        {"role": "user", "content": f"What is {n} squared?"},
        {"role": "assistant", "content": f"{n * n}"},
    ]
    for n in range(24)
]
model = small_model(len(tokenizer))
trainer = SFTTrainer(
    model,
    SFTConfig(**ARGUMENTS, bf16=False, gradient_checkpointing=False),
    train_dataset=Dataset.from_dict({"messages": chats}),
    processing_class=tokenizer,
    callbacks=[Mishap()],
)
trainer.train()
print_weights(model)
