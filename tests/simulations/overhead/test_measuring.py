from dataclasses import replace

import numpy as np
import pytest

from flower_secure.crypto import paillier, threshold
from flower_secure.errors import SettingError
from flower_secure.protocol.sizing import Risks
from flower_secure.report.findings import duration, size
from flower_secure.simulations.overhead.baselines import BASELINES
from flower_secure.simulations.overhead.cost import Cost, Network, Setup
from flower_secure.simulations.overhead.engine import generated_update, measure_engine, timing_key
from flower_secure.simulations.overhead.kernels import Workload, crypto_cost


@pytest.mark.parametrize(
    ("method", "bytes_up"),
    [("plain", 32), ("textbook-paillier", 8 * 256), ("textbook-shares", 32 + 3 * (32 + 28))],
)
def test_each_baseline_really_computes_the_mean(method, bytes_up):
    mean, cost = BASELINES[method](Setup(method, sites=4, values=8, key_bits=1024))
    np.testing.assert_allclose(mean, generated_update(8), atol=2e-6)
    assert cost.bytes_up == bytes_up


@pytest.mark.parametrize("key_bits", [1024, 3072])
def test_a_timing_key_has_the_size_of_a_real_one_and_decrypts(key_bits):
    key, shares = timing_key(key_bits, 5, 3)
    assert key.public.modulus.bit_length() == key_bits
    assert min(share.value.bit_length() for share in shares) > key_bits - 40
    sent = paillier.encrypt(key.public, [12345], key.public.draw_exponents(1))
    parts = {share.holder: threshold.decrypt_partly(key, share, sent) for share in shares[2:]}
    assert threshold.decrypt(key, sent, threshold.combine_parts(key, parts)) == [12345]


def test_1024_bits_are_measured_below_the_protocol_which_refuses_them():
    setup = Setup("packed", sites=3, values=100, key_bits=1024)
    assert crypto_cost(Workload(setup), sampled=False).bytes_up > 2 * setup.model_bytes
    with pytest.raises(SettingError, match="key_bits = 1024"):
        measure_engine(setup)


@pytest.mark.parametrize(
    "setup",
    [
        Setup("secret-share", 5, 20_000),
        Setup("secret-share", 9, 20_000, bits=8, dropped=2),
        Setup("secret-share", 40, 5000, risks=Risks(0.1), dropped=4),
        Setup("lattice", 3, 20_000),
        Setup("packed", 3, 1000),
    ],
    ids=lambda setup: f"{setup.method}-{setup.sites}",
)
def test_predicted_bytes_are_those_of_a_real_round(setup):
    measured, predicted = measure_engine(setup), Workload(setup).cost(0, 0)
    assert measured.exchanges == predicted.exchanges == 2
    for name in ("bytes_up", "bytes_down", "coordinator_bytes"):
        assert getattr(predicted, name) == pytest.approx(getattr(measured, name), rel=0.1)


def test_pinning_completes_the_graph_and_sends_holders_every_contribution():
    sharing = Setup("secret-share", 200, 1000)
    assert Workload(sharing).graph[0] < Workload(sharing, pinned=True).graph[0] == 199
    assert Workload(sharing, pinned=True).cost(0, 0).exchanges == 3
    packed = Workload(Setup("packed", 10, 10_000), pinned=True)
    assert packed.cost(0, 0).bytes_down > 10 * packed.ciphertexts * 512


def test_the_slower_link_and_the_exchanges_set_the_transfer_time():
    cost = Cost(1, 2, bytes_up=1e6, bytes_down=1.5e6, coordinator_bytes=25e6, exchanges=2)
    network = Network(bandwidth=10, coordinator_bandwidth=1000, latency=0.5)
    assert network.round_seconds(cost) == pytest.approx(3 + 2 + 1)
    assert replace(network, coordinator_bandwidth=20).transfer_seconds(cost) == pytest.approx(11)


def test_units():
    assert [duration(time) for time in (0.0004, 2.5, 72_000)] == ["0.4 ms", "2.5 s", "20 h"]
    assert [size(count) for count in (512, 20_400_000)] == ["512 B", "20 MB"]
