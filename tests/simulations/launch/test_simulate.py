import pytest
from safetensors.numpy import load_file

from flower_secure.simulations.launch.simulate import run_simulation
from flower_secure.training.settings import Settings


@pytest.mark.slow
def test_without_noise_secret_sharing_gives_the_plain_baseline_s_model(tmp_path):
    rounds, shown, models = 2, {}, {}
    for aggregation in ("plain", "secret-share"):
        out = tmp_path / aggregation
        settings = Settings(
            aggregation=aggregation, noise="off", sites=2, rounds=rounds, out=str(out)
        )
        summary = run_simulation(settings, shown.setdefault(aggregation, []).append)
        models[aggregation] = load_file(out / "model.safetensors")
        assert (summary["epsilon"], summary["delta"]) == (None, None)
        assert summary["auc"] > 0.7
    for name, values in models["plain"].items():
        assert models["secret-share"][name] == pytest.approx(values, abs=rounds * 1e-6)
    assert any("BASELINE: the coordinator sees every update" in line for line in shown["plain"])
    assert sum("only two sites" in line for line in shown["secret-share"]) == 1
