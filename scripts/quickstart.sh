#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    cat <<'END'
Build the samples, fetch cuDNN if none is usable, and run them all: on the GPUs if there are any,
and else as plans for an H100. Arguments go to run_all.sh.

Examples:
  scripts/quickstart.sh
  scripts/quickstart.sh --level full
END
    exit
fi

build_and_find_cudnn
if [[ $place == profile && " $*" != *" --device"* ]]; then
    echo "There is no GPU here, so cuDNN will plan for an H100 and execute nothing." >&2
    set -- --device h100 "$@"
fi
"$root/scripts/run_all.sh" "$@"
echo "Next: cargo run --bin run_from_heuristics, and the course in docs/course/README.md" >&2
