"""Makes the virtual environment that the Makefile works in, and installs this checkout into it.

A PyTorch that the invoking interpreter already has is shared, never replaced: ROCm and CUDA users bring their own.
"""

import argparse
import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

OLDEST_TORCH = (2, 9)
_DESCRIBE_TORCH = """
import importlib.metadata, importlib.util
if importlib.util.find_spec("torch"):
    torch = importlib.metadata.distribution("torch")
    print(torch.version, any("cuda" in each for each in torch.requires or ()))
"""


def ask(python: Path, program: str) -> str:
    """What a short program prints."""
    return subprocess.run([python, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def at_start(python: Path, name: str, statement: str) -> None:
    """Have the environment run a line whenever it starts."""
    packages = Path(ask(python, "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / f"{name}.pth").write_text(f"{statement}\n")


def share_torch(python: Path) -> None:
    """Let the environment see, after its own packages, the folder that holds this interpreter's PyTorch."""
    spec = importlib.util.find_spec("torch")
    if spec is not None and spec.origin is not None:
        at_start(python, "shared-torch", f"import site; site.addsitedir({str(Path(spec.origin).parent.parent)!a})")


def install(python: Path, *requirements: str) -> None:
    """Run the environment's pip. Bytecode is left to the first import, since most modules never have one."""
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"pip could not install {' '.join(requirements)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", required=True, help="the requirement to install where there is no PyTorch")
    parser.add_argument("--extra", action="append", default=[])
    options = parser.parse_args()
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(f"attnkit needs Python 3.11 or newer; {sys.executable} is older. Choose another with PYTHON=...")

    python = options.folder / "bin" / "python"
    if not (options.folder / "bin" / "pip").exists():
        venv.create(options.folder, with_pip=True, symlinks=True)
    if not ask(python, _DESCRIBE_TORCH):
        share_torch(python)
    if not ask(python, _DESCRIBE_TORCH):
        print(f"No PyTorch was found, so {options.torch} is being installed.", flush=True)
        install(python, options.torch)
    version, for_nvidia = ask(python, _DESCRIBE_TORCH).split()
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        sys.exit(
            f"attnkit needs PyTorch {'.'.join(map(str, OLDEST_TORCH))} or newer; found {version}. "
            f"Upgrade it, or remove {options.folder} and choose another interpreter with PYTHON=..."
        )
    print(f"Installing attnkit into {options.folder}, with PyTorch {version}.", flush=True)
    extras = ",".join([*options.extra, *["nvidia"] * (for_nvidia == "True")])
    # Naming the version stops pip from replacing it to satisfy some other package.
    install(python, "--editable", f".[{extras}]" if extras else ".", f"torch=={version}")
    # Or a script beside a clone that is named attnkit would import that folder, as an empty namespace package.
    at_start(python, "checkout", f"import sys; sys.path.append({str(Path.cwd())!a})")


if __name__ == "__main__":
    main()
