"""Files of public models. `tests/setup` runs this to download them."""

from pathlib import Path

HUB = Path(__file__).parents[2] / ".venv" / "hub"
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOLLM2, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"
T5, RESNET = "google-t5/t5-small", "timm/resnet18.a1_in1k"


def downloaded(model, name="tokenizer.json"):
    import pytest

    found = next(HUB.glob(f"models--{model.replace('/', '--')}/snapshots/*/{name}"), None)
    return found or pytest.skip(f"tests/setup has not downloaded {model}")


if __name__ == "__main__":
    import sys

    from huggingface_hub import hf_hub_download

    failed, of_tokenizer = False, ["config.json", "tokenizer_config.json", "tokenizer.json"]
    files = dict.fromkeys([GPT2, DISTILGPT2, SMOLLM2, BERT, T5], of_tokenizer)
    for model, names in (files | {RESNET: ["model.safetensors"]}).items():
        try:
            for name in names:
                hf_hub_download(model, name, cache_dir=HUB)
        except Exception as error:
            failed = True
            print(f"{model}: {error}", file=sys.stderr)
    if failed:
        sys.exit(1)
    (HUB / "complete").touch()
