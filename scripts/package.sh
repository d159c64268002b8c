#!/usr/bin/env bash
set -euo pipefail

if (($#)); then
    cat <<'END'
Build one tarball in dist/ that runs on glibc 2.28 or newer, with no Rust, toolkit or network, and
print its path. It takes no arguments.

Example:
  pip install cargo-zigbuild ziglang
  scp "$(scripts/package.sh)" gpu-node:
END
    [[ $1 == -h || $1 == --help ]] && exit
    exit 2
fi

cd "$(dirname -- "$(realpath -- "$0")")/.."
if ! cargo zigbuild --help &>/dev/null; then
    echo "Missing: cargo-zigbuild, which links against an old glibc: pip install cargo-zigbuild ziglang" >&2
    exit 3
fi

target=$(uname -m)-unknown-linux-gnu
name=cudnn-samples-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-$(uname -m)
staging=$(mktemp -d)
trap 'rm -rf -- "$staging"' EXIT
mkdir -p "$staging/$name"/{bin,scripts} dist

cargo zigbuild --locked --release --bins --target "$target.2.28" >&2
for source in samples/src/bin/*.rs samples/src/tools/*/main.rs; do
    binary=$(sed -E 's|.*/tools/(.*)/main.rs|cudnn_\1|; s|.*/(.*).rs|\1|' <<<"$source")
    cp "${CARGO_TARGET_DIR:-target}/$target/release/$binary" "$staging/$name/bin/"
done
cp -r scripts/run_all.sh scripts/run_fleet.sh README.md LICENSE-* docs "$staging/$name/"
cp scripts/fetch_cudnn.sh "$staging/$name/scripts/"
tar --create --gzip --owner=0 --group=0 --mode=a+rX --directory "$staging" --file "dist/$name.tar.gz" "$name"
echo "$PWD/dist/$name.tar.gz"
