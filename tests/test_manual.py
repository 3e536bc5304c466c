"""The manual's examples run as typed, page by page, and its links and options exist.

`sh` and `python` blocks run in order. A block with `title="FILE"` is that file, or an edit to it if it is
TOML that exists. A `text` block straight after a `python` one is its output. Pretrained models have their
real weights, but see small inputs and few passes, to be quick.
"""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tomlkit
import typer
from markdown_it import MarkdownIt
from sample_inputs import write_inputs
from server_helpers import run_server_process

import dissonance as dn
from dissonance.cli.app import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SKIPPED_PROGRAMS = ("make", "source", "pip", "python", "python3")
"""Installing is what `.ci/run` does, and benchmarks need an idle machine."""
PRETRAINED_MODEL = r"_in1k|dinov2|dissonance demo"
"""A page that matches is marked slow, apart from one that covers the default engine in `make test`."""


def parse_tokens(page):
    blocks = MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def list_code_blocks(page):
    return [token for token in parse_tokens(page) if token.type == "fence"]


def merge_settings(old, new):
    return old | {k: merge_settings(old.get(k, {}), v) if isinstance(v, dict) else v for k, v in new.items()}


def write_file(path, content):
    if path.suffix == ".toml" and path.exists():
        content = tomlkit.dumps(merge_settings(*map(tomllib.loads, (path.read_text("utf-8"), content))))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")


def run_script(script, run):
    for words in filter(
        None, (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    ):
        if words[:2] == ["dissonance", "serve"]:
            with run_server_process(dn.open_study(*words[2:])):
                pass
        elif words[0] not in SKIPPED_PROGRAMS:
            assert words[0] in ("dissonance", ".venv/bin/dissonance")
            run(*words[1:])


def make_page_parameter(page):
    source = "".join(block.content for block in list_code_blocks(page) if block.info != "text")
    is_slow = re.search(PRETRAINED_MODEL, source) or page.name in (
        "causality.md",
        "choosing.md",
    )  # These train.
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


# The sample files are too small for most analyses, and the reports warn of it.
@pytest.mark.filterwarnings("ignore::dissonance.DissonanceWarning")
@pytest.mark.parametrize("page", [make_page_parameter(page) for page in PAGES if list_code_blocks(page)])
def test_examples_run(page, run, quick_models, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    blocks, names, previous_output = list_code_blocks(page), {}, None
    write_inputs("".join(block.content for block in blocks if block.info != "text"), request)
    for block in blocks:
        language, title = re.fullmatch(r'(\w+)(?: title="(.+)")?', block.info).groups()
        if language == "text" and previous_output:
            assert block.content == previous_output
        previous_output = None
        if title:
            write_file(Path(title), block.content)
        elif language == "sh":
            run_script(block.content, run)
        elif language == "python":
            capsys.readouterr()
            exec(compile(block.content, f"{page.name}:{block.map[0]}", "exec"), names)
            previous_output = capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in parse_tokens(page))
    for target in (target for target in targets if target and "://" not in target):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], target


def test_the_manual_has_every_option_and_no_other():
    def list_options(group, name):
        flags = (flag for parameter in group.params for flag in (*parameter.opts, *parameter.secondary_opts))
        yield name, {flag for flag in flags if flag.startswith("--")}
        for word, command in getattr(group, "commands", {}).items():
            yield from list_options(command, f"{name} {word}")

    options, documented_options = dict(list_options(typer.main.get_command(app), "dissonance")), set()
    all_options = set().union(*options.values())
    code = (
        token.content
        for page in PAGES
        for token in parse_tokens(page)
        if token.type in ("fence", "code_inline")
    )
    for line in (line.removeprefix("$ ") for text in code for line in text.splitlines()):
        flags = set(re.findall(r"--\w[\w-]*", line))
        documented_options |= flags
        if line.startswith("dissonance "):
            command = max((name for name in options if f"{line} ".startswith(f"{name} ")), key=len)
            assert command != "dissonance" or flags, line
            assert flags - {"--help"} <= options[command], line
    # Either form of a switch documents both.
    documented_options |= {flag.replace("--no-", "--") for flag in documented_options} | {
        f"--no-{flag[2:]}" for flag in documented_options
    }
    assert sorted(all_options - documented_options) == []
