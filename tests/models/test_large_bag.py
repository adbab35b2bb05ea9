import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_bag_of_400_000_tiles_fits(tmp_path):
    """TOD-MIL meets such a bag in selection only; DGR-MIL reads all of it."""
    command = [sys.executable, "-m", "support.large_bag", tmp_path]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    gigabytes = json.loads(done.stdout)
    print(gigabytes)
    assert gigabytes["select"] < 8 and gigabytes["predict"] < 8 and gigabytes["train"] < 16
