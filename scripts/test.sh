#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

if (($#)); then
    cat <<'END'
Run every test that this machine allows, fetching cuDNN if none is usable. It takes no arguments.

The tests of mixed, old and CUDA 12 installs run only when more library folders are named:

  export CUDNN_TEST_OLDER=$(scripts/fetch_cudnn.sh --cuda 13 --version 9.19.0.56 --dest /tmp/older)
  export CUDNN_TEST_CUDA12=$(scripts/fetch_cudnn.sh --cuda 12 --dest /tmp/cuda12)
  export CUDNN_TEST_9_1=$(scripts/fetch_cudnn.sh --cuda 12 --version 9.1.0.70 --dest /tmp/9.1)
  export CUDNN_TEST_9_10=$(scripts/fetch_cudnn.sh --cuda 12 --version 9.10.2.21 --dest /tmp/9.10)
  scripts/test.sh
END
    [[ $1 == -h || $1 == --help ]] && exit
    exit 2
fi

build_and_find_cudnn
cd "$root"
# Whatever needs cuDNN or a GPU is reported as ignored here.
cargo test --locked --workspace --no-fail-fast

if [[ $place != gpu && $place != profile ]]; then
    cargo run --quiet --bin cudnn_doctor || true
    echo "The other tests need a cuDNN that works. The doctor's findings are above." >&2
    exit 3
fi

# A test's name says what it needs besides cuDNN.
skips=()
leave_out() {
    echo "Not run: the tests named $1, because $2." >&2
    skips+=(--skip "$1")
}
if [[ $place == gpu ]]; then
    free=$(nvidia-smi --id=0 --query-gpu=memory.free --format=csv,noheader,nounits) || free=0
    ((free >= 22000)) || leave_out on_gpu_large "the GPU has too little memory free"
    if [[ -z ${CUDNN_TEST_CAUSAL_LIB:-} ]] &&
        cargo run --quiet --bin cudnn_doctor | grep -E 'feature_too_new|cuda_headers_missing' >/dev/null; then
        leave_out on_gpu_direct "cuDNN's causal calls cannot run here (see cudnn_doctor)"
    fi
else
    leave_out on_gpu "there is no GPU"
fi
if [[ $place == gpu || -e /usr/local/cuda ]] || /sbin/ldconfig -p | grep -E 'cublas|nvrtc|cudnn' >/dev/null; then
    leave_out on_a_bare_machine "CUDA is installed here"
fi
if [[ -d target/solved || -n $(git status --porcelain -- 'exercises/[0-9]*' 2>/dev/null) ]]; then
    leave_out as_given "the exercises have been begun"
fi
if [[ -z ${CUDNN_TEST_OLDER:-} || -z ${CUDNN_TEST_CUDA12:-} ]]; then
    leave_out with_other_wheels "CUDNN_TEST_OLDER and CUDNN_TEST_CUDA12 are not set (see --help)"
fi
if [[ -z ${CUDNN_TEST_9_1:-} || -z ${CUDNN_TEST_9_10:-} ]]; then
    leave_out with_old_wheels "CUDNN_TEST_9_1 and CUDNN_TEST_9_10 are not set (see --help)"
fi
cargo test --locked --workspace --no-fail-fast --tests -- --ignored "${skips[@]}"
