"""An app's own keys open, and `consortium run` writes its results as it did."""

import json
import shutil
from pathlib import Path

from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from flower_secure.trust.approval import all_approvals
from tests.consortium.conftest import _formed, _passphrase, now, parties  # noqa: F401
from tests.consortium.test_own_apps import EXACT, app, evaluations, run  # noqa: F401

SAMPLES = Path(__file__).parent / "3" / "app"


def test_the_sample_app_gives_the_sample_results(parties, app, run):  # noqa: F811
    shutil.copy(SAMPLES / "pyproject.toml", folder := app(EXACT))
    parties.approve(folder, "--exact")
    (approval,) = all_approvals(parties.site("north").approvals)
    assert approval.terms.members == ("north", "south", "west")
    assert approval.terms.max_weight == 50_000
    run(folder)
    assert evaluations(parties) == json.loads((SAMPLES / "evaluations.json").read_bytes())
    then, today = (
        load_file(each / "model.safetensors") for each in (SAMPLES, parties.folder / "out")
    )
    assert then.keys() == today.keys()
    assert_allclose(then["0"], today["0"], rtol=1e-5)
