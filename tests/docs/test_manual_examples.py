"""The manual's examples, run from its Markdown.

Each page's test supplies what the examples presume, and checks what they did. A `text` block right
below an example has to match its output, with `...` for what varies.
"""

import json
import re
import shlex
from contextlib import closing

import numpy as np
import pytest
import yaml
from formats import FORMATS, compress, write, write_lines, write_tar
from harness import ROOT, flat, source, wait_until
from manual import PAGES, names
from manual_reader import Reader
from models import GPT2, HUB, SMOLLM2, downloaded
from pictures import write_folder
from stock import documented, output, private_network, program, run
from texts import real_texts, write_megatron

# What cannot run as it is printed, by its beginning, under the test that checks it instead.
ELSEWHERE = {
    "test_an_install_from_git_serves_and_reads_without_torch": ["pip install . "],
    "test_the_demo_survives_its_kill": ["cargo run --release -- demo"],
    "test_the_scripts_have_the_flags_that_are_shown": ["tests/run", "bench/run"],
    "test_the_release_uses_the_secrets_that_were_made": ["kubectl ", "helm upgrade --install "],
    "test_a_rollout_with_a_typo_in_one_dataset_stops_and_its_trainer_goes_on": ["helm rollback "],
    "test_a_reload_adds_a_dataset_and_a_client_while_another_is_being_read": ["docker/reload "],
    "test_the_documented_autoscaling_rule_gives_the_share_of_waiting": ["# prometheus-adapter"],
    "test_trainers_get_a_quiet_epoch_while_replicas_are_killed_cut_off_and_restarted": [
        "cd docker && "
    ],
    "test_fashion_training_learns_and_ends_with_the_same_weights_when_workers_are_killed": [
        "shardfeed serve python:examples/fashion/",
        "examples/launch examples/fashion/",
    ],
    "test_pretraining_that_is_killed_goes_on_with_one_rank_and_the_same_stream": [
        "python examples/pretraining/",
        "examples/launch examples/pretraining/",
    ],
    "test_a_classifier_learns_and_a_pretrained_one_predicts_as_on_torchvisions_crops": [
        "python examples/classifier/"
    ],
    "test_the_documented_job_trains_on_two_nodes_and_ends_cleanly": ["sbatch "],
    "test_one_trainer_uses_every_backend_and_status_counts_them": ["upstream shardfeed", "http:\n"],
    "test_fine_tuning_learns_the_assistants_turns_alone": ["python examples/chat/"],
    "test_the_stock_clients_command_prints_batches_and_errors": [
        "pip install grpcio",
        "examples/grpc_client/generate",
        "python examples/grpc_client/client.py",
    ],
}
EXCUSED = tuple(flat(ELSEWHERE.values()))
# Files that no command of their page uses, so that the page's test does.
USED_BY_TESTS = ("mix.toml", "prepare.yaml")
FOLLOWED = set()
BLOCKS = [block for page in PAGES.values() for block in page.blocks]

DATA = """
import numpy as np

def make(split="train", root=None):
    return [(np.full(3, index, np.float32), index) for index in range(1000)]

train = make()

def clips():
    return type("Clips", (), {"__iter__": lambda self: iter(range(100))})()
"""
# Each file has two prompts of 13 layers, 3 tokens and 4 values, which tell the layer and the token.
ACTIVATIONS = """
    import os, torch

    os.makedirs("{folder}")
    prompt = (10 * torch.arange(13.0)[:, None, None] + torch.arange(3)[:, None]).repeat(1, 1, 4)
    for number in range(8):
        torch.save([prompt, prompt], f"{folder}/group_{{number}}.pt")
"""
LAST_ROWS = "assert torch.cat(list(loader)).tolist() == [[122] * 4] * 16"


def follows(page):
    FOLLOWED.add(page)
    return pytest.mark.parametrize("reader", [page], indirect=True)


