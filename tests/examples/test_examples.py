import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from flower_secure.simulations.launch.launcher import run_flower_app

pytestmark = pytest.mark.slow

EXAMPLES = sorted(path.parent for path in Path(__file__).parents[2].glob("examples/*/README.md"))


def run(app):
    """Return the log, and each round's test loss and accuracy."""
    lines = []
    run_flower_app(app, {"rounds": 3}, nodes=3, on_line=lines.append)
    log = "\n".join(lines)
    print(log)
    scores = np.array(re.findall(r"test loss ([\d.]+), accuracy ([\d.]+)", log), dtype=float)
    assert scores.shape == (3, 2)
    return log, *scores.T


def undo_the_change(app):
    """Apply the README's diffs in reverse."""
    readme = (app / "README.md").read_text(encoding="utf-8")
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", readme, flags=re.DOTALL):
        source = (app / name).read_text(encoding="utf-8")
        for removed, added in re.findall(r"^(?:-(.*\n))?\+(.*\n)", diff, flags=re.MULTILINE):
            assert added in source
            source = source.replace(added, removed)
        (app / name).write_text(source, encoding="utf-8")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_learns_as_it_does_without_the_change_in_its_readme(example, tmp_path):
    log, losses, accuracies = run(example)
    assert "secure-sites" in log
    assert losses[-1] < 0.8 * losses[0]
    assert accuracies[-1] > 0.9

    plain = shutil.copytree(example, tmp_path / example.name)
    undo_the_change(plain)
    plain_log, plain_losses, _ = run(plain)
    assert "secure-sites" not in plain_log
    # The apps print four decimals.
    np.testing.assert_allclose(losses, plain_losses, rtol=0, atol=2e-4)
