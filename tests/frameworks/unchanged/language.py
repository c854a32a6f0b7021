"""A small language model, and what its two trainers have in common."""

from mishap import kill_a_worker
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, set_seed

ARGUMENTS = {
    "output_dir": "output",
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "dataloader_num_workers": 2,
    "save_strategy": "no",
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
}


class Mishap(TrainerCallback):
    def on_step_end(self, *_, **__):
        kill_a_worker()


def small_model(vocabulary):
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_attention_heads=1, **sizes))
