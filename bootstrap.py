"""Sets up .venv beside this file, then runs a task in it. It needs only Python.

python bootstrap.py demo [FLAGS]         train PointFlow for two minutes; FLAGS replace the demo's
python bootstrap.py test [FLAGS]         run the core tests, or --all of them; FLAGS go to pytest
python bootstrap.py docs [--quiet]       build the manual into site/
python bootstrap.py accelerator [FLAGS]  run tests, benchmark and the paper preset; write a report

Each task uses an NVIDIA GPU or a TPU if there is one, unless JAX_PLATFORMS=cpu.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))

_PCI = Path("/sys/bus/pci/devices")
# These are the PCI vendor and device IDs of TPU v3 to TPU7x.
_TPUS = {("0x1ae0", f"0x00{chip}") for chip in ("27", "5e", "62", "63", "6f", "76")}


def accelerator() -> str | None:
    """Returns the extra that installs JAX for this machine's accelerator. Only Linux has any."""
    if sys.platform != "linux" or os.getenv("JAX_PLATFORMS") == "cpu":
        return None
    for device in _PCI.glob("*"):
        if tuple((device / name).read_text().strip() for name in ("vendor", "device")) in _TPUS:
            return "tpu"
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode or not answer.stdout.strip():
        print(f"nvidia-smi finds no GPU, so this runs on the CPU. {answer.stdout.strip()}")
        return None
    driver, capability = answer.stdout.splitlines()[0].split(",")
    suits_cuda_13 = int(driver.split(".")[0]) >= 580 and float(capability) >= 7.5
    return "cuda" if suits_cuda_13 else "cuda12"


def install(extra: str) -> None:
    """Installs the project with extras, unless they are up to date with setup.cfg."""
    stamp, wanted = VENV / f"installed-{extra}", f"{ROOT}\n{(ROOT / 'setup.cfg').read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing hk_ode[{extra}] into {VENV}. This takes a minute or two.", flush=True)
    if not (Path(PYTHON).with_name("pip.exe" if os.name == "nt" else "pip")).exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    # Python compiles modules as it imports them, which is quicker than having pip compile them all.
    pip = [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-e", f".[{extra}]"]
    subprocess.run(pip, cwd=ROOT, check=True)
    stamp.write_text(wanted)


def main(task: str = "", *flags: str) -> int | str:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything checks the version)
        return f"hk_ode needs Python 3.11 or later, and this is {sys.version.split()[0]}."
    hardware = accelerator()
    if task == "demo":
        extras, command = ["pointflow"], ["examples/pointflow/train.py", "train"]
        flags = flags or ("--out", "runs/demo", "--minutes", "2")
    elif task == "test":
        workers = "0" if hardware == "tpu" else "auto"  # A TPU serves one process at a time.
        extras = ["test"]
        command = ["-m", "pytest", "-n", workers, "--maxprocesses=4", "--dist=loadfile"]
    elif task == "docs":
        extras, command, hardware = ["docs"], ["docs/tools/build.py"], None
    elif task == "accelerator":
        # PyTorch installs cuDNN for CUDA 13, which would overwrite JAX's cuDNN for CUDA 12.
        extras = ["test"] if "--smoke" in flags or hardware == "cuda12" else ["test", "bench"]
        command = ["benchmarks/accelerator.py"]
    else:
        return __doc__
    try:
        install(",".join([*extras, hardware] if hardware else extras))
    except subprocess.CalledProcessError:
        return "The installation failed. Fix the error above and run the same command again."
    with subprocess.Popen([PYTHON, *command, *flags], cwd=ROOT) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # The child receives it too, and saves before it exits.
                continue


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