@pytest.fixture
def reader(request, spawn, tmp_path):
    (tmp_path / "data.py").write_text(DATA)
    with (
        private_network() as network,
        closing(Reader(PAGES[request.param], EXCUSED, tmp_path, network, spawn)) as reader,
    ):
        yield reader
    assert not [str(block) for block in reader.unread]


def commands(start):
    parts = [part for block in BLOCKS for part in block.parts if part.startswith(start)]
    return [shlex.split(part, comments=True) for part in parts]


def test_every_block_is_run_or_checked_elsewhere_or_is_plain_text():
    for block in BLOCKS:
        excused = all(part.startswith(EXCUSED) for part in block.parts)
        runs = block.language in ("python", "sh")
        if block.file:
            shell = [other.text for other in PAGES[block.page].blocks if other.language == "sh"]
            runs = block.file in "".join(shell) or block.file in USED_BY_TESTS
        runs &= block.page in FOLLOWED
        assert runs or excused or block.language == "text", f"no test checks {block}"

    for start in EXCUSED:
        assert any(part.startswith(start) for block in BLOCKS for part in block.parts), start
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert {*ELSEWHERE} <= {*re.findall(r"^def (test_\w+)", code, re.MULTILINE)}


LANGUAGE_MODEL = """
    import shardfeed, transformers

    config = transformers.LlamaConfig(vocab_size=50257, hidden_size=8, num_attention_heads=1)
    config.update({"num_hidden_layers": 1, "intermediate_size": 8})
    model = transformers.LlamaForCausalLM(config)
"""
CLASSIFIER = """
    import shardfeed, torch
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 3))
    criterion = torch.nn.CrossEntropyLoss()
"""
# Only shardfeed's iterators have `workers`.
TORCH_SCRIPT = "import torch; print(iter(torch.utils.data.DataLoader([0], num_workers=1)).workers)"


def write_corpus(folder):
    prose = "".join(json.dumps({"text": text[:500]}) + "\n" for text in real_texts()[:40])
    write(folder / "web/0.jsonl.zst", compress(prose.encode(), ".zst"))
    write_lines(folder / "code/0.jsonl", [{"content": "x = 1", "licence": "MIT"}] * 100)


def shorten(text):
    """Makes a pretraining example local and small."""
    text = text.replace("s3://corpus/", "").replace("10**8", "16")
    return text.replace("seq_len=2048", "seq_len=64")


@pytest.fixture
def gpt2():
    """Skips before there is a reader to complain of what is unread."""
    return downloaded(GPT2)


@follows("README.md")
def test_the_readme(gpt2, reader):
    write_corpus(reader.folder)
    (reader.folder / "gpt2").symlink_to(gpt2.parent)
    write_folder(reader.folder / "photos", count=30)
    (reader.folder / "train.py").write_text(TORCH_SCRIPT)
    reader.follow_next()

    reader.python(LANGUAGE_MODEL)
    reader.follow_next(shorten)
    reader.python("assert loss > 0 and len(train) == 2 and batch['labels'].shape == (8, 64)")

    reader.python(CLASSIFIER)
    reader.follow_next()
    reader.python("assert loss > 0 and batch['image'].shape == (27, 3, 224, 224)")

    printed = reader.follow_next(lambda text: text.replace("per-node 8", "per-node 2"))
    assert printed.count("Worker(index=0") == 2
    reader.follow()


@follows("docs/loaders.md")
def test_the_loaders_page(reader):
    (reader.folder / "train.py").write_text(TORCH_SCRIPT)
    assert "Worker(index=0" in reader.follow("patch")[0]
    reader.python("import shardfeed, torch; from data import train as dataset")
    reader.python(ACTIVATIONS.format(folder="acts"))
    for heading in "DataLoader", "load", "connect":
        reader.follow(heading)
        reader.python("assert sum(len(labels) for _, labels in loader) == 1000; del loader")
    reader.python("loader = rows")
    reader.python(LAST_ROWS)


