"""The manual's tables against `--help`, the Python signatures and the protocol, and its links."""

import inspect
import re
from functools import cache

import pytest
import shardfeed
import torch
from harness import ROOT, cli
from manual import PAGES, names
from probes import ADMIN, get

COMMANDS, FILES, PYTHON = (PAGES[f"docs/{name}.md"] for name in ("commands", "files", "python"))
FILE_OPTIONS = FILES.column("Options", "File option")
DATASET_OPTIONS = COMMANDS.column("serve", "Dataset option")
SAMPLE_OPTIONS = COMMANDS.column("serve", "Sample option")
SERVER_OPTIONS = COMMANDS.column("serve", "Server option")
CACHE_OPTIONS = {name: text for name, text in SERVER_OPTIONS.items() if name.startswith("cache_")}
CREDENTIALS = COMMANDS.column("Reaching a server", "Flag")
SUBCOMMANDS = ["demo", "serve", "status", "profile", "inspect", "prepare", "read", "health", "run"]
OTHER_VARIABLES = {"version": "SHARDFEED_DATA_VERSION"}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_relative_links_and_anchors_resolve(page):
    for link in page.links:
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.path.parent / path).resolve() if path else page.path
            assert target.exists() and target.is_relative_to(ROOT), link
            assert not anchor or anchor in PAGES[str(target.relative_to(ROOT))].anchors, link


def test_the_readme_leads_to_every_page():
    assert {*PAGES} - {*PAGES["README.md"].links} == {"README.md"}


@cache
def help_text(*command):
    return cli(*command, "--help", check=True).stdout


def helped(command):
    """Each flag's variable and default."""
    flags = {}
    for entry in re.split(r"\n +(?:-\w, )?(?=--[a-z])", help_text(command))[1:]:
        entry = " ".join(entry.split())
        notes = dict(re.findall(r"\[(env|default): ([^=\]]*).*?\]", entry))
        flags[re.match(r"[\w-]+", entry)[0]] = (notes.get("env"), notes.get("default"))
    del flags["--help"]
    return flags


def plain(default):
    """As `--help` would write it."""
    return None if default in ("none", "off") else re.sub(r'"|,(?=\d)', "", default)


def in_the_manual(command):
    options = {}
    if command == "serve":
        options = SERVER_OPTIONS | DATASET_OPTIONS
    if command in ("serve", "inspect", "prepare"):
        options |= CACHE_OPTIONS | SAMPLE_OPTIONS | FILE_OPTIONS
    if command == "prepare":
        options["config"] = SERVER_OPTIONS["config"]
    flags = {flag: (None, plain(text)) for flag, text in COMMANDS.column(command, "Flag").items()}
    for name, text in options.items():
        variable = OTHER_VARIABLES.get(name, f"SHARDFEED_{name.upper()}")
        flags[f"--{name.replace('_', '-')}"] = (variable, plain(text))
    if command in ("status", "profile", "read", "health"):
        flags |= {flag: (variable, None) for flag, variable in CREDENTIALS.items()}
    return flags


def test_every_command_is_compared():
    listed = help_text().split("Commands:")[1].split("Options:")[0]
    assert re.findall(r"^  (\w+)", listed, re.MULTILINE) == [*SUBCOMMANDS, "help"]


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_help_and_the_manual_have_the_same_flags_variables_and_defaults(command):
    assert helped(command) == in_the_manual(command)


def test_the_manual_speaks_of_no_other_variable():
    def variables(texts):
        return set(re.findall(r"SHARDFEED_\w+", "".join(texts)))

    spoken_of = variables(page.text for page in PAGES.values())
    assert {*OTHER_VARIABLES.values()} <= spoken_of <= variables(map(help_text, SUBCOMMANDS))


def defaults(function):
    """As the manual would write them."""
    return {
        name: "required" if one.default is one.empty else repr(one.default).replace("'", '"')
        for name, one in inspect.signature(function).parameters.items()
        if name != "self"
    }


def members(kind):
    return {name for name in {*vars(kind), *inspect.get_annotations(kind)} if name[0] != "_"}


def added_to_torchs():
    ours, theirs = defaults(shardfeed.DataLoader), defaults(torch.utils.data.DataLoader)
    assert [*ours.items()][: len(theirs)] == [*theirs.items()]
    return dict([*ours.items()][len(theirs) :])


def test_the_signatures_are_those_in_the_manual():
    assert defaults(shardfeed.connect) == PYTHON.column("connect", "Argument")
    assert defaults(shardfeed.run) == PYTHON.column("run", "Argument")
    assert defaults(shardfeed.patch) == added_to_torchs()
    assert added_to_torchs() == PAGES["docs/dataloader.md"].column("What it adds", "Keyword")
    assert defaults(shardfeed.DataQueue) == PAGES["docs/streams.md"].column("DataQueue", "Argument")


