#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'END'
Run the smoke test on Slurm nodes, each through an srun of its own, and name the odd ones.

Usage: run_fleet.sh [OPTIONS] [SRUN'S OPTIONS] [-- CUDNN_SMOKE'S OPTIONS]

  -w, --nodelist LIST     The nodes, such as gpu[001-200], or a file of them. Without it: those of
                          this allocation, or else of the partition, or else all
  -x, --exclude LIST      Leave these out
  -N, --nodes N           Take only the first N
  --report-dir DIR        A folder that every node can write [default: fleet-DATE-TIME]
  --retry                 Take only the nodes that did not pass in that folder
  --start-limit SECONDS   How long to wait for a node to be free [default: 300]
  --node-limit TIME       How long a node may take, its wait included, such as 90s [default: 30m]
  --max-slowdown PERCENT  When a GPU counts as slow in the summary [default: 20]
  --bin-dir DIR           Prebuilt binaries, at a path that every node has
  --json                  Print the summary as JSON

Any other option goes to srun. It exits 1 if a node is odd, 2 for a bad argument and 3 without Slurm.

Examples:
  run_fleet.sh -p gpu -w 'gpu[001-200]' --report-dir accept -- --expect-gpus 8 --level full
  run_fleet.sh -p gpu --report-dir accept --retry -- --expect-gpus 8 --level full
END
}

refuse() {
    echo "$2" >&2
    exit "$1"
}

here=$(dirname -- "$(realpath -- "$0")")
nodelist=${SLURM_JOB_NODELIST:-} exclude='' count='' folder='' retry='' bin_dir=''
start_limit=300 node_limit=30m
for_srun=() for_sinfo=() for_summary=()
# Outside an allocation each node is asked for whole, which brings all its GPUs.
[[ -n ${SLURM_JOB_ID:-} ]] || for_srun=(--exclusive)
while (($#)); do
    # Our options with a value are read as two words, however they were typed.
    case $1 in
    --nodelist=* | --exclude=* | --nodes=* | --partition=* | --report-dir=* | --start-limit=* | \
        --node-limit=* | --max-slowdown=* | --bin-dir=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    -[wxNp]?*) set -- "${1:0:2}" "${1:2}" "${@:2}" ;;
    esac
    option=$1
    shift
    case $option in
    --) break ;;
    -h | --help) usage && exit ;;
    --retry) retry=yes && continue ;;
    --json) for_summary+=(--json) && continue ;;
    -w | --nodelist) nodelist=${1:-} ;;
    -x | --exclude) exclude=${1:-} ;;
    -N | --nodes) count=${1:-} ;;
    -p | --partition) for_srun+=("--partition=${1:-}") for_sinfo=("--partition=${1:-}") ;;
    --report-dir) folder=${1:-} ;;
    --start-limit) start_limit=${1:-} ;;
    --node-limit) node_limit=${1:-} ;;
    --max-slowdown) for_summary+=("--max-slowdown=${1:-}") slowdown=${1:-} ;;
    --bin-dir) bin_dir=${1:-} ;;
    *) for_srun+=("$option") && continue ;;
    esac
    [[ -n ${1:-} ]] || refuse 2 "invalid: $option needs a value"
    shift
done
[[ ${count:-1}:$start_limit =~ ^[1-9][0-9]*:[1-9][0-9]*$ ]] ||
    refuse 2 "invalid: --nodes and --start-limit take a whole number above 0"
[[ $node_limit =~ ^[1-9][0-9]*[smh]?$ ]] || refuse 2 "invalid: --node-limit takes a time such as 90s or 30m"
[[ ${slowdown:-20} =~ ^[0-9]+(\.[0-9]+)?%?$ ]] || refuse 2 "invalid: --max-slowdown takes a percentage"
[[ -z $retry || -f $folder/hosts.txt ]] || refuse 2 "invalid: --retry needs the --report-dir of an earlier run"
command -v srun >/dev/null || refuse 3 "unavailable: there is no srun. docs/fleet.md shows other ways to reach the nodes."

