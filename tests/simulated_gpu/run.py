"""Runs Python with the simulated GPU, and builds that first if its sources or torch have changed.

python tests/simulated_gpu/run.py -m pytest
python tests/simulated_gpu/run.py my_script.py
SIMULATED_DEVICE=mps python tests/simulated_gpu/run.py my_script.py
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from library import KIND_VARIABLE, PATH_VARIABLE

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "backend"
BUILD = HERE.parents[1] / "build" / "simulated_gpu"


def find_torch() -> Path:
    """The folder of the installed torch, which must be one that the simulator can be added to."""
    folder = Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux":
        sys.exit(f"The simulated GPU needs Linux, and this is {sys.platform}.")
    if (folder / "lib" / "libtorch_cuda.so").exists():
        sys.exit(
            "The simulated GPU needs a CPU-only torch, and this one has CUDA. Replace it:\n"
            f"  {sys.executable} -m pip install --force-reinstall --no-deps -c constraints.txt torch "
            "--index-url https://download.pytorch.org/whl/cpu"
        )
    return folder


def build(torch: Path) -> Path:
    """The library for these sources and this torch. It is named after their digest, and built if missing."""
    options = ["-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-isystem", f"{torch}/include"]
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    inputs = [importlib.metadata.version("torch"), *options, *linking, *sources]
    library = BUILD / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    if library.exists():
        return library
    if shutil.which("g++") is None:
        sys.exit(
            "The simulated GPU is built with g++, which is missing. On Debian or Ubuntu: apt install g++"
        )

    print("Building the simulated GPU.", file=sys.stderr)
    shutil.rmtree(BUILD, ignore_errors=True)
    BUILD.mkdir(parents=True)
    # The files are compiled as one, since most of the time goes to reading torch's headers.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    unfinished = library.with_suffix(".partial")
    command = ["g++", *options, "-x", "c++", "-", "-o", unfinished, *linking]
    if subprocess.run(command, input=unit, text=True).returncode != 0:
        sys.exit("The simulated GPU did not compile. It is written for the torch in constraints.txt.")
    return unfinished.rename(library)


def main() -> None:
    library = build(find_torch())
    folders = [str(HERE / "startup"), str(HERE.parent), os.environ.get("PYTHONPATH")]
    environment = {PATH_VARIABLE: str(library), "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    environment[KIND_VARIABLE] = os.environ.get(KIND_VARIABLE, "cuda")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment)


if __name__ == "__main__":
    main()
