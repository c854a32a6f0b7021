"""Fine-tunes distilgpt2 on packed chats, with loss on the assistant's turns alone."""

import argparse
from typing import Any

import shardfeed
from shardfeed.transformers import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

BATCH_SIZE = 4
# distilgpt2 has no template of its own. `generation` marks what the model is to learn.
TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}\n{% endif %}"
    "{% endfor %}"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="JSON Lines or Parquet, with a field `messages`")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", default="chat-model")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = TEMPLATE

    def tokenize(row: dict[str, Any]) -> dict[str, list[int]]:
        chat: Any = tokenizer.apply_chat_template(
            row["messages"], return_assistant_tokens_mask=True
        )
        pairs = zip(chat["input_ids"], chat["assistant_masks"], strict=True)
        return {"input_ids": chat["input_ids"], "labels": [id if on else -100 for id, on in pairs]}

    common: dict[str, Any] = {"tokenizer": tokenize, "eos": tokenizer.eos_token_id, "split_seed": 0}
    common.update(pack="fit", seq_len=128, too_long="truncate", batch_size=BATCH_SIZE)
    train = shardfeed.load(options.source, split="[:95%]", shuffle=True, **common)
    valid = shardfeed.load(options.source, split="[95%:]", **common)

    model = AutoModelForCausalLM.from_pretrained(options.model)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        learning_rate=options.learning_rate,
        # With a cache, Transformers would let the chats of a pack see each other.
        use_cache=False,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=valid)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"held-out loss: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")

    question = [{"role": "user", "content": "What does math.cbrt do?"}]
    prompt = f"{tokenizer.apply_chat_template(question, tokenize=False)}Assistant:"
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=30, use_cache=True)[0]))


if __name__ == "__main__":
    main()
