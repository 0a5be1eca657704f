"""Check that every path gives the CPU's results on this machine's device, and measure how fast it trains.

It needs no network and no data, and exits 1 if a check fails. It is sized for under 8 minutes on a GPU. The reference
is the CPU in fp32 with transformers' own layers, so `--device cpu` checks the fast CPU layers.
"""

import argparse
import io
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path


def attempt(name: str, check: Callable[[], str]) -> bool:
    """Print a check's line, and say whether it passed. What it wrote to stderr is shown only if it failed."""
    import torch

    messages = io.StringIO()
    try:
        with redirect_stderr(messages):
            print(f"ok    {name:34} {check()}", flush=True)
        return True
    except Exception as error:
        print(f"FAIL  {name:34} {error}", flush=True)
        print(messages.getvalue() + traceback.format_exc(), file=sys.stderr)
        return False
    finally:
        torch.compiler.reset()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto")
    parser.add_argument("--small", action="store_true", help="time the 1M student, not the 91M teacher")
    parser.add_argument("--batch", type=int, help="rows a timed step; by default, what takes about 1.5 seconds")
    parser.add_argument("--peak-tflops", type=float, help="the maker's figure, in place of a measured matmul")
    given, started = parser.parse_args(arguments), time.monotonic()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        work = Path(scratch)
        os.environ.update(HF_HUB_OFFLINE="1", ALAMBIQUE_CACHE=str(work / "cache"))  # Libraries read them on import.

        import torch
        import transformers
        from accelerator_inputs import make_inputs
        from accelerator_paths import Paths
        from accelerator_speed import Speed

        from alambique.errors import InputError
        from alambique.kernels.devices import choose_device, choose_precision

        try:
            device = choose_device(given.device)
        except InputError as error:
            parser.error(str(error))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        print(f"{device.type} ({name}) in {choose_precision(device)}, on {platform.system()}")
        print(f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}")
        inputs = make_inputs(work / "inputs")
        speed = Speed(inputs, work / "speed", given.device, given.small, given.batch, given.peak_tflops)
        # Speed goes first, since a CPU's peak memory cannot be reset.
        checks = [*speed.checks(), *Paths(inputs, work / "paths", given.device).checks()]
        failed = sum(not attempt(name, check) for name, check in checks)
    print(f"{len(checks) - failed} of {len(checks)} checks passed, in {time.monotonic() - started:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