def test_load_has_the_keywords_and_defaults_of_connect_and_serve():
    shared, *groups = (names(row[1]) for row in PYTHON.table("load", "Described under"))
    of_dataset = {name: text for name, text in DATASET_OPTIONS.items() if name != "required"}
    assert groups == [[*of_dataset], [*SAMPLE_OPTIONS], [*CACHE_OPTIONS], [*FILE_OPTIONS]]
    options = of_dataset | SAMPLE_OPTIONS | CACHE_OPTIONS | FILE_OPTIONS

    of_connect, of_load = defaults(shardfeed.connect), defaults(shardfeed.load)
    assert {*of_load} == {"source", "queue", *shared, *options}
    assert [of_load[name] for name in shared] == [of_connect[name] for name in shared]
    for name, text in options.items():
        # `None` leaves it to the code that `serve` uses too.
        assert of_load[name] == "None" or plain(of_load[name]) == plain(text), name


def test_the_manual_lists_the_members_of_each_class():
    def listed(page, heading, corner):
        return {*PAGES[f"docs/{page}.md"].column(heading, corner)} - {"len", "with"}

    with shardfeed.load(range(3), workers=1) as loader:
        public = {name for name in dir(loader) if name[0] != "_"}
    assert listed("python", "Loader", "On a `Loader`") == public
    assert listed("dataloader", "What it adds", "Attribute") == members(shardfeed.DataLoader)
    assert listed("streams", "DataQueue", "Method") == members(shardfeed.DataQueue)
    for error in shardfeed.WorkerDied, shardfeed.SampleError:
        assert listed("python", "Errors", f"On a `{error.__name__}`") == members(error)
    errors = {error.__name__ for error in shardfeed.Error.__subclasses__()}
    assert listed("python", "Errors", "Error") == errors


def test_the_methods_are_shown_with_their_parameters():
    shown = {
        shardfeed.Loader: PYTHON.table("Loader", "On a `Loader`"),
        shardfeed.DataLoader: PAGES["docs/dataloader.md"].table("What it adds", "Attribute"),
        shardfeed.DataQueue: PAGES["docs/streams.md"].table("DataQueue", "Method"),
    }
    for kind, rows in shown.items():
        for name in members(kind):
            if inspect.isfunction(method := getattr(kind, name, None)):
                words = ", ".join(f"{key}={text}" for key, text in defaults(method).items())
                assert f"`{name}({words.replace('=required', '')})`" in str([r[0] for r in rows])


def test_the_python_page_names_all_that_is_public():
    """The keywords and members of the classes are compared with their own pages, above."""
    public = {*shardfeed.__all__, "DataLoader", "DataQueue", "__version__"}
    public |= {*defaults(shardfeed.load)}
    assert not public - {*names(PYTHON.prose)}

    modules = (ROOT / "python" / "shardfeed").glob("[!_]*.py")
    assert [module.stem for module in modules] == ["transformers"]


@pytest.mark.parametrize(
    "name", ["connect", "load", "run", "register_type", "DataLoader", "DataQueue"]
)
def test_a_docstring_describes_each_argument(name):
    thing = getattr(shardfeed, name)
    described = re.findall(r"^    (\w+): ", inspect.getdoc(thing), re.MULTILINE)
    lender = {"DataLoader": torch.utils.data.DataLoader, "load": shardfeed.connect}.get(name)
    borrowed = defaults(lender) if lender else ()
    assert described == [keyword for keyword in defaults(thing) if keyword not in borrowed]


def test_the_manual_lists_every_metric(serve):
    _, page = get(serve("plain:ten", *ADMIN), "/metrics")
    listed = PAGES["docs/service.md"].column("Probes and metrics", "Metric, after `shardfeed_`")
    assert sorted(listed) == sorted(re.findall(r"# TYPE shardfeed_(\w+)", page))


def test_the_protocol_page_has_every_call_kind_and_code():
    page = PAGES["docs/protocol.md"]
    proto = (ROOT / "proto" / "shardfeed" / "v1" / "service.proto").read_text()
    response = proto.split("message ReadResponse {")[1].split("}")[0]
    expected = {
        ("Calls", "`shardfeed.v1.FeedService`"): re.findall(r"rpc (\w+)", proto),
        ("The stream", "Kind"): re.findall(r"(\w+) = \d+;", response),
        ("Errors", "Code"): re.findall(r"^//   ([A-Z_]{7,}) ", proto, re.MULTILINE),
    }
    for table, found in expected.items():
        assert sorted(page.column(*table)) == sorted(found) != []
