# shellcheck shell=bash
# Installs what the tests and checks need, and exports where it is. Source it in bash, from the top of the repository,
# then call the use_* functions. Each fails if its tools cannot be had. Nothing outside $tools and the package managers'
# own caches changes, and nothing needs root.

tools=${VKSERVE_TOOLS:-target/tools}
[[ $tools == /* ]] || tools=$PWD/$tools

# The compilers are pinned because the committed SPIR-V must reproduce.
conda_packages=(mesa-lavapipe vulkan-validation-layers libvulkan-loader glslang=16.6.0 spirv-tools=2026.4)
# The newest compiler for which conda-forge has both standard libraries.
cross_rust=1.94.0
cross_targets=(x86_64-pc-windows-msvc x86_64-linux-android)
debian_packages=(mesa-vulkan-drivers vulkan-validationlayers libvulkan1)

have() { command -v "$1" >/dev/null; }

# once NAME INPUTS COMMAND...: runs COMMAND on a bare $tools/NAME, unless it has succeeded there with the same INPUTS.
once() {
    local folder=$tools/$1 stamp
    stamp=$(cksum <<<"$tools $2")
    [[ -f $folder/.stamp && $(<"$folder/.stamp") == "$stamp" ]] && return
    echo "Setting up $folder" >&2
    rm -rf "$folder" && mkdir -p "$tools" && "${@:3}" "$folder" && echo "$stamp" >"$folder/.stamp"
}

# use_python REQUIREMENTS: puts a python3 with these packages first on PATH.
use_python() {
    once python "$(cat tests/requirements.txt)" create_python &&
        "$tools/python/bin/python3" -m pip install --quiet --disable-pip-version-check --requirement "$1" &&
        export PATH=$tools/python/bin:$PATH
}

create_python() {
    local python=python3
    if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        if ! have micromamba; then
            echo "Python 3.11 or later is needed, with its venv module (on Debian, python3-venv)" >&2
            return 1
        fi
        once conda-python "" conda_create python=3.11 || return
        python=$tools/conda-python/bin/python3
    fi
    "$python" -m venv "$1"
}

# conda_create PACKAGE... FOLDER
conda_create() {
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "${*: -1}" "${@:1:$#-1}"
}

# use_cross_rust: installs a Rust for check_other_platforms. It needs micromamba.
use_cross_rust() {
    have micromamba &&
        once rust "$cross_rust ${cross_targets[*]}" conda_create "rust=$cross_rust" "${cross_targets[@]/#/rust-std-}"
}

# check_other_platforms: type-checks the library and its C API for Windows and Android. Nothing is linked or run.
check_other_platforms() {
    # The parking_lot that tokio uses needs these, which became stable just after this compiler.
    local features=atomic_try_update,cfg_select,ptr_as_ref_unchecked
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="--deny warnings -Zcrate-attr=feature($features)" \
        RUSTC=$tools/rust/bin/rustc "$tools/rust/bin/cargo" check --locked --ignore-rust-version \
        --lib --no-default-features --features capi --target-dir target/cross "${cross_targets[@]/#/--target=}"
}

# use_fixtures [--full]: needs use_python. A change to the scripts starts afresh, unless the folder is the caller's.
use_fixtures() {
    if [[ -z ${VKSERVE_FIXTURES:-} ]]; then
        once fixtures "$(cat tests/fixtures/*.py tests/requirements*.txt)" mkdir || return
        export VKSERVE_FIXTURES=$tools/fixtures
    fi
    python3 tests/fixtures/make.py "$@" "$VKSERVE_FIXTURES"
}

# use_vulkan: adds a software driver and the validation layer to what the machine has, and with micromamba the shader
# tools. Only conda-forge's driver has the matrix extension.
use_vulkan() {
    local folder own=
    if have micromamba && once conda "${conda_packages[*]}" create_conda_vulkan; then
        folder=$tools/conda/exposed
    elif have apt-get && once debian "${debian_packages[*]}" create_debian_vulkan; then
        folder=$tools/debian/exposed
    fi
    if [[ -n ${folder:-} ]]; then
        own=$(find "$folder" -name 'lvp_icd*.json')
        export PATH=$folder/bin:$PATH LD_LIBRARY_PATH=$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    fi

    # Ours goes first, so that the C++ library that it needs is loaded before another driver brings in an older one.
    local drivers=$own manifest
    while IFS= read -r manifest; do
        [[ -n $own && $manifest == */lvp_icd* ]] || drivers+=${drivers:+:}$manifest
    done < <(manifests icd.d "${VK_DRIVER_FILES:-${VK_ICD_FILENAMES:-}}")
    [[ -z $drivers ]] || export VK_DRIVER_FILES=$drivers

    manifest=$({ [[ -z ${folder:-} ]] || find "$folder" -name '*.json'; manifests explicit_layer.d "${VK_LAYER_PATH:-}"; })
    manifest=$(grep -m 1 VkLayer_khronos_validation <<<"$manifest") || return
    export VK_LAYER_PATH=${manifest%/*} VKSERVE_VALIDATE=1
}

# manifests KIND OVERRIDE: the files that the loader would read, from the paths in OVERRIDE or else its usual folders.
manifests() {
    local usual paths
    usual=${XDG_CONFIG_HOME:-${HOME:-}/.config}:${XDG_CONFIG_DIRS:-/etc/xdg}:/etc
    usual+=:${XDG_DATA_HOME:-${HOME:-}/.local/share}:${XDG_DATA_DIRS:-/usr/local/share:/usr/share}
    IFS=: read -ra paths <<<"${2:-${usual//://vulkan/$1:}/vulkan/$1}"
    find -L "${paths[@]}" -maxdepth 1 -name '*.json' 2>/dev/null || true
}

# Of conda's environment only the loader and the shader tools are exposed. The rest would shadow the system's
# libraries for cargo, git and Python; the driver and the layer find it by their own run paths.
create_conda_vulkan() {
    conda_create "${conda_packages[@]}" "$1" &&
        mkdir -p "$1"/exposed/{bin,lib} &&
        ln -s "$1"/bin/{glslang,spirv-}* "$1/exposed/bin" &&
        ln -s "$1/lib/libvulkan.so.1" "$1/exposed/lib" &&
        expose_manifests "$1/share" "$1/lib" "$1/exposed"
}

# Unpacks those of Debian's packages, and of their dependencies, that the system lacks.
create_debian_vulkan() {
    local apt=(apt-get -qq -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/cache" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)") package libraries
    mkdir -p "$1"/{lists/partial,cache/archives/partial,exposed/bin,root} &&
        "${apt[@]}" update &&
        "${apt[@]}" install --yes --download-only --no-install-recommends --no-upgrade "${debian_packages[@]}" || return
    for package in "$1"/cache/archives/*.deb; do
        [[ ! -f $package ]] || dpkg-deb --extract "$package" "$1/root" || return
    done
    rm -rf "$1"/{lists,cache}
    libraries=$1/root/usr/lib/$(uname -m)-linux-gnu
    ln -s "$libraries" "$1/exposed/lib" && expose_manifests "$1/root/usr/share" "$libraries" "$1/exposed"
}

# expose_manifests SHARE LIBRARIES FOLDER: copies the driver's and the layer's manifest, with their libraries' real paths.
expose_manifests() {
    local manifest folder
    for manifest in "$1"/vulkan/{icd.d/lvp_icd,explicit_layer.d/VkLayer_khronos_validation}*.json; do
        [[ -f $manifest ]] || continue
        folder=$3/$(basename "${manifest%/*}")
        mkdir -p "$folder" &&
            sed -E "s|(\"library_path\": *\")([^\"]*/)?|\1$2/|" "$manifest" >"$folder/${manifest##*/}" || return
    done
}
