# shellcheck shell=bash
# What quickstart.sh and test.sh share: the prerequisites, the build, and a usable cuDNN.

root=$(realpath -- "$(dirname -- "${BASH_SOURCE[0]}")/..")

# Names everything that is missing, before anything is downloaded.
require_prerequisites() {
    local missing=() oldest rust
    oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    rust=$(cargo --version 2>/dev/null | cut -d ' ' -f 2) || true
    printf '%s\n' "$oldest" "$rust" | sort --check=quiet --version-sort ||
        missing+=("Rust $oldest or newer${rust:+ (this is $rust)}: https://rustup.rs")
    command -v cc >/dev/null || missing+=("a C linker, cc. On Debian or Ubuntu: apt install gcc")
    python3 -m pip --version &>/dev/null ||
        missing+=("python3 with pip. On Debian or Ubuntu: apt install python3-pip")
    if ((${#missing[@]})); then
        printf 'Missing: %s\n' "${missing[@]}" >&2
        exit 3
    fi
}

# Runs the first lesson. Sets `place` to gpu, profile, no_cudnn or broken_gpu, and `library`.
probe() {
    local report
    report=$(cargo run --quiet --manifest-path "$root/Cargo.toml" --bin run_from_heuristics -- \
        --json --no-cache 2>/dev/null) || true
    read -r place library < <(python3 -c '
import json, sys
report = json.load(sys.stdin)
place = report["environment"]["kind"]
errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
if place in (None, "host"):
    mended = [e["code"].startswith("cudnn_") or "fetch_cudnn.sh" in e["fix"] for e in errors]
    place = "no_cudnn" if all(mended) else "broken_gpu"
print(place, report["environment"]["cudnn_path"] or "")' <<<"$report")
}

# Builds, and fetches cuDNN unless one is usable or CUDNN_PATH names one.
build_and_find_cudnn() {
    require_prerequisites
    cargo build --locked --bins --manifest-path "$root/Cargo.toml"
    probe
    if [[ $place == no_cudnn && -z ${CUDNN_PATH:-} ]]; then
        CUDNN_PATH=$("$root/scripts/fetch_cudnn.sh")
        export CUDNN_PATH
        probe
    fi
    [[ -z $library ]] || export CUDNN_PATH=$library
}
