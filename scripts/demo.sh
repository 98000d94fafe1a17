#!/usr/bin/env bash
# Installs Waggle and runs a whole subnet on this machine. Arguments go to `waggle devnet`.
# With none, three honest miners, one cheat and a validator train for 20 rounds.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
[ $# -gt 0 ] || set -- --cheat poison --rounds 20
exec "$root/.venv/bin/waggle" devnet "$@"
