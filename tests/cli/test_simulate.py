import json
import signal
import subprocess
import sys

import psutil
import pytest
import safetensors
import torch
from safetensors.torch import load_file

from flower_secure.cli.main import main

COMMAND = ["flower-secure", "simulate"]


def run(folder, *options):
    return subprocess.run([*COMMAND, *options], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def run_here(tmp_path, monkeypatch, capfd):
    """As `run`, in this process, which has paid for the imports already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_here(*options):
        monkeypatch.setattr(sys, "argv", [*COMMAND, *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(sys.argv, ended.value.code, *capfd.readouterr())

    return run_here


def follow(process, until, running="raylet"):
    """Read the output up to a line, and return every process seen on the way."""
    seen = set()
    for line in process.stdout:
        seen.update(psutil.Process(process.pid).children(recursive=True))
        if line.startswith(until):
            assert any(running in command_of(each) for each in seen)
            return seen
    pytest.fail(f"the command ended before it printed {until!r}")


def command_of(process):
    return " ".join(process.as_dict(["cmdline"])["cmdline"] or ()) if process.is_running() else ""


def survivors(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_a_short_run_is_encrypted_and_private_and_leaves_no_process(tmp_path):
    command = [*COMMAND, "--sites", "3", "--rounds", "2"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        family = follow(process, until="Round 1/2: 3 of 3 sites")
        assert "Round 2/2: 3 of 3 sites" in process.stdout.read()
    assert process.returncode == 0
    assert not survivors(family)

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["settings"]["aggregation"], len(summary["sites"])) == ("paillier", 3)
    for site in summary["sites"]:
        assert 0.45 < site["epsilon"] <= 0.5
        assert site["bytes_up"] > 2 * 512  # At least a ciphertext a round.
    torch.nn.Linear(12, 1).load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert (tmp_path / "out/report.html").stat().st_size


@pytest.mark.slow
def test_the_default_run_gives_a_private_useful_model_and_leaves_no_process(tmp_path):
    with subprocess.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        family = follow(process, until="Round 5/25: 5 of 5 sites")
        assert "Round 25/25" in process.stdout.read()
    assert process.returncode == 0
    assert not survivors(family)

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["format"], summary["rounds"], summary["delta"]) == (1, 25, 1e-5)
    assert summary["settings"]["aggregation"] == "paillier"
    # The noise cannot be seeded, so these bounds are many standard deviations wide.
    assert summary["auc"] > summary["pooled_auc"] - 0.12
    assert summary["mean_risk"] == pytest.approx(summary["prevalence"], abs=0.1)
    assert len(summary["sites"]) == 5
    for site in summary["sites"]:
        assert 0.45 < site["epsilon"] <= summary["epsilon"] <= 0.5
        assert (site["steps"], site["sample_rate"]) == (25, 1)
        assert site["noise_multiplier"] > 5
        assert site["bytes_up"] > 25 * 512  # At least a ciphertext a round.

    logs = [tmp_path / "out/audit.jsonl", *tmp_path.glob("out/site-logs/*/*")]
    verdict = subprocess.check_output(["flower-secure", "audit", "verify", *logs], text=True)
    assert verdict.count("an unbroken chain") == 6
    assert "were not given" not in verdict

    model = tmp_path / "out/model.safetensors"
    torch.nn.Linear(12, 1).load_state_dict(load_file(model))
    with safetensors.safe_open(model, "numpy") as saved:
        assert json.loads(saved.metadata()["scales"])["age"] == [50, 18]


@pytest.mark.slow
def test_a_second_run_on_a_spent_ledger_is_refused_in_one_line(tmp_path):
    options = ["--aggregation", "secret-share", "--noise", "distributed", "--schedule", "rising"]
    options += ["--colluders", "1", "--sites", "3", "--rounds", "2", "--ledger", "kept"]
    assert run(tmp_path, *options).returncode == 0
    summary = (tmp_path / "out/summary.json").read_text()
    assert [site["steps"] for site in json.loads(summary)["sites"]] == [2, 2, 2]
    assert json.loads(summary)["settings"].items() >= {("schedule", "rising"), ("colluders", 1)}

    second = run(tmp_path, *options)
    (line,) = second.stderr.splitlines()
    assert line.startswith("flower-secure: budget-spent: ")
    assert line.endswith("past its cap of 0.5")
    assert (second.returncode, second.stdout) == (1, "")
    assert (tmp_path / "out/summary.json").read_text() == summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "until", "running"),
    [(signal.SIGINT, "Round 1/", "raylet"), (signal.SIGTERM, "Diabetes", "flower.simulation")],
    ids=["ctrl-c-in-training", "sigterm-while-ray-starts"],
)
def test_an_interrupted_run_fails_and_leaves_no_process(tmp_path, stop, until, running):
    with subprocess.Popen(
        [*COMMAND, "--aggregation", "plain", "--noise", "off", "--sites", "2", "--rounds", "9999"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            family = follow(process, until, running)
        finally:
            process.send_signal(stop)
        _, errors = process.communicate()
    assert process.returncode == 128 + stop
    assert "Traceback" not in errors
    assert not survivors(family)
    assert not (tmp_path / "out/summary.json").exists()


@pytest.mark.parametrize(
    ("options", "given", "allowed"),
    [
        (["--epsilon", "0"], "epsilon = 0.0", "above 0"),
        (["--threshold", "6"], "threshold = 6", "to 5"),
        (["--key-bits", "1024"], "key-bits = 1024", "2048"),
        (["--aggregation", "rsa"], "aggregation = 'rsa'", "paillier, secret-share, plain"),
        (["--keep", "0.5", "--noise", "central"], "keep = 0.5", "1 under central noise"),
        (["--scenario", "iot", "--scheme", "lattice"], "scheme = 'lattice'", "secret-share"),
        (["--data", "a.csv", "b.csv"], "label = None", "the column to predict"),
        (["--ray-address", "auto"], "ray-address = 'auto'", "HOST:PORT"),
        (["--bits", "999"], "bits = 999", "from 8"),
        (["--ledger", "/dev/null/kept"], "ledger = '/dev/null/kept'", "writable folder"),
        (["--ledger-cap", "0.1"], "ledger-cap = 0.1", "epsilon of 0.5"),
        (["--out", "/dev/null/out"], "out = '/dev/null/out'", "writable folder"),
    ],
)
def test_a_bad_setting_is_one_line_and_nothing_starts(tmp_path, run_here, options, given, allowed):
    result = run_here(*options)
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"flower-secure: {given} is not allowed")
    assert allowed in line
    assert (result.returncode, result.stdout) == (2, "")
    assert not list(tmp_path.iterdir())


def test_data_takes_several_files_and_a_missing_one_is_one_line(tmp_path):
    (tmp_path / "a.npz").touch()
    result = run(tmp_path, "--scenario", "imaging", "--data", "a.npz", "b.npz")
    (line,) = result.stderr.splitlines()
    assert line.endswith(f"{tmp_path}/b.npz cannot be read: No such file or directory")
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        (["cli.main"], "flwr"),
        (["cli.main"], "pydantic"),
        (
            [
                "simulations.scenarios.nhanes",
                "simulations.launch.simulate",
                "simulations.server_app",
                "simulations.client_app",
                "simulations.virtual_site",
            ],
            "torch",
        ),
    ],
)
def test_start_up_skips_heavy_imports(modules, heavy):
    probe = "".join(
        f"import sys, flower_secure.{module}; assert {heavy!r} not in sys.modules, {module!r}\n"
        for module in modules
    )
    subprocess.run([sys.executable, "-c", probe], check=True)