@follows("docs/quickstart.md")
def test_the_quick_start(reader):
    (reader.folder / "data.py").unlink()
    reader.follow("Install", "Replace torch's loader", "Serve and connect", "Survive a crash")
    reader.follow("Save and resume")
    assert reader.python("print(*(d.signal_name for d in loader.failures))") == "SIGKILL\n"
    reader.follow()


@follows("docs/python.md")
def test_the_python_page(reader):
    reader.python("import shardfeed, torch; from data import train as dataset")
    reader.follow("load")
    reader.python("model = torch.nn.Linear(1, 1); next(iter(loader))")
    reader.follow()
    assert reader.python("print(sum(len(labels) for _, labels in loader))") == f"{1000 - 256}\n"
    assert reader.python("print(*shardfeed.load([Fraction(1, 3)], batch_size=None))") == "1/3\n"


@follows("docs/dataloader.md")
def test_the_dataloader_page(reader):
    reader.python("import shardfeed, torch; from data import train as dataset")
    reader.follow("DataLoader")
    counted = {"rewrite": lambda text: text.replace("...", "steps += 1")}
    reader.python("steps = 0")
    reader.follow("Without changing a line", **counted)
    reader.python("""
        assert (len(labels), steps) == (1000 % 64, 16)
        path, batches = "checkpoint.pt", iter(loader)
        seen = next(batches)[1].tolist()
    """)
    reader.follow(rewrite=lambda text: text.replace("...", "seen += batch[1].tolist()"))
    reader.python("assert sorted(seen) == list(range(1000))")


@follows("docs/files.md")
def test_the_files_page(reader):
    reader.python(ACTIVATIONS.format(folder="acts") + "    import shardfeed")
    (reader.folder / "chats").mkdir()
    for split in ("train", "test"):
        (reader.folder / f"chats/{split}.jsonl").write_text('{"messages": [{"content": "Hi"}]}')
    _, inspected, printed = reader.follow()
    assert printed == "2 [{'content': 'Hi'}]\n"
    assert reader.python("print(chats.samples)") == "1\n"
    reader.python(LAST_ROWS)
    assert "samples  48\n" in inspected
    assert reader.shell("shardfeed read 127.0.0.1:7461 acts").startswith("48 samples")


@follows("docs/large-data.md")
def test_the_large_data_page(reader):
    FORMATS["jsonl-zst"](reader.folder / "corpus", [8] * 16)
    for path in (reader.folder / "corpus").iterdir():
        path.rename(str(path).replace("ndjson", "jsonl"))
    reader.python("import shardfeed")
    reader.env.update(SLURM_ARRAY_TASK_ID="7", SLURM_ARRAY_TASK_COUNT="8")
    _, whole, of_slurm, _ = reader.follow()
    assert reader.python("print(len(list(loader)))") == "2\n"
    assert whole.startswith("corpus: 16 files") and of_slurm.startswith("corpus: 2 files")

    job = yaml.safe_load((reader.folder / "prepare.yaml").read_text())["spec"]
    command = shlex.join(["shardfeed", *job["template"]["spec"]["containers"][0]["args"]])
    for there, here in {"s3://data/": "", "=/": "=", "$(INDEX)": job["completions"] - 1}.items():
        command = command.replace(there, str(here))
    assert reader.shell(command).startswith("corpus: 2 files")


@follows("docs/choosing.md")
def test_the_choosing_page(reader):
    write_lines(reader.folder / "rows.jsonl", ({"text": "x" * (n % 20)} for n in range(1000)))
    write_lines(reader.folder / "code.jsonl", [{"text": "pass"}] * 100)
    reader.python("import shardfeed")
    reader.follow()
    assert reader.shell("shardfeed prepare --config mix.toml").startswith("text/code: 1 files")
    assert reader.python("print(long.samples, len(list(weighted)))") == "500 10\n"


CHAT = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hi there."}]


