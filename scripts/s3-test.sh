#!/usr/bin/env bash
# Runs the tests of remote_dir against a real S3 server, which they start and stop: conda-forge's
# SeaweedFS, on loopback and without telemetry. Needs micromamba.
set -euo pipefail
python=$1 server=$2 && shift 2
[ -x "$server/bin/weed" ] || micromamba create -q -y -p "$server" -c conda-forge seaweedfs

cd "$(dirname "$0")/.."
LAUNCHER_TEST_WEED=$server/bin/weed "$python" -m pytest -q -n 0 tests/runs/test_remote_dir.py "$@"
