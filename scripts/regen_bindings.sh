#!/usr/bin/env bash
set -euo pipefail

case ${1:-} in
    '' | --check) ;;
    *)
        cat <<'END'
Generate utils/cudnn-sys/src/bindings.rs from the pinned cuDNN's headers. This needs libclang.

Examples:
  scripts/regen_bindings.sh
  scripts/regen_bindings.sh --check    # changes nothing, and fails if the file differs
END
        [[ $1 == -h || $1 == --help ]] && exit
        exit 2
        ;;
esac

cd "$(dirname -- "$(realpath -- "$0")")/.."
bindings=utils/cudnn-sys/src/bindings.rs
library=$(scripts/fetch_cudnn.sh --cuda 13)
generated=$(mktemp)
trap 'rm -f -- "$generated"' EXIT
cargo run --locked --quiet --package cudnn-sys --features generate --example generate -- \
    "$library/../include" >"$generated"
if [[ ${1:-} == --check ]]; then
    diff -u "$bindings" "$generated"
    echo "$bindings is up to date"
else
    cp "$generated" "$bindings"
fi
