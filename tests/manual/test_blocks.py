"""Runs or checks every block of the manual. pages.py says how."""

import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import machine
import pages
import pytest
from pages import ROOT

BLOCKS = [block for page in pages.PAGES for block in pages.blocks_of(pages.read(page), page)]
DATA = ROOT / "tests" / "checkpoint" / "data"
EARLY_FAILURE = 99
SEPARATORS = {";", "&&", "||", "|", "&"}
A_COMMAND = re.compile(
    r"^\s*(\$ |\./|scripts/|import |#include|(quantcheck|make|cmake|pip|python3?|cc|nvcc|git) )",
    re.MULTILINE,
)


def each(*kinds, language=None):
    chosen = [b for b in BLOCKS if b.kind in kinds and language in (None, b.language)]
    return pytest.mark.parametrize("block", chosen, ids=str)


def blocks_after(block):
    return [b for b in BLOCKS if b.page == block.page and b.line > block.line]


def build_folder():
    if not (folder := os.environ.get("builddir")):  # noqa: SIM112 (automake's spelling)
        pytest.skip("there is no build folder")
    return Path(folder)


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """In it, `python` and `pytest` are those that run this test."""
    folder = tmp_path_factory.mktemp("bin")
    for name, arguments in ("python", ""), ("python3", ""), ("pytest", "-m pytest"):
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    prefix = subprocess.check_output(["quantcheck", "--prefix"], text=True).strip()
    variables = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"} | os.environ
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    # A block may run the tests, and those must not start the slow blocks again.
    variables.pop("QUANTCHECK_MANUAL_SLOW", None)
    return variables


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(page):
        folder = tmp_path_factory.mktemp(Path(page).stem)
        shutil.copy(DATA / "gguf" / "llama-q4_k_m.gguf", folder / "model.gguf")
        shutil.copytree(DATA / "dense-bf16", folder / "model")
        for name in "examples", "studies":
            shutil.copytree(ROOT / name, folder / name)
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)
        return folder

    return folder_of


def make_checkout(folder):
    """Gives the commands that enter a copy of the sources, as a new user would have them."""
    if not (ROOT / ".git").exists():
        pytest.skip("the sources are not a git checkout")
    if not (folder / "checkout").exists():
        copy = f"git -C {shlex.quote(str(ROOT))} ls-files -z | tar c -C {shlex.quote(str(ROOT))}"
        (folder / "checkout").mkdir()
        subprocess.run(
            f"{copy} --null -T - | tar x -C checkout", shell=True, cwd=folder, check=True
        )
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    ours = "PYTHONPATH PKG_CONFIG_PATH QUANTCHECK QUANTCHECK_LIBRARY srcdir builddir"
    return f"unset {ours}; . venv/bin/activate; cd checkout\n"


def strictly(commands):
    """`bash -e` overlooks a failure before `&&`. And only the last command may give the status that
    a block expects."""
    earlier, _, last = commands.replace("\\\n", " ").replace(" && ", "; ").rstrip().rpartition("\n")
    return f"trap 'exit {EARLY_FAILURE}' ERR\n{earlier}\ntrap - ERR\n{last}"


def script_for(block, folder):
    if block.language == "python":
        (folder / "block.py").write_text(block.text)
        return "python block.py"
    if block.language == "c":
        (folder / "block.c").write_text(block.text)
        compiler = "cc -Wall -Werror block.c $(pkg-config --cflags quantcheck)"
        if not re.search(r"\bint main\(", block.text):
            return f"{compiler} -c"
        libraries = "$(pkg-config --libs quantcheck) -lm"
        run_path = "-Wl,-rpath,$(pkg-config --variable=libdir quantcheck)"
        return f"{compiler} {libraries} {run_path} -o block\n./block"
    if "build" in block.words:
        return f"cd {shlex.quote(str(build_folder()))}\n{strictly(block.text)}"
    if "checkout" in block.words:
        return make_checkout(folder) + strictly(block.text)
    return strictly(block.text)


def needs_of(block):
    return block.words["needs"].split(",") if "needs" in block.words else []


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_is_of_a_known_kind(page):
    assert not re.search(r"```|~~~|<pre|<code", pages.prose_of(pages.read(page)))
    blocks = [block for block in BLOCKS if block.page == page]
    for before, block in zip([None, *blocks], blocks, strict=False):
        assert block.kind, f"{block}: no test knows the fence '{block.fence}'"
        assert set(needs_of(block)) <= machine.NEEDS, f"{block}: machine.py lacks a name"
        assert block.text.replace("...", "").strip(), f"{block} is empty"
        if block.kind == "formula":
            assert not A_COMMAND.search(block.text), f"{block}: a formula holds a command"
        if block.kind == "output":
            assert before, f"{block} is the output of nothing"
            assert before.kind == "run", f"{block} is the output of nothing"
        if block.kind == "file":
            name = Path(block.words["file"])
            later = [b.text for b in blocks_after(block) if b.kind in ("run", "file")]
            used = "cmake " if name.name == "CMakeLists.txt" else name.stem
            assert any(used in text for text in later), f"{block}: no later block uses {name}"


