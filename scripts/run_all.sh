#!/usr/bin/env bash
# The smoke test's front. It finds or builds the binaries, and passes every argument to cudnn_smoke.
set -euo pipefail

here=$(dirname -- "$(realpath -- "$0")")
bin_dir='' wants_json='' previous=''
for argument; do
    [[ $previous != --bin-dir ]] || bin_dir=$argument
    [[ $argument != --bin-dir=* ]] || bin_dir=${argument#*=}
    [[ $argument != --json ]] || wants_json=yes
    previous=$argument
done

# The first argument is fixed text, which is safe in JSON.
refuse() {
    echo "invalid: $1${2:+: $2}" >&2
    [[ -z $wants_json ]] ||
        echo "{\"schema\": 1, \"status\": \"invalid\", \"reason\": \"$1\", \"results\": [], \"findings\": []}"
    exit 2
}

if [[ -z $bin_dir && -f $here/../samples/Cargo.toml ]]; then
    command -v cargo >/dev/null || refuse "building needs cargo; or name prebuilt binaries with --bin-dir"
    build=(--locked --manifest-path "$here/../Cargo.toml")
    cargo build "${build[@]}" --bins >&2 || refuse "the build failed"
    exec cargo run "${build[@]}" --quiet --bin cudnn_smoke -- "$@"
fi

bin_dir=${bin_dir:-$here/bin}
[[ -x $bin_dir/cudnn_smoke ]] || refuse "there is no cudnn_smoke in the folder of binaries (--bin-dir)" "$bin_dir"
for folder in "$here/cudnn" "$here/../cudnn"; do
    if [[ -z ${CUDNN_PATH:-} && -d $folder ]]; then
        export CUDNN_PATH=$folder
    fi
done
exec "$bin_dir/cudnn_smoke" "$@"
