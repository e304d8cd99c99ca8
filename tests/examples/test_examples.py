import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from flower_secure.simulations.launch.launcher import run_flower_app

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted(FOLDER.glob("*-api"))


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


def test_the_lora_example_learns_and_uploads_little_but_its_trainable_weights(tmp_path):
    """The encoder is a small one with random weights, and the texts are generated."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cough", "rash"]
    BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    shape = {"hidden_size": 384, "num_hidden_layers": 3, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(tmp_path)
    rows = [f"{f'{words[5 + n % 2]} ' * 30},{n % 2},{n}" for n in range(120)]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label,patient", *rows]))
    config = {"encoder": str(tmp_path), "data": str(tmp_path / "texts.csv"), "classes": 2}
    lines = []
    config |= {"rounds": 2, "public-size": 1000, "epsilon": 50.0}
    run_flower_app(FOLDER / "lora-text", config, nodes=3, on_line=lines.append)
    log = "\n".join(lines).replace(",", "")
    assert float(re.search(r"test accuracy (\S+)", log)[1]) > 0.9
    upload, trained = map(int, re.search(r"upload (\d+) bytes for (\d+)", log).groups())
    assert trained < upload < 1.1 * trained
