import json
import math
from functools import partial

import pytest
from typer.testing import CliRunner

from flower_secure.cli.main import app
from flower_secure.errors import FileError, SettingError
from flower_secure.simulations.overhead import plots
from flower_secure.simulations.overhead.bench import SWEEPS, Sweep, run_sweeps
from flower_secure.simulations.overhead.cost import Network

NETWORK = Network(100, 1000, 0.05)
# No machine has the memory for the last model, so it is extrapolated whatever the time allowed.
SMALL = (
    Sweep("values", (100, 1000, 10**13), 3, 100, ("plain", "secret-share", "textbook-shares")),
    Sweep("key_bits", (1024, 2048), 3, 4, ("packed", "textbook-paillier")),
    Sweep("sites", (2, 4), 3, 100, ("secret-share",)),
)
small_study = partial(run_sweeps, sweeps=SMALL, key_sizes=(2048, 4096))


@pytest.fixture(scope="module")
def study():
    return small_study(NETWORK, math.inf, print)


def test_the_default_sweeps_span_the_study():
    assert {sweep.axis: (sweep.steps[0], sweep.steps[-1]) for sweep in SWEEPS} == {
        "values": (1000, 5_000_000),
        "key_bits": (1024, 4096),
        "sites": (2, 1000),
    }


def test_each_point_says_how_it_was_obtained(study):
    for point in study["points"]:
        too_large = point["values"] == 10**13
        assert point["extrapolated"] == too_large
        source = {"sites": 3, "values": 1000, "key_bits": 2048} if too_large else None
        assert point["extrapolated_from"] == source
    levels = {point["method"]: point["level"] for point in study["points"]}
    assert (levels["secret-share"], levels["packed"]) == ("engine", "crypto")


def test_without_time_nothing_passes_for_measured():
    study = small_study(NETWORK, 1e-9, print)
    assert {point["extrapolated_from"] for point in study["points"]} == {"calibration"}
    assert [row["extrapolated"] for row in study["key_setup"]] == [False, True]


def test_plots_draw_each_extrapolated_point_hollow(study):
    for figure in plots.draw(study).values():
        markers = [line for line in figure.axes[0].lines if len(line.get_xdata()) == 1]
        hollow = [line.get_xdata()[0] for line in markers if line.get_mfc() == "white"]
        assert (len(markers), hollow) == (9, [10**13] * 3)


def test_the_plots_are_those_that_are_checked_beforehand(study):
    assert tuple(plots.draw(study)) == plots.FILES


def test_another_file_of_a_plots_name_is_refused_before_the_measuring(tmp_path, monkeypatch):
    monkeypatch.setattr("flower_secure.simulations.overhead.bench.run_sweeps", pytest.fail)
    (tmp_path / "time.png").write_text("my own figure")
    with pytest.raises(FileError, match=r"time\.png exists already"):
        run("--out", tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.slow
def test_the_command_shows_progress_and_writes_json_and_plots(tmp_path, monkeypatch):
    monkeypatch.setattr("flower_secure.simulations.overhead.bench.run_sweeps", small_study)
    output = run("--out", tmp_path, "--bandwidth", 8, "--latency", 2)
    assert "[15/15, " in output
    assert "Secret sharing*" in output
    points = json.loads((tmp_path / "overhead.json").read_text())["points"]
    assert points[0]["transfer_seconds"] == pytest.approx(2 + 800 / 1e6)
    for name in ("size", "expansion", "time", "computing-and-transfer"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("option", ["--seconds", "--bandwidth", "--latency"])
@pytest.mark.parametrize("value", ["-1", "nan"])
def test_a_bad_setting_is_refused(tmp_path, option, value):
    with pytest.raises(SettingError, match=option[2:]):
        run("--out", tmp_path, option, value)


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileError, match="cannot be written"):
        run("--out", tmp_path / "file")
