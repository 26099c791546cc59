import subprocess
import sys
from pathlib import Path


def test_every_command_keeps_to_cudas_rules(request, tmp_path):
    tests = Path(__file__).with_name("on_simulated_device.py")
    line = [sys.executable, "-m", "pytest", "-q", tests, "--basetemp", tmp_path / "inner"]
    line += ["--sweep"] * request.config.getoption("--sweep")
    ended = subprocess.run(line, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-2000:]