@follows("docs/language-models.md")
def test_the_language_models_page(reader):
    for model in GPT2, SMOLLM2:
        downloaded(model)
    reader.env["HF_HUB_CACHE"] = str(HUB)
    write_corpus(reader.folder)
    write_lines(reader.folder / "chats.jsonl", [{"messages": CHAT}] * 3)
    (reader.folder / "megatron").mkdir()
    write_megatron(reader.folder / "megatron/web.bin", [[5, 6, 50256]] * 9)
    reader.python(LANGUAGE_MODEL)
    reader.follow(rewrite=shorten)
    reader.python("""
        assert loss > 0 and len(train) == 2 and held_out.samples > 0 and tokens.samples == 1
        (batch,) = chats
        learnt = tokenizer.decode(batch["labels"][batch["labels"] != -100])
        assert learnt == "Hi there.<|im_end|>\\n" * 3, learnt
    """)


@follows("docs/images.md")
def test_the_images_page(reader):
    folder = write_folder(reader.folder / "photos", count=30)
    (reader.folder / "shards").mkdir()
    sample = {"__key__": "0", "jpg": (folder / "cat/000.jpg").read_bytes(), "cls": b"7"}
    write_tar(reader.folder / "shards/0.tar", [sample])
    reader.python(CLASSIFIER)
    reader.follow()
    reader.python("""
        assert loss > 0 and next(iter(valid))["image"].dtype == torch.float32
        assert next(iter(shards))["cls"].tolist() == [7]
        assert next(iter(jittered))["image"].shape == (30, 3, 224, 224)
    """)
    assert reader.shell("shardfeed read 127.0.0.1:7461").startswith("30 samples")


@follows("docs/streams.md")
def test_the_streams_page(reader):
    reader.shell("shardfeed serve python:data.py:clips prompts=python:data.py:train --workers 1")
    reader.python("""
        import multiprocessing, shardfeed

        multiprocessing.set_start_method("fork")
        frames = range(10)

        def simulate(item):
            with open("simulated", "a") as file:
                print(item, file=file)
    """)
    reader.follow()
    reader.python("assert [len(batch) for batch in loader] == [32] * 3")
    reader.python("assert batch[1].tolist() == list(range(992, 1000))")
    simulated = (reader.folder / "simulated").read_text().split()
    assert sorted(map(int, simulated)) == sorted([*range(10)] * 3)


@follows("docs/teams.md")
def test_the_teams_page(reader):
    for team in "vision", "speech":
        (reader.folder / f"{team}.token").write_text(f"{team}-secret")
    reader.env["SHARDFEED_TOKEN"] = "speech-secret"
    reader.follow()
    status = json.loads(reader.shell("shardfeed status --json --token-file vision.token"))
    assert [dataset["name"] for dataset in status["datasets"]] == ["vision-train"]


@follows("docs/commands.md")
def test_the_commands_page_and_its_json_keys(reader):
    acts = reader.folder / "data" / "acts"
    acts.mkdir(parents=True)
    np.save(acts / "0.npy", np.zeros((5, 13, 4)))
    reader.follow("serve", "profile", "read", "health", "run")

    reader.python("""
        import shardfeed
        loader = shardfeed.connect("127.0.0.1:7461", "train", queue="open", output="numpy")
        next(batches := iter(loader))
    """)
    wait_until(lambda: '"peer"' in reader.shell("shardfeed status --json"), "its report")
    (server,) = map(json.loads, reader.follow("status"))
    (train,) = (dataset for dataset in server["datasets"] if dataset["name"] == "train")
    assert documented_keys("status") == keys(
        server,
        train,
        *train["workers"][:1],
        *train["trainers"][:1],
        *server["jobs"],
        *server["replicas"],
    )

    (inspected,) = map(json.loads, reader.follow("inspect"))
    reader.follow()
    assert reader.shell("shardfeed read unix:feed.sock acts").startswith("5 samples")
    (acts / "empty.npy").touch()
    (bad,) = json.loads(reader.shell("shardfeed inspect data --json --bad-files skip"))["bad_files"]
    write_lines(reader.folder / "ids.jsonl", [{"input_ids": [1, 2]}])
    packed = json.loads(
        reader.shell("shardfeed inspect ids.jsonl --json --pack cut --seq-len 2 --eos 0")
    )
    assert {*packed} == {*inspected, "text"}
    photos = json.loads(reader.shell(f"shardfeed inspect {write_folder(acts / 'photos')} --json"))
    assert documented_keys("inspect") == keys(
        packed | photos, *inspected["fields"], bad, packed["text"]
    )


