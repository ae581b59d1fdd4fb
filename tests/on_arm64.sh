#!/bin/sh
# Runs pytest on an emulated arm64, from x86-64 Debian. It needs no root, and writes only to .venv-arm64.
set -eu
folder=$PWD/.venv-arm64
root=$folder/root

# unpack ARCHITECTURE PACKAGE...: with apt's state apart from the system's, and Debian's own sources only.
unpack() {
    state=$folder/apt-$1
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    : >"$state/status"
    sources=$(ls /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list 2>/dev/null | head -n 1)
    apt="apt-get -qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o Dir::State=$state -o Dir::Cache=$state
        -o Dir::State::status=$state/status -o Dir::Etc::SourceList=$sources -o Dir::Etc::SourceParts=/dev/null"
    shift
    $apt update
    $apt install --yes --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
}

if [ ! -e "$folder/python" ]; then
    unpack amd64 qemu-user-static
    unpack arm64 python3 libstdc++6
    version=$(basename "$(readlink "$root/usr/bin/python3")" | cut -c7-)
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$folder/packages" --python-version "$version" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
        . hypothesis onnx onnxruntime pytest pytest-timeout
    # Python takes this script for its own executable, so that the processes that tests start are emulated too.
    cat >"$folder/python" <<END
#!/bin/sh
PYTHONHOME="$root/usr" exec "$root/usr/bin/qemu-aarch64-static" -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
    chmod +x "$folder/python"
fi
export PYTHONPATH="$PWD:$PWD/server:$PWD/quant:$folder/packages" NUMBA_CACHE_DIR="$folder/kernels"
exec "$folder/python" -m pytest --timeout 0 "$@"
