import subprocess
import sys

SCRIPT = """
import sys
from flower_secure.clients import secure_mod
from flower_secure.strategies import PaillierStrategy, SecretShareStrategy, legacy
PaillierStrategy(), SecretShareStrategy(), legacy.PaillierStrategy(), legacy.SecretShareStrategy()
print(sorted({"torch", "opacus", "pandas"} & set(sys.modules)))
"""


def test_the_mod_and_the_strategies_load_neither_torch_nor_pandas():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