def documented_keys(command):
    return keys(*(names(row[1]) for row in PAGES["docs/commands.md"].table(command, "JSON object")))


def keys(*objects):
    return [sorted(one) for one in objects]


@pytest.fixture
def grpcurl():
    """Skips before there is a reader to complain of what is unread."""
    program("grpcurl")


@follows("docs/protocol.md")
def test_the_protocol_page(grpcurl, reader):
    reader.shell(f"shardfeed serve train={source('plain:Numbers')} --workers 1")
    epoch, share, _ = reader.follow()
    assert epoch.count('"samples": "4"') == 25
    assert re.search(r'"end": {\s+"batches": "25"', epoch)

    ours = reader.python("""
        import base64, shardfeed
        options = {"batch_size": 4, "shuffle": True, "seed": 7, "rank": 1, "world_size": 2}
        loader = shardfeed.connect("127.0.0.1:7461", output="numpy", **options)
        loader.set_epoch(2, 3)
        for _, batch in zip(range(2), loader):
            print(base64.b64encode(batch["index"].tobytes()[:30]).decode())
    """)
    assert re.findall(r'"data": "(.{40})', share) == ours.split()


@follows("docs/deployment.md")
def test_the_deployment_page(reader):
    reader.follow("1. Build an image", rewrite=lambda text: text.replace("/app/", ""))
    reader.follow("2. Try it with Compose", "3. Make the secrets")
    reader.env.update(SHARDFEED_TOKEN_FILE="token", SHARDFEED_TLS_CA="tls.crt")
    reader.address = "feed-shardfeed.data.svc:7461"
    reader.shell("shardfeed serve --config shardfeed.toml --tls-cert tls.crt --tls-key tls.key")
    reader.python("import shardfeed")
    reader.follow()
    assert reader.python("print(len(loader), loader.samples)") == "4 1000\n"


def test_the_release_uses_the_secrets_that_were_made(tmp_path):
    (tmp_path / "docker").symlink_to(ROOT / "docker")
    for name in "values.yaml", "shardfeed.toml":
        (tmp_path / name).write_text(documented(f"# {name}"))
    (command,) = commands("helm upgrade --install ")
    arguments = command[3:]
    rendered = run(program("helm"), "template", *arguments, cwd=tmp_path, env={"HOME": tmp_path})
    objects = {one["kind"]: one for one in yaml.safe_load_all(output(rendered)) if one}
    assert objects["ConfigMap"]["data"] == {"shardfeed.toml": documented("# shardfeed.toml")}

    namespace = arguments[arguments.index("-n") + 1]
    assert f'"{objects["Service"]["metadata"]["name"]}.{namespace}.svc:7461"' in documented(
        "loader"
    )
    volumes = objects["Deployment"]["spec"]["template"]["spec"]["volumes"]
    secrets = [volume["secret"] for volume in volumes if "secret" in volume]
    token, tls = sorted(secrets, key=lambda secret: len(secret["items"]))
    create = f"kubectl -n {namespace} create secret"
    assert [shlex.join(words) for words in commands("kubectl ")] == [
        f"kubectl create namespace {namespace}",
        f"{create} generic {token['secretName']} --from-file={token['items'][0]['key']}",
        f"{create} tls {tls['secretName']} --cert tls.crt --key tls.key",
        f"{create} generic feed-clients --from-file=vision --from-file=speech",
    ]