@pytest.fixture
def clean_build_folder(block):
    """Removes the files that a block names and leaves there, which `make distclean` would miss."""
    before = set(build_folder().iterdir()) if "build" in block.words else None
    yield
    if before is not None:
        made = [path for path in set(build_folder().iterdir()) - before if path.stem in block.text]
        subprocess.run(["rm", "-rf", *made], check=True)


@each("run")
@pytest.mark.usefixtures("clean_build_folder")
def test_a_block_runs(block, folder_of, environment):
    if "slow" in block.words and not machine.slow_is_wanted():
        pytest.skip("it is slow, and QUANTCHECK_MANUAL_SLOW is not set")
    if missing := [need for need in needs_of(block) if not machine.has(need)]:
        pytest.skip(f"it needs {', '.join(missing)}")
    folder = folder_of(block.page)
    for saved in BLOCKS:
        if saved.page == block.page and saved.kind == "file" and saved.line < block.line:
            (folder / saved.words["file"]).write_text(saved.text)

    # The closing `exit` keeps the shell alive, so that a signal gives its usual status.
    command = ["bash", "-e", "-o", "pipefail", "-c", script_for(block, folder) + "\nexit"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=folder, env=environment, text=True, **streams)
    assert done.returncode == int(block.words.get("status", 0)), done.stdout[-5000:]
    for shown in blocks_after(block)[:1]:
        if shown.kind == "output":
            assert pages.first_missing_line(shown.text, done.stdout) is None, done.stdout[-5000:]


@each("from")
def test_a_quotation_matches_its_file(block):
    assert block.words["from"] != block.page
    assert pages.first_missing_line(block.text, pages.read(block.words["from"])) is None


@each("run", "file", language="python")
def test_python_is_well_formed(block):
    compile(block.text, str(block), "exec")


@functools.cache
def options_of(command):
    text = subprocess.check_output(["quantcheck", command, "--help"], text=True)
    return {"--help", *re.findall(r"--[a-z0-9-]+", text)}


def commands_in(script):
    """The words of each simple command, without the variables that are set before it."""
    for line in script.replace("\\\n", " ").splitlines():
        tokens = shlex.shlex(line, posix=True, punctuation_chars=";&|")
        tokens.whitespace_split = True
        for is_separator, words in itertools.groupby(tokens, SEPARATORS.__contains__):
            command = list(itertools.dropwhile(re.compile(r"\w+=|do$|then$").match, words))
            if command and not is_separator:
                yield command


@each("run", language="sh")
def test_commands_name_only_what_exists(block):
    """This is all that a block gets on a machine that has to skip it."""
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for program, *arguments in commands_in(block.text):
        if Path(program).name == "quantcheck" and not arguments[0].startswith("-"):
            options = {word.partition("=")[0] for word in arguments if word.startswith("--")}
            assert options <= options_of(arguments[0])
        if program == "make" and "build" in block.words:
            makefile = (build_folder() / "Makefile").read_text()
            for word in arguments:
                if not word.startswith("-"):
                    assert word.partition("=")[0] in makefile + pages.read("fuzz/run")
        for word in program, *arguments:
            if re.match(r"(scripts|studies|examples)/", word):
                assert (ROOT / word).exists() or (ROOT / f"{word}.c").exists(), word


@pytest.mark.parametrize(
    "fence",
    [
        "",
        "yaml",
        "sh setup",
        "text",
        "json",
        "python build",
        "sh needs",
        "sh file=a slow",
        "sh output",
    ],
)
def test_a_fence_that_nothing_would_test_is_unknown(fence):
    (block,) = pages.blocks_of(f"Text.\n\n```{fence}\nfalse\n```\n")
    assert block.kind is None


@pytest.mark.parametrize(
    ("commands", "status"),
    [("false && true\ntrue", EARLY_FAILURE), ("false\nfalse", EARLY_FAILURE), ("true\nfalse", 1)],
)
def test_no_failure_in_a_block_is_overlooked(commands, status):
    assert subprocess.run(["bash", "-e", "-c", strictly(commands)]).returncode == status


def test_an_excerpt_must_keep_its_order():
    assert pages.first_missing_line("one ... three\nfour", "one two  three\n four") is None
    assert pages.first_missing_line("three\ntwo", "one two three") == "two"
