#!/usr/bin/env bash
# Installs all that the tests need, then runs lint, types and tests. Arguments go to pytest.
# With --all, the long scenarios run too.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ " $* " == *" --all "* ]] && extras=test,eval || extras=test
scripts/setup.sh "$extras"
export PATH="$PWD/.venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE  # the tests start many processes, and the install compiled only some modules

check_code() {
  ruff check .
  ruff format --check .
  mypy
  lint-imports
}
check_code &  # while the tools below download
checking=$!

# The SDK's source distribution holds real runtime metadata, against which the tests encode every call.
sdk=$(python -c 'from importlib.metadata import version; print(version("bittensor"))')
if [ ! -f ".venv/sdk-source/bittensor-$sdk.tar.gz" ]; then
  pip download -qq --disable-pip-version-check --no-deps --no-binary bittensor "bittensor==$sdk" -d .venv/sdk-source
fi

if [ ! -x .venv/tools/bin/minio ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "Error: the tests take MinIO from conda-forge. Install micromamba, and run this again." >&2; exit 78; }
  "$conda" create -qy -p "$PWD/.venv/tools" --override-channels -c conda-forge minio-server >/dev/null
fi

if [[ " $* " == *" --all "* ]] && [ ! -x .venv/tools/bin/pm2 ]; then  # only long scenarios use it
  npm install --silent --global --prefix .venv/tools pm2@7
fi

if ! command -v chromium >/dev/null; then
  admin=$([ "$(id -u)" = 0 ] || echo sudo)
  $admin apt-get update -qq
  $admin env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null
fi

wait "$checking"
# Two workers share the cores, where threads that spin would starve each other.
OMP_WAIT_POLICY=PASSIVE pytest -n 2 --dist loadgroup "$@"
