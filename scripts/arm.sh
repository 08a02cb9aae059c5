#!/usr/bin/env bash
# Unpacks an aarch64 Python, attnkit's dependencies and qemu-user into a folder, whose `python` then runs them.
# It needs Debian 12's apt sources, and installs nothing on the system.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1")

unpack() {  # an architecture, then packages
    local apt="$folder/apt-$1"
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    local options=(-qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State=$apt" -o "Dir::Cache=$apt"
        -o "Dir::State::status=$apt/status" -o Debug::NoLocking=1)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --yes --download-only --no-install-recommends "${@:2}"
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder/$1"
    done
}

host=$(dpkg --print-architecture)
unpack "$host" qemu-user-static
unpack arm64 python3.11 libstdc++6

# PyTorch 2.9 is the oldest that attnkit takes, and its aarch64 wheel needs no CUDA packages.
"${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --target "$folder/packages" --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps torch==2.9.1
"${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --target "$folder/packages" --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    attrs numba platformdirs rich safetensors tomlkit typer hypothesis pytest \
    filelock fsspec jinja2 networkx setuptools sympy typing-extensions

# With this script as its name, Python starts its child processes through the emulator too.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/arm64/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/packages"
exec "$folder/$host/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$folder/arm64" -0 "$folder/python" \\
    "$folder/arm64/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
