"""No command loses work: its inputs, a person's edits, or a budget. The tables are generated."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_secure.cli.main import main
from flower_secure.errors import FileError
from flower_secure.simulations.launch.launcher import RunError
from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.sites import read_sites

RELEASED = Path(__file__).parents[1] / "formats" / "1"
STATS = "stats --exact north.csv south.csv"
SPEND = f"{STATS} --epsilon 1 --ledger kept"
SIMULATE = "simulate --data north.csv south.csv --label died"
LONG = "x" * 300


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for name in ("north.csv", "south.csv"):
        columns = {"age": generator.integers(20, 90, 200), "died": generator.integers(0, 2, 200)}
        pd.DataFrame(columns).to_csv(name, index=False)


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command, in which a simulation ends where Flower would start."""

    def launch(_app, _config, _sites, on_line, *_):
        on_line("a line of the log")
        raise RunError("launched")

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("flower_secure.simulations.launch.simulate.launch", launch)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["flower-secure", *command.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(command, ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(run, tmp_path):
    """Run a command that must fail in one line and change no file, and give that line."""

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def refused(command):
        before, result = contents(), run(command)
        assert result.returncode != 0
        assert contents() == before
        (line,) = result.stderr.splitlines()
        return line

    return refused


@pytest.mark.parametrize(
    "out", ["north.csv", "kept/../south.csv", "link.csv", "agreed.toml", "kept/site-1.sqlite"]
)
def test_stats_overwrites_no_input(run, refused, out):
    os.link("north.csv", "link.csv")
    run("schema north.csv --out agreed.toml")
    assert "is also an input" in refused(f"{SPEND} --schema agreed.toml --out {out}")


def test_stats_replaces_its_result_until_that_is_edited(run, refused):
    for bins in (2, 3):
        assert run(f"{STATS} --bins {bins} --out figures.csv").returncode == 0
    assert len(list(Path().glob("figures*"))) == 1
    with open("figures.csv", "a") as file:
        file.write("checked by hand\n")
    assert "was changed after" in refused(f"{SPEND} --out figures.csv")


def test_stats_leaves_a_copy_of_a_result_alone(run, refused):
    run(f"{STATS} --bins 2 --out figures.csv")
    earlier = shutil.copy("figures.csv", "earlier.csv")
    assert "exists already" in refused(f"{STATS} --out {earlier}")


@pytest.mark.parametrize("out", [".", "north.csv/figures.csv", LONG], ids=["folder", "in", "long"])
def test_stats_spends_nothing_on_what_it_cannot_write(refused, out):
    assert f"{out} cannot be written" in refused(f"{SPEND} --out {out}")


def test_simulate_replaces_its_draft_until_that_is_reviewed(run, refused):
    for options in ("", "--positive 0"):
        assert "launched" in run(f"{SIMULATE} {options} --out .").stderr
    assert not list(Path().glob("*.kept-*"))
    assert Path("flower.log").read_text() == "a line of the log\n"
    schema = Path("schema.toml")
    schema.write_text(reviewed := schema.read_text().replace("drafted = true", "drafted = false"))
    assert "schema.toml was changed after" in refused(f"{SIMULATE} --out .")
    assert "launched" in run(f"{SIMULATE} --schema schema.toml --out .").stderr
    assert schema.read_text() == reviewed


@pytest.mark.parametrize(
    "name", ["schema.toml", "summary.json", "report.html", "model.safetensors", "audit.jsonl"]
)
def test_simulate_leaves_a_persons_file_alone(refused, name):
    Path(name).write_text("my own")
    assert name in refused(f"{SIMULATE} --out .")


def test_simulate_overwrites_no_input_through_its_log(run):
    rows = Path("north.csv").read_bytes()
    os.symlink("north.csv", "flower.log")
    assert "is also an input" in run(f"{SIMULATE} --out .").stderr
    assert Path("north.csv").read_bytes() == rows


@pytest.mark.parametrize("command", ["stats", "schema", "simulate --label died --data"])
@pytest.mark.parametrize("again", ["north.csv", "link.csv", "copy.csv"])
def test_a_file_counts_once(refused, command, again):
    os.symlink("north.csv", "link.csv")
    shutil.copy("north.csv", "copy.csv")
    line = refused(f"{command} north.csv south.csv {again}")
    assert "given twice" in line or "is a copy of" in line


def test_read_sites_takes_a_file_once():
    north = Path("north.csv")
    with pytest.raises(FileError, match="given twice"):
        read_sites([north, north.absolute()], draft_schema([north]))


def test_a_log_is_not_compared_with_its_own_copy(refused):
    shutil.copy(RELEASED / "audit.jsonl", "copy.jsonl")
    assert "is a copy of" in refused(f"audit verify {RELEASED / 'audit.jsonl'} copy.jsonl")


@pytest.mark.parametrize(
    "command",
    [
        "schema {}",
        "schema north.csv --out {}",
        "schema north.csv --check {}",
        "stats north.csv {}",
        "stats north.csv south.csv --epsilon 1 --ledger {}",
        "score {} north.csv",
        "score model north.csv --out {}",
        "simulate --label died --data {}",
        SIMULATE + " --schema {}",
        SIMULATE + " --out {}",
        SIMULATE + " --ledger {}",
        "bench --out {}",
        "bundle {}",
        "ledger {}",
        "audit verify {}",
        "audit verify north.csv --roster {}",
        "keys show {}",
        "keys check {}",
        "keys retire --dir {}",
        "keys install {} --dir keys --fingerprint 0",
    ],
)
def test_too_long_a_path_gets_one_line(refused, command):
    line = refused(command.format(LONG))
    assert LONG in line
    assert "File name too long" in line


@pytest.mark.parametrize("command", [f"{SPEND} --out new", f"{SIMULATE} --out new"])
def test_a_disk_without_room_is_found_before_any_spend(refused, command):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        line = refused(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "new" in line
    assert "File too large" in line


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_standard_output_gets_one_line(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", "from flower_secure.cli.main import main; main()"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*command, "keys", "show", RELEASED / "card.json"], stdout=full, stderr=subprocess.PIPE
        )
    (line,) = result.stderr.decode().splitlines()
    assert line.endswith("standard output cannot be written: No space left on device")


@pytest.mark.parametrize(
    "step", ["flower_secure.tables.formats._read_text", "flower_secure.tables.sites.read_sites"]
)
def test_too_little_memory_gets_one_line(refused, monkeypatch, step):
    monkeypatch.setattr(step, lambda *_, **__: np.empty(2**60, np.uint8))
    line = refused(STATS)
    assert "not enough memory" in line
    assert "north.csv" in line


def test_a_fault_in_the_code_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr("flower_secure.tables.sites.read_sites", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(STATS)
