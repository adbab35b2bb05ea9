#!/bin/sh
# Installs gigamil into a new virtual environment, at the versions that the tests run on.
# From the repository's root:  infra/install.sh cpu|gpu FOLDER
set -eu

case "$#:${1:-}" in
  2:cpu | 2:gpu) ;;
  *) echo "usage: $0 cpu|gpu FOLDER" >&2; exit 2 ;;
esac
pip="$2/bin/pip"

python3 -m venv "$2"
"$pip" install --no-cache-dir --constraint constraints.txt '.[server]'
"$pip" check
if [ "$1" = gpu ]; then
  # The two FAISS packages install the same folder, so one has to go first.
  "$pip" uninstall --yes faiss-cpu
  "$pip" install --no-cache-dir --constraint constraints.txt faiss-gpu
fi
"$2/bin/python" -c 'import faiss, gigamil.jobs.pipeline'
