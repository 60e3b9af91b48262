"""Refuses unsupported platforms. `make` runs this module before any library is installed."""

import platform
import sys


def require_supported_platform() -> None:
    if platform.system() == "Windows":
        sys.exit("Nextpick does not run on native Windows: use WSL 2 or Docker.")
    if (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
        sys.exit("Nextpick does not run on Intel Macs, which PyTorch does not support: use Docker.")


if __name__ == "__main__":
    require_supported_platform()
