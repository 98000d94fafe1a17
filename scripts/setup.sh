#!/usr/bin/env bash
# Makes .venv and installs Waggle into it, with the extras named in $1. Does nothing when it is up to date.
# `waggle upgrade` names another folder in WAGGLE_VENV.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extras=${1:-}
venv=${WAGGLE_VENV:-.venv}
stamp="$venv/.installed-${extras:-plain}"
wanted=$(cksum pyproject.toml setup.py template/averaging/kernels.c; pwd)
[ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && exit 0

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "Error: Waggle needs Python 3.11 or later. Install it, and name it in PYTHON." >&2
  exit 78
fi
echo "Installing into $venv. The first time takes a few minutes." >&2
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
pip() { "$venv/bin/python" -m pip --disable-pip-version-check "$@"; }

# Plain `torch` brings gigabytes of CUDA libraries on Linux, so a machine with no GPU asks for the CPU build:
# first from where pip already looks, then from the PyTorch project's own download page.
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! pip show -qq torch 2>/dev/null; then
  cpu_torch="torch==2.13.0+cpu"
  pip install --no-compile -qqq "$cpu_torch" 2>/dev/null ||
    pip install --no-compile -qq "$cpu_torch" --find-links "${TORCH_CPU_WHEELS:-https://download.pytorch.org/whl/cpu/torch/}"
fi
pip install --no-compile -qq -e ".${extras:+[$extras]}"
# Compiling every module would take most of the install. This compiles those that Waggle uses.
PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -c '
import neurons.miner, neurons.validator, peft, template.cli, template.devnet.subnet, template.report.page, waggle
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM'
echo "$wanted" >"$stamp"