def test_the_scripts_have_the_flags_that_are_shown():
    """One runs these tests, and the other takes far longer than they do."""
    for script, *arguments in commands(("tests/run", "bench/run")):
        assert (ROOT / script).stat().st_mode & 0o100
        code = "".join(path.read_text() for path in (ROOT / script).parent.glob("*.py"))
        for flag in (word for word in arguments if word.startswith("--")):
            assert f'"{flag}"' in code


FRAMEWORKS = f"""
    import os, sys
    from unittest import mock

    address, epochs, resume, folder = "127.0.0.1:7461", 2, None, "out"
    sys.path.append("{ROOT}/tests/frameworks")
    sys.argv[1:] = address, os.getcwd()

    import lightning as L, shardfeed, torch
    from accelerate import Accelerator
    from ranks import Model, launch
    from torch.distributed.device_mesh import init_device_mesh
    from transformers import TrainingArguments

    class Module(L.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            pass

    module = Module()
    module.model = model = Model()

    def on_ranks(processes, *parts):
        def main():
            for part in parts:
                exec(part, globals())

        main.__name__ = f"of-{{processes}}"
        with mock.patch.dict(os.environ):
            launch(main, processes)
"""


@follows("docs/frameworks.md")
def test_the_frameworks_page(reader):
    """test_frameworks.py goes further with each recipe."""

    def on_ranks(processes, check):
        return lambda text: f"on_ranks({processes}, {text!r}, {check!r})"

    sources = f"train={source('plain:Numbers')} valid={source('plain:ten')}"
    reader.shell(f"shardfeed serve {sources} --workers 1")
    reader.python(FRAMEWORKS)
    (reader.folder / "train.py").write_text(TORCH_SCRIPT)
    assert "Worker(index=0" in reader.follow("Frameworks")[0]
    reader.follow("Tensor parallelism", rewrite=on_ranks(4, "assert len(train) == 13"))
    reader.follow("Lightning", rewrite=on_ranks(2, "assert len(model.seen) == 2 * 13"))

    counted = {"rewrite": lambda text: text.replace("...", "steps += 1")}
    reader.python("""
        steps, resume = 0, True
        train.set_epoch(1, 5)
        checkpoint = {"data": train.state_dict(), "epoch": 1}
        train.set_epoch(0)
    """)
    reader.follow("DDP", **counted)
    assert reader.python("print(steps)") == "20\n"
    reader.python("""
        first, resume, accelerator = 0, None, Accelerator(gradient_accumulation_steps=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    """)
    reader.follow("Accelerate")
    assert reader.python("print(scheduler.last_epoch); model.seen.clear()") == f"{2 * 13}\n"
    reader.follow()
    assert reader.python("print(len(model.seen))") == "75\n"


# The examples' programs run in one session, with a tiny model in a folder of the real one's name.
AUTOENCODER = """
    import runpy, shlex, sys, torch, transformers

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    letters = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(name)
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=4, n_head=1)
    transformers.GPT2Model(config).save_pretrained(name)

    def python(command):
        sys.argv[:] = shlex.split(command, comments=True)[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
"""


@follows("examples/README.md")
def test_the_autoencoder_learns_from_cached_activations(reader):
    (reader.folder / "examples").symlink_to(ROOT / "examples")
    (block,) = (block for block in reader.unread if "autoencoder" in block.heading)
    reader.unread.remove(block)
    cache, inspect, train = block.parts
    reader.python(AUTOENCODER)
    reader.python(f"python({cache.partition('#')[0] + '--prompts 16'!r})")
    assert "bfloat16 [8]" in reader.shell(inspect)
    explained = re.findall(r"(-?[\d.]+)% of the variance", reader.python(f"python({train!r})"))
    assert len(explained) == 4
    assert float(explained[-1]) > float(explained[0])
    reader.follow()
