"""Lists what is public in today's build, one fact a line, so that an addition only adds lines."""

import ast
import inspect
import json
import re
import warnings
from pathlib import Path

import pytest
import shardfeed
from harness import Server, cli, source, wait_until
from probes import ADMIN, get

PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__")


def surface(folder):
    with warnings.catch_warnings(action="ignore"):
        return {*python_names(), *commands(), *of_a_server(folder)}


def signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty]
    yield f"python {name} requires ({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        how = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"python {name} {how} {parameter.name}{default}"
        for word in re.findall(
            r"'(\w+)'", str(parameter.annotation) if "Literal" in str(parameter) else ""
        ):
            yield f"python {name} {parameter.name} may be {word}"


def members(name, kind):
    for base in kind.__mro__[1:]:
        if base.__module__.partition(".")[0] != "typing" and base is not object:
            yield f"python {name} is a {base.__name__}"
    for member, value in vars(kind).items():
        if member in PROTOCOLS or not member.startswith("_"):
            yield f"python {name}.{member}"
            if inspect.isfunction(value) and member not in PROTOCOLS:
                yield from signature(f"{name}.{member}", value)


def python_names():
    for name in [*shardfeed.__all__, "DataLoader", "DataQueue", "__version__"]:
        value = getattr(shardfeed, name)
        yield f"python {name}"
        if inspect.isclass(value):
            yield from members(name, value)
        # Users make no Loader or error themselves.
        made = ("DataLoader", "DataQueue", "Files", "RemoteDataset")
        if inspect.isfunction(value) or name in made:
            yield from signature(name, value)
    # To import it would take seconds, and its methods follow those of Transformers anyway.
    for node in ast.parse(Path(shardfeed.__file__).with_name("transformers.py").read_text()).body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield f"python transformers.{node.name}"
    loader = shardfeed.DataLoader([0])
    for name in inspect.signature(shardfeed.DataLoader).parameters:
        if hasattr(loader, name):
            yield f"python DataLoader.{name}"


def attributes(name, value):
    return (f"python {name}.{key}" for key in vars(value) if not key.startswith("_"))


def commands():
    top = cli("--help", check=True).stdout
    yield from flags("shardfeed", top)
    listed = top.partition("Commands:")[2].partition("\n\n")[0]
    for command in {*re.findall(r"^  (\w+)", listed, re.MULTILINE)} - {"help"}:
        text = cli(command, "--help", check=True).stdout
        usage = re.search(rf"Usage: shardfeed {command}(.*)", text)[1].replace("[OPTIONS]", "")
        yield f"command {command}"
        for place, word in enumerate(usage.split()):
            need = "optional" if word.startswith("[") else "required"
            yield f"command {command} argument {place} is {need}"
        yield from flags(command, text)


def flags(command, text):
    for entry in re.split(r"\n(?=  -\w, --|      --|  [\[<])", text)[1:]:
        entry = " ".join(entry.split())
        flag = re.match(r"(?:-\w, )?(--[\w-]+)( <)?", entry)
        name = f"command {command} {flag[1] if flag else 'argument'}"
        if flag:
            yield f"{name} VALUE" if flag[2] else name
        yield from (f"{name} reads {found}" for found in re.findall(r"SHARDFEED_\w+", entry))
        # A default of several words is prose.
        yield from (f"{name} defaults to {v}" for v in re.findall(r"\[default: (\S+)\]", entry))
        for values in re.findall(r"\[possible values: (.*?)\]", entry):
            yield from (f"{name} may be {value}" for value in values.split(", "))


def keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    else:
        kinds = {type(None): "null", bool: "boolean", str: "string"}
        yield f"{path}: {kinds.get(type(value), 'number')}"


def metrics(page):
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", page, re.MULTILINE):
        yield f"metric {name} is a {kind}"
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", page, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            fixed = f"={value}" if label in ("cause", "reason") else ""
            yield f"metric {name} has {label}{fixed}"


def of_a_server(folder):
    """One that has something for every key: a bad file, a death, and a trainer in mid-epoch."""
    (folder / "good.jsonl").write_text('{"a": [1, 2]}\n')
    (folder / "bad.jsonl").write_text("{")
    report = cli("inspect", folder, "--json", "--bad-files", "skip", check=True)
    yield from keys("inspect --json ", json.loads(report.stdout))

    (folder / "config").write_text(
        f"""
        [datasets.files]
        source = "*.jsonl"
        bad_files = "skip"
        [datasets.faulty]
        source = "{source("faulty:Faulty")}"
        args = {{ faults = {{ 0 = "segv" }}, length = 1_000_000_000 }}
        """
    )
    options = ["--config", folder / "config", "--workers=1", "--retries=0", "--log-format=json"]
    server = Server([*options, *ADMIN], folder / "log")
    try:
        yield from observe(server.start())
    finally:
        server.stop()


def observe(server):
    with server.connect("files") as loader:
        yield from attributes("Loader", loader)
        yield from attributes("Loader.sampler", loader.sampler)
        yield from attributes("Loader.workers[]", wait_until(lambda: loader.workers)[0])
        yield from attributes("SampleError", loader.skipped[0])
    with server.connect("faulty") as loader:
        with pytest.raises(shardfeed.WorkerDied) as raised:
            next(iter(loader))
        yield from attributes("WorkerDied", raised.value)
        loader.set_epoch(0, 1)
        next(batches := iter(loader))
        yield from keys("status --json ", server.status())
        del batches

    for route in re.findall(r"/\w+", get(server, "/absent")[1]):
        yield f"admin {route} answers {get(server, route)[0]}"
    yield from metrics(get(server, "/metrics")[1])
    logged = wait_until(lambda: re.search(r'.*"signal":.*\n', server.log), "the death in the log")
    yield from keys("log of a death ", json.loads(logged[0]))
