#!/usr/bin/env bash
# Runs check.py for aarch64 Linux under QEMU. It needs Debian's apt, and unpacks into .venv-arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/.venv-arm
if [ ! -e "$home/ready" ]; then
  mkdir -p "$home"/{lists/partial,debs} && touch "$home/status"
  apt=(apt-get -qq -o Dir::State::Lists="$home/lists" -o Dir::State::Status="$home/status"
    -o Dir::Cache="$home/debs" -o APT::Architectures::=amd64 -o APT::Architectures::=arm64)
  "${apt[@]}" update
  (cd "$home/debs" && "${apt[@]}" download qemu-user-static \
    {python3.11-minimal,libpython3.11-{minimal,stdlib},libc6,libstdc++6,libgcc-s1}:arm64 \
    {zlib1g,libexpat1,libffi8,libssl3,libbz2-1.0,liblzma5,libuuid1}:arm64)
  for package in "$home"/debs/*.deb; do dpkg -x "$package" "$home/root"; done
  .venv/bin/python -m pip install -q --target "$home/site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy numba ml_dtypes
  touch "$home/ready"
fi
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon FASTPE_CACHE_DIR=$home/kernels
export PYTHONHOME=$home/root/usr PYTHONPATH=$home/site:$PWD/kernels
exec "$home/root/usr/bin/qemu-aarch64-static" -L "$home/root" -cpu neoverse-n1 \
  "$home/root/usr/bin/python3.11" -m tests.platforms.check
