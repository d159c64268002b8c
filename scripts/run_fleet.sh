#!/usr/bin/env bash
# The front door for a Slurm cluster. It finds or builds the binaries, and cudnn_fleet does the rest.
set -euo pipefail

here=$(dirname -- "$(realpath -- "$0")")
bin_dir='' previous=''
for argument; do
    [[ $argument != -- ]] || break
    [[ $previous != --bin-dir ]] || bin_dir=$argument
    [[ $argument != --bin-dir=* ]] || bin_dir=${argument#*=}
    previous=$argument
done

refuse() {
    echo "invalid: $1" >&2
    exit 2
}

if [[ -z $bin_dir && -f $here/../samples/Cargo.toml ]]; then
    (cd "$here/.." && cargo build --locked --bins >&2) || refuse "the build failed; --bin-dir names prebuilt binaries"
    bin_dir=$(cd "$here/.." && realpath -- "${CARGO_TARGET_DIR:-target}/debug")
fi
bin_dir=${bin_dir:-$here/bin}
[[ -x $bin_dir/cudnn_fleet ]] || refuse "there is no cudnn_fleet in $bin_dir (--bin-dir)"
exec "$bin_dir/cudnn_fleet" --run "$here/run_all.sh" "$@"
