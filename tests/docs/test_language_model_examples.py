"""examples/pretraining and examples/chat, with fewer steps than they take by default."""

import os
import re
import signal
from contextlib import suppress

import transformers
from harness import EXAMPLES, descendants, example_env, run_example, wait_gone
from models import DISTILGPT2, GPT2, downloaded


def checksums(output):
    return {int(step): data for step, data in re.findall(r"step (\d+): data (\w+)", output)}


def test_pretraining_that_is_killed_goes_on_with_one_rank_and_the_same_stream(
    tmp_path, cache_dir, spawn
):
    downloaded(GPT2)
    run_example("pretraining/corpora.py", tmp_path)
    flags = [tmp_path, "--seq-len=32", "--batch-size=4", "--more-code-from=15"]
    troubled = [*flags, "--checkpoint", tmp_path / "troubled.pt"]
    command = [EXAMPLES / "launch", EXAMPLES / "pretraining/train.py", *troubled, "--steps=9999"]
    ranks, before = spawn(command, env=example_env()), {}
    try:
        while 12 not in before:
            line = ranks.stdout.readline()
            assert line, "the ranks have ended"
            before |= checksums(line)
    finally:
        for pid in (processes := [ranks.pid, *descendants(ranks.pid)]):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    wait_gone(processes)
    before |= checksums(ranks.stdout.read())

    steps = f"--steps={max(before) + 18}"
    after = run_example("pretraining/train.py", *troubled, steps)
    unbroken = run_example(
        "pretraining/train.py", *flags, "--checkpoint", tmp_path / "other.pt", steps
    )
    assert min(checksums(after)) in range(11, max(before) + 3, 10)
    assert before.items() | checksums(after).items() == checksums(unbroken).items()
    assert len({*checksums(unbroken).values()}) == max(before) + 18
    # An untrained model's is log(50257), which is 10.8.
    assert float(after.rpartition("held-out loss: ")[2]) < 10


def test_fine_tuning_learns_the_assistants_turns_alone(tmp_path, cache_dir):
    """The model is a tiny one of distilgpt2's kind."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded(DISTILGPT2).parent)
    tokenizer.save_pretrained(model := tmp_path / "model")
    transformers.set_seed(0)
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(model)

    run_example("chat/chats.py", chats := tmp_path / "chats.jsonl")
    flags = ["--model", model, "--output", tmp_path / "out", "--steps=15", "--learning-rate=0.03"]
    output = run_example("chat/train.py", chats, *flags)
    before, after = re.search(r"held-out loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before) - 1

    # The first word is in every prompt, and the second in fewer answers.
    (trained,) = (tmp_path / "out").glob("checkpoint-*")
    ids = tokenizer("User:", return_tensors="pt")["input_ids"]
    logits = transformers.GPT2LMHeadModel.from_pretrained(trained)(ids).logits[0, -1]
    assert logits[tokenizer.encode(" What")[0]] < logits[tokenizer.encode(" Return")[0]] - 1
