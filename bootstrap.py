"""Sets up .venv beside this file, then runs the demo or the tests in it. It needs only Python.

python bootstrap.py demo [FLAGS]   train PointFlow for two minutes; FLAGS replace those of the demo
python bootstrap.py test [FLAGS]   run the tests; FLAGS go to pytest
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def install(extra: str) -> None:
    """Installs the project with an extra, unless that was done for this setup.cfg."""
    stamp, wanted = VENV / f"installed-{extra}", f"{ROOT}\n{(ROOT / 'setup.cfg').read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing hk_ode[{extra}] into {VENV}. This takes a minute or two.", flush=True)
    if not (Path(PYTHON).with_name("pip.exe" if os.name == "nt" else "pip")).exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    # Python compiles the modules that are imported, which is quicker than pip compiling them all.
    pip = [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "-e", f".[{extra}]"]
    subprocess.run(pip, cwd=ROOT, check=True)
    stamp.write_text(wanted)


def main(task: str = "", *flags: str) -> int | str:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything checks the version)
        return f"hk_ode needs Python 3.11 or later, and this is {sys.version.split()[0]}."
    if task == "demo":
        extra, command = "pointflow", ["examples/pointflow/train.py", "train"]
        flags = flags or ("--out", "runs/demo", "--minutes", "2")
    elif task == "test":
        extra, command = (
            "test",
            ["-m", "pytest", "-n", "auto", "--maxprocesses=4", "--dist=loadfile"],
        )
    else:
        return __doc__
    try:
        install(extra)
    except subprocess.CalledProcessError:
        return "The set-up failed; the cause is above. Mend it and run the same command again."
    with subprocess.Popen([PYTHON, *command, *flags], cwd=ROOT) as process:
        while True:
            try:
                return process.wait()
            except KeyboardInterrupt:  # The program got it too, and saves before it ends.
                continue


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
