#!/usr/bin/env bash
# Runs check.py for 64-bit Windows. It needs Debian's wine64 and micromamba, and fills .venv-windows.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=$PWD/.venv-windows
wine=$(command -v wine64 || echo /usr/lib/wine/wine64)
if [ ! -x "$wine" ] || ! command -v micromamba >/dev/null; then
  echo "this needs wine64 (apt-get install wine64) and micromamba" >&2
  exit 1
fi
if [ ! -e "$home/ready" ]; then
  micromamba create -q -y -p "$home/python" -c conda-forge --platform win-64 python=3.11 >&2
  cp "$home/python/Library/bin/zlib.dll" "$home/python/zlib1.dll"
  .venv/bin/python -m pip install -q --target "$home/python/Lib/site-packages" --only-binary :all: \
    --python-version 3.11 --platform win_amd64 "numpy==1.26.*" numba ml_dtypes
  touch "$home/ready"
fi
export WINEPREFIX=$home/wine WINEDEBUG=-all WINEPATH="Z:$home/python/Library/bin"
export PYTHONPATH="Z:$PWD/kernels" FASTPE_CACHE_DIR="Z:$home/kernels"
"$wine" "$home/python/python.exe" -m tests.platforms.check </dev/null 2> >(cat >&2) | tr -d '\r'
