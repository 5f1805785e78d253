# shellcheck shell=bash
# Set-up that the other scripts share. Each step does nothing if it has been done.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=${EXPERTD_DEPS:-$top/.deps}
debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

build_tools=(gcc meson ninja-build pkg-config protobuf-c-compiler scdoc)
build_libraries=(libc6-dev liburing-dev libsystemd-dev libprotobuf-c-dev libjson-c-dev libinih-dev libxxhash-dev
    libcurl4-openssl-dev)
build_packages=("${build_tools[@]}" "${build_libraries[@]}")
# shellcheck disable=SC2034 # the other scripts use it
lint_packages=(clang-format clang-tidy shellcheck)

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

step() {
    echo "== $*" >&2
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

need_packages() {
    local package missing=()

    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian, so nothing is installed. You need your distribution's: $*" >&2
        return
    fi
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    step "Installing ${missing[*]}"
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Usage: need_python [torch]
# Puts a Python with the packages of requirements.txt first on the PATH. With torch, it is a second and far
# larger one, which also has those of requirements-torch.txt.
# shellcheck disable=SC2120 # the argument is optional
need_python() {
    local venv=$deps/python${1:+-$1} wanted

    wanted=$(cat "$top/requirements.txt" ${1:+"$top/requirements-$1.txt"})
    if [ "$wanted" != "$(cat "$venv/requirements.txt" 2>/dev/null)" ]; then
        need_packages python3 python3-venv
        step "Installing Python packages into $venv"
        python3 -m venv "$venv"
        "$venv/bin/pip" install -q --no-compile --disable-pip-version-check -r /dev/stdin <<<"$wanted"
        echo "$wanted" >"$venv/requirements.txt"
    fi
    export PATH=$venv/bin:$PATH PYTHONPATH=$top:$top/python
}

# Sets LLAMA_BIN to the folder of a stock llama.cpp's programs, unless the caller has.
need_llama() {
    if [ -z "${LLAMA_BIN:-}" ]; then
        LLAMA_BIN=$deps/llama/bin
        [ -e "$deps/llama/complete" ] || "$top/scripts/get-llama" "$deps/llama"
    fi
    [ -x "$LLAMA_BIN/llama-completion" ] || die "there is no llama-completion in $LLAMA_BIN"
    export LLAMA_BIN
}

# Sets LLAMA_GPU_BIN to a llama.cpp whose GPU is Mesa's software Vulkan device.
need_software_gpu() {
    local folder=$deps/llama-gpu

    [ -e "$folder/complete" ] || "$top/scripts/get-llama" "$folder" libggml0-backend-vulkan mesa-vulkan-drivers
    VK_DRIVER_FILES=$(find "$folder/root" -name 'lvp_icd*.json')
    export LLAMA_GPU_BIN=$folder/bin GGML_VK_VISIBLE_DEVICES=0 VK_DRIVER_FILES
    # Optimising the shaders takes far longer than the tests spend running them.
    export GALLIVM_PERF=nopt
    # The device only emulates these kinds of arithmetic, which doubles the time. Uploads do not depend on them.
    export GGML_VK_DISABLE_COOPMAT=1 GGML_VK_DISABLE_F16=1 GGML_VK_DISABLE_INTEGER_DOT_PRODUCT=1
}

# Unpacked rather than installed, because its package would start a server.
need_promtool() {
    local folder=$deps/prometheus

    if ! command -v promtool >/dev/null && [ ! -e "$folder/usr/bin/promtool" ]; then
        step "Unpacking promtool into $folder"
        mkdir -p "$folder"
        apt-cache show prometheus >/dev/null 2>&1 || as_root apt-get -qq update
        (cd "$folder" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download prometheus && dpkg-deb -x ./*.deb .)
    fi
    export PATH=$PATH:$folder/usr/bin
}

# Usage: build FOLDER [MESON OPTIONS...]
build() {
    local folder=$1 log
    shift

    need_packages "${build_packages[@]}"
    step "Building in $folder"
    [ ! -e "$folder/build.ninja" ] || set -- --reconfigure "$@"
    log=$(meson setup "$@" "$folder" "$top" 2>&1 && ninja -C "$folder" 2>&1) || die "the build failed:"$'\n'"$log"
}

# A key's value, of expertctl's JSON on standard input.
json_number() {
    sed -n "s/^  \"$1\": \([0-9]*\).*/\1/p"
}

# Usage: await_daemon PID
await_daemon() {
    until "$top/build/client/expertctl" stats >/dev/null 2>&1; do
        kill -0 "$1" 2>/dev/null || die "the daemon did not start"
        sleep 0.05
    done
}

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands this
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sort -u | sed -n 1p
}

# Usage: unpack_debian FOLDER SUITE ARCHITECTURE PACKAGE...
# Unpacks the packages and all that they need, with an apt of its own that believes that nothing is installed.
# FOLDER/packages has the list of each one's files, under the name of its archive.
unpack_debian() {
    local folder=$1 state=$1/apt mirror package

    [ -e "$debian_keyring" ] || die "this needs Debian"
    [ -n "$(debian_mirror)" ] || as_root apt-get -qq update
    mirror=$(debian_mirror)
    [ -n "$mirror" ] || die "apt knows no Debian mirror"
    mkdir -p "$state"/{lists,archives}/partial "$state/none" "$folder/packages"
    touch "$state/status"
    echo "deb [signed-by=$debian_keyring] $mirror $2 main" >"$state/sources.list"
    cat >"$state/apt.conf" <<END
Dir::Cache "$state";
Dir::State::Lists "$state/lists";
Dir::State::status "$state/status";
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "$state/none";
APT::Architecture "$3";
#clear APT::Architectures;
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Acquire::Retries "3";
END
    apt-get -c "$state/apt.conf" -qq update
    apt-get -c "$state/apt.conf" -qq --download-only install "${@:4}"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --vextract "$package" "$folder" >"$folder/packages/$(basename "$package" .deb)"
    done
    rm -r "$state"
}

# Usage: build_portably FOLDER x86_64|aarch64 [MESON OPTIONS...]
# Builds against Debian 12's libraries, whatever this system has, and sets `sysroot` to where they are.
build_portably() {
    local folder=$1 cpu=$2 architecture

    case $cpu in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) die "the processor must be x86_64 or aarch64, not '$cpu'" ;;
    esac
    [ "$cpu" = "$(uname -m)" ] || need_packages "gcc-${cpu/_/-}-linux-gnu"
    sysroot=$deps/sysroot-$cpu
    if [ ! -e "$sysroot/complete" ]; then
        step "Unpacking Debian 12's libraries into $sysroot"
        unpack_debian "$sysroot" bookworm "$architecture" "${build_libraries[@]}" libcmocka-dev base-files
        find "$sysroot" -lname '/*' -exec sh -c 'ln -sfnr "$0$(readlink "$1")" "$1"' "$sysroot" {} ';'
        touch "$sysroot/complete"
    fi
    cat >"$sysroot/meson.ini" <<END
[binaries]
c = ['$cpu-linux-gnu-gcc', '--sysroot=$sysroot']
ar = '$cpu-linux-gnu-ar'
strip = '$cpu-linux-gnu-strip'
pkgconfig = 'pkg-config'
[properties]
sys_root = '$sysroot'
pkg_config_libdir = '$sysroot/usr/lib/$cpu-linux-gnu/pkgconfig'
[host_machine]
system = 'linux'
cpu_family = '$cpu'
cpu = '$cpu'
endian = 'little'
END
    build "$folder" --cross-file "$sysroot/meson.ini" -Dportable=true --prefix /usr --libdir lib "${@:3}"
}