if [[ -z $bin_dir && -f $here/../samples/Cargo.toml ]]; then
    (cd "$here/.." && cargo build --locked --bins >&2) || refuse 2 "invalid: the build failed; --bin-dir names prebuilt binaries"
    bin_dir=$(cd "$here/.." && realpath -- "${CARGO_TARGET_DIR:-target}/debug")
fi
bin_dir=$(realpath -m -- "${bin_dir:-$here/bin}")
[[ -x $bin_dir/cudnn_fleet ]] || refuse 2 "invalid: there is no cudnn_fleet in $bin_dir (--bin-dir)"
# A mistake in the smoke test's options is better found here than on every node.
"$bin_dir/cudnn_smoke" --list "$@" >/dev/null || exit 2

expand() {
    local list=$1
    [[ ! -f $list ]] || list=$(sed '1s/^\xEF\xBB\xBF//; s/#.*//' -- "$list" | tr -s ' \t\r\n' ,)
    [[ -z $list ]] || scontrol show hostnames "$list"
}
folder=$(realpath -m -- "${folder:-fleet-$(date +%Y%m%d-%H%M%S)}")
if [[ -n $retry ]]; then
    exclude_too=$(comm -23 <(sort "$folder/hosts.txt") <("$bin_dir/cudnn_fleet" "$folder" --hosts "$folder/hosts.txt" --unpassed | sort))
    nodelist=${nodelist:-$folder/hosts.txt}
elif [[ -z $nodelist ]]; then
    nodelist=$(sinfo --noheader --format=%N "${for_sinfo[@]}" | paste -sd,) || refuse 3 "unavailable: sinfo failed"
fi
all=$(expand "$nodelist") || refuse 2 "invalid: Slurm cannot read the nodes $nodelist"
mapfile -t nodes < <(grep -vxFf <(expand "$exclude" && echo "${exclude_too:-}") <<<"$all" | sort -uV | head -n "${count:--0}")
((${#nodes[@]})) || [[ -n $retry ]] || refuse 2 "invalid: no node was chosen"

mkdir -p -- "$folder/logs" || refuse 2 "invalid: --report-dir cannot be made"
for node in "${nodes[@]}"; do
    [[ $node =~ ^[[:alnum:]][[:alnum:]._-]*$ ]] || refuse 2 "invalid: $node is no node's name"
done
for node in "${nodes[@]}"; do
    grep -qsxF -- "$node" "$folder/hosts.txt" || echo "$node" >>"$folder/hosts.txt"
    # An old report would stand for a node that never starts.
    [[ ! -e $folder/$node.json ]] || mv --backup=numbered -- "$folder/$node.json" "$folder/logs/"
done

echo "Nodes to test: ${#nodes[@]}. Reports and logs go to $folder" >&2
# xargs bounds how many sruns wait at once. Each puts its node's name in place of the mark.
# shellcheck disable=SC2016
one_node='folder=$1 node=$2; shift 2
    "$@" >"$folder/logs/$node.log" 2>&1 </dev/null
    code=$?
    if ((code == 124 || code == 137)); then how="stopped at the time limit"; else how=$(grep -v "^srun: error: .*Exited with" "$folder/logs/$node.log" | tail -n 1); fi
    printf "%s: %.160s\n" "$node" "${how//[[:cntrl:]]/ }" >&2'
mark=@NODE@
trap 'echo "Interrupted. The summary has the nodes that finished." >&2' INT
printf '%s\n' "${nodes[@]}" | xargs --no-run-if-empty --max-procs=500 -I "$mark" \
    bash -c "$one_node" bash "$folder" "$mark" \
    timeout --foreground --kill-after=30 "$node_limit" \
    srun --job-name=cudnn-smoke --immediate="$start_limit" --quit-on-interrupt "${for_srun[@]}" \
    --nodes=1 --ntasks=1 --nodelist="$mark" \
    "$here/run_all.sh" --bin-dir "$bin_dir" "$@" --report-dir "$folder" || true

echo >&2
exec "$bin_dir/cudnn_fleet" "$folder" --hosts "$folder/hosts.txt" --html "$folder/fleet.html" "${for_summary[@]}"
