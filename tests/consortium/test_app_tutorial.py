"""docs/tutorials/train-my-app.md, for three hospitals on loopback."""

import json
import re
from contextlib import ExitStack

import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.metrics import roc_auc_score

from flower_secure.privacy.ledger_statement import read_statements
from tests.consortium.parties import NAMES
from tests.consortium.test_manual import ROOT, Manual
from tests.tutorials import TUTORIALS, pattern_of

pytestmark = pytest.mark.slow

AWAITED = {"consortium serve": "Serving", "site start": "Connected"}


def follow(manual, command):
    """Give what a command printed, at the first hospital if each runs it."""
    command = command.replace("127.0.0.1:8443", manual.address)
    command = command.replace("FINGERPRINT", manual.fingerprint)
    verb = " ".join(command.split()[1:3])
    scripts = [command.replace("north", name) for name in NAMES] if "site" in verb else [command]
    if verb in AWAITED:
        for process in [manual.launch("service", script) for script in scripts]:
            process.wait_until(lambda process=process: AWAITED[verb] in process.log)
        return ""
    printed, *_ = map(manual.run, scripts)
    if verb == "consortium admit":
        manual.fingerprint = printed.splitlines()[-1]
        for policy in manual.folder.glob("*/policy.toml"):
            policy.write_text("reply-seconds = 0\n" + policy.read_text())  # Or it takes minutes.
    return printed


def test_it_ends_with_the_model_and_its_validation(tmp_path):
    (tmp_path / "simulations").symlink_to(ROOT / "simulations")
    page = (TUTORIALS / "train-my-app.md").read_text(encoding="utf-8")
    with ExitStack() as cleanup:
        manual, trial = Manual(tmp_path, cleanup), tmp_path / "trial"
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "sh":
                manual.run(block)
                manual.folder = trial
            elif language != "console":
                (trial / block.split()[1]).write_text(block)
            else:
                for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", block)[1:]):
                    printed = follow(manual, command)
                    missing = [x for x in shown if not re.search(pattern_of(x), printed)]
                    assert set(missing) <= {"..."}, printed
    (found,) = json.loads((trial / "model/evaluations.json").read_text())
    (model := torch.nn.Linear(3, 1)).load_state_dict(
        safetensors.torch.load_file(trial / "model/model.safetensors")
    )
    rows = pd.concat(pd.read_csv(trial / f"{name}.csv") for name in NAMES).query("id % 10 < 4")
    features = ((rows[["age", "waist", "hdl"]] - [50, 100, 50]) / [20, 15, 15]).fillna(0)
    auc = roc_auc_score(rows["diabetes"], model(torch.tensor(features.to_numpy("f4"))).detach())
    assert auc > 0.75
    # The interval is two deviations wide on either side, and the noise is not seeded.
    assert abs(found["auc"] - auc) < found["auc-high"] - found["auc-low"] < 0.3
    (statement,) = read_statements(trial / "north/ledger.db")
    assert (2.9 < statement.epsilon <= 3, statement.exact) == (True, ())
