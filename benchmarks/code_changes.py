"""What copying and comparing a user's code adds to the start of a run."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.runs import code

MODULES, FUNCTIONS = 30, 50
FUNCTION = "def f{}(x):\n    y = [x * i for i in range(9)]\n    return sum(y) + 1\n\n"
RUN = ["task=classification", "trainer.duration=0steps", "eval.every=null", "output_dir=run"]
RUN += ["model._target_=lab.m0.net"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.path.append(scratch)
        (lab := Path("lab")).mkdir()
        for number in range(MODULES):
            imports = (
                f"import os, sys\nfrom lab import m{(number + 1) % MODULES}\n# Module {number}.\n"
            )
            net = "from trainers.domains.images.models import ConvNet as net\n"
            functions = "".join(FUNCTION.format(i) for i in range(FUNCTIONS))
            (lab / f"m{number}.py").write_text(imports + net + functions)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "launcher", *RUN], check=True, capture_output=True)
        whole = time.perf_counter() - started

        # All that a launch and its job do with the code, with nothing cached.
        started, config = time.perf_counter(), {"code": None, "model": {"_target_": "lab.m0.net"}}
        found = code.code_to_run([config], None, Path("copy"))
        saved = code.read_code(Path("copy"), code.write_code(Path("copy"), found))
        code.code_to_run([config], saved, Path("copy"))
        spent = time.perf_counter() - started
    lines = sum(module.source.count(b"\n") for module in found.values())
    print(f"{lines:,} lines of code: {spent:.2f} s of {whole:.1f} s, {spent / whole:.1%}")


if __name__ == "__main__":
    main()
