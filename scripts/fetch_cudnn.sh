#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'END'
Fetch NVIDIA's wheels of cuDNN, cuBLAS and NVRTC, and print cuDNN's library folder.

Usage: fetch_cudnn.sh [--cuda 12|13] [--dest DIR] [--version CUDNN]

  --cuda     The CUDA version to fetch them for [default: the driver's, and 13 without a driver]
  --dest     Where to unpack them [default: the user's cache folder, which the samples search]
  --version  Another cuDNN than the pinned one, such as 9.19.0.56

Examples:
  scripts/fetch_cudnn.sh
  scripts/fetch_cudnn.sh --cuda 12 --dest cudnn && scripts/run_all.sh --cudnn cudnn
END
}

refuse() {
    echo "fetch_cudnn.sh: $1" >&2
    exit "${2:-2}"
}

cuda='' dest='' version=9.29.0.40
while (($#)); do
    [[ $1 == --*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
        -h | --help) usage; exit ;;
        --cuda | --dest | --version) [[ -n ${2:-} ]] || refuse "$1 needs a value" ;;&
        --cuda) cuda=$2 ;;
        --dest) dest=$2 ;;
        --version) version=$2 ;;
        *) refuse "unknown argument $1; --help lists the known ones" ;;
    esac
    shift 2
done

[[ $(uname -s) == Linux ]] || refuse "the samples run on Linux, and this is $(uname -s)" 3
# The wheels for Arm are built for servers.
[[ ! -e /etc/nv_tegra_release && $(uname -r) != *tegra* ]] ||
    refuse "this is a Jetson, whose cuDNN comes with JetPack: sudo apt install nvidia-cudnn" 3
python3 -m pip --version &>/dev/null ||
    refuse "this needs python3 with pip. On Debian or Ubuntu: apt install python3-pip" 3

if [[ -z $cuda ]]; then
    cuda=$(python3 -c '
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(min(version.value // 1000 or 13, 13))' 2>/dev/null) || cuda=13
    ((cuda >= 12)) || refuse "the driver serves CUDA $cuda. Install NVIDIA driver 525 or newer" 3
fi
case $cuda in
    12) wheels=("nvidia-cudnn-cu12==$version" nvidia-cublas-cu12==12.8.4.1 nvidia-cuda-nvrtc-cu12==12.8.93) ;;
    13) wheels=("nvidia-cudnn-cu13==$version" nvidia-cublas==13.1.0.3 nvidia-cuda-nvrtc==13.0.88) ;;
    *) refuse "--cuda $cuda: expected 12 or 13" ;;
esac

dest=$(realpath -m -- "${dest:-${XDG_CACHE_HOME:-$HOME/.cache}/cudnn-samples/cudnn/cu$cuda}")
# Written last, so it also says that the folder is whole, and ours to replace.
receipt=$dest/nvidia/fetched.txt
if [[ -f $receipt && $(<"$receipt") == "${wheels[*]}" ]]; then
    echo "$dest/nvidia/cudnn/lib"
    exit
fi
[[ -f $receipt || ! -e $dest/nvidia ]] ||
    refuse "$dest/nvidia was not made by this script, and is left as it is. Choose another --dest"

cat >&2 <<END
Fetching ${wheels[*]}
into $dest: 1 to 1.4 GB to download, and up to 2.3 GB on disk.
These are NVIDIA's proprietary software, and using them means accepting NVIDIA's licences:
  https://docs.nvidia.com/deeplearning/cudnn/backend/latest/reference/eula.html
  https://docs.nvidia.com/cuda/eula/
END
mkdir -p -- "$dest"
# Unpacking beside the destination spares a small /tmp, and makes the last step a rename.
staging=$(mktemp -d -- "$dest/.fetching.XXXXXX")
trap 'rm -rf -- "$staging"' EXIT
TMPDIR=$staging python3 -m pip install --no-deps --only-binary=:all: --no-cache-dir --no-compile \
    --no-user --disable-pip-version-check --target "$staging/wheels" "${wheels[@]}" >&2 ||
    refuse "pip could not fetch the wheels; its message is above" 3
mv -- "$staging"/wheels/*.dist-info "$staging/wheels/nvidia/"
echo "${wheels[*]}" >"$staging/wheels/nvidia/fetched.txt"
[[ ! -e $dest/nvidia ]] || mv -- "$dest/nvidia" "$staging/old"
mv -T -- "$staging/wheels/nvidia" "$dest/nvidia"
echo "$dest/nvidia/cudnn/lib"
