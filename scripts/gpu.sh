#!/usr/bin/env bash
# On a machine with a GPU: the selftest, the GPU tests and the benchmark, in that order, offline and within 8 minutes.
#
#   bash scripts/gpu.sh
#   WHEELS=wheels bash scripts/gpu.sh                       # with the packages from scripts/gpu-wheels.sh
#   python -m tests.support.standin bash scripts/gpu.sh     # a rehearsal, with no GPU
#
# It uses the `python` on the PATH, which must have CUDA's torch, and changes nothing in it.
#
#   OUT      where each result is kept as soon as it is known; runs/gpu by default
#   FOLDER   a folder on the disk to measure, with 20 GB free; the system's temporary folder by default
#   WHEELS   a folder of wheels to use, which are installed into a temporary folder
#   LIMIT    the seconds that it may take; 480 by default
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${OUT:-$root/runs/gpu}")
limit=${LIMIT:-480}
mkdir -p "$out"
rm -f "$out"/{summary,selftest,tests,benchmark,log}.txt "$out"/benchmark.json
scratch=$(realpath "$(mktemp -d "${FOLDER:-${TMPDIR:-/tmp}}/unified-ckpt-gpu.XXXXXX")")
trap 'rm -rf "$scratch"' EXIT

if [ -n "${WHEELS:-}" ]; then
  python -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/packages" "$WHEELS"/*.whl
fi
cd "$root"
# The tests' site folder keeps torchrun's store on loopback.
export PYTHONPATH="$root/tests/support/site:$root:$scratch/packages${PYTHONPATH:+:$PYTHONPATH}"
export PATH="$PATH:$scratch/packages/bin" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
cores=$(nproc)
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo OMP_NUM_THREADS=1

say() { echo "$*" | tee -a "$out/summary.txt"; }

# step NAME PERCENT COMMAND...: gives the command at most this part of the time that is left.
failed=0
step() {
  local name=$1 start=$SECONDS status=0 seconds
  seconds=$(((limit - SECONDS - 10) * $2 / 100))
  shift 2
  if [ "$seconds" -lt 5 ]; then
    say "$name: not run, for lack of time"
    failed=1
    return 1
  fi
  timeout --kill-after=5 "$seconds" "$@" </dev/null 2>>"$out/log.txt" | tee -a "$out/${name%% *}.txt" || status=$?
  case $status in
    0) say "$name: passed in $((SECONDS - start)) s" ;;
    124 | 137) say "$name: stopped after $((SECONDS - start)) s" ;;
    *) say "$name: FAILED with status $status; see ${name%% *}.txt and log.txt" ;;
  esac
  [ "$status" = 0 ] || failed=1
  return "$status"
}

machine=$(python - <<'END'
import importlib.metadata as metadata
import sys

import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} in {sys.executable} finds no GPU.")
try:
    versions = [f"{name} {metadata.version(name)}" for name in ("deepspeed", "transformers", "accelerate", "pytest")]
except metadata.PackageNotFoundError as error:
    sys.exit(f"{error.name} is not installed. Run `pip install '.[test]'`, or set WHEELS.")
print(torch.cuda.device_count(), "x", f"{torch.cuda.get_device_name()}, torch {torch.__version__},", ", ".join(versions))
END
)
say "$machine"
gpus=${machine%% *}

size=1GB
benchmark=(--millions 168)
if [ -n "${STANDIN_LIBRARY:-}" ]; then
  say "This is a rehearsal on the stand-in. Its figures say nothing about a GPU."
  size=1MB
  benchmark=(--millions 1 --tokens 16)
fi

selftest() {
  step "selftest with --nproc-per-node $1" 35 python -m torch.distributed.run --nproc-per-node "$1" \
    --master-addr 127.0.0.1 --master-port "$(free_port)" -m unified_ckpt selftest --folder "$scratch" --size "$size"
}
free_port() { python -S -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }

# Two ranks share a lone GPU. If they fail, one rank shows whether the sharing was the cause.
selftest "$((gpus > 2 ? gpus : 2))" || selftest 1 || true
TEST_ON_GPUS=1 step tests 65 python -m pytest -v -p no:cacheprovider --tb=short --basetemp "$scratch/tests" \
  --numprocesses "$(((cores + 3) / 4))" --maxprocesses 4 tests/devices || true
step benchmark 100 python -m benchmarks.live --folder "$scratch" "${benchmark[@]}" --rounds 1 --rest 0 --only engine fsdp \
  --json "$out/benchmark.json" || true

echo
cat "$out/summary.txt"
echo "The results are in $out."
exit "$failed"
