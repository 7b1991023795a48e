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
vendor_packages=(mesa-drm-shim "${debian_packages[@]}")
serving_peers=(chromium haproxy kubernetes perf_analyzer prometheus)
debian_libraries=root/usr/lib/$(uname -m)-linux-gnu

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

# own_python NAME: makes $tools/NAME, an virtual environment for the packages of tests/requirements-NAME.txt alone.
own_python() {
    once "$1" "$(cat "tests/requirements-$1.txt")" create_python_with "--requirement=tests/requirements-$1.txt"
}

# create_python_with ARGUMENT_OF_PIP... FOLDER
create_python_with() {
    create_python "${*: -1}" && "${*: -1}/bin/python3" -m pip install --quiet --disable-pip-version-check "${@:1:$#-1}"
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
    own_python paddle && export VKSERVE_PADDLE_PYTHON=$tools/paddle/bin/python3
    own_python paddle2 && export VKSERVE_PADDLE2_PYTHON=$tools/paddle2/bin/python3
    if [[ -z ${VKSERVE_FIXTURES:-} ]]; then
        once fixtures "$(cat tests/fixtures/*.{json,py,txt} tests/requirements*.txt)" mkdir || return
        export VKSERVE_FIXTURES=$tools/fixtures
    fi
    python3 tests/fixtures/make.py "$@" "$VKSERVE_FIXTURES"
}

# use_resources [OPTION_OF_CARGO...]: looks for the resources that tests need, so that `cargo test` ignores only the
# tests whose resources are absent. Call it after the other use_* functions.
use_resources() {
    VKSERVE_RESOURCES=$(cargo run --quiet "$@" --example find_test_resources) && export VKSERVE_RESOURCES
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

    # The installed driver goes first, so that the C++ library that it needs is loaded before another driver brings in an older one.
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

create_debian_vulkan() {
    unpack_debian "${debian_packages[@]}" "$1" &&
        mkdir -p "$1/exposed/bin" &&
        ln -s "$1/$debian_libraries" "$1/exposed/lib" &&
        expose_manifests "$1/root/usr/share" "$1/$debian_libraries" "$1/exposed"
}

# use_vendor_compilers: installs Mesa's drivers for other vendors' GPUs, and the shims that stand in for their kernel
# drivers. It needs Debian.
use_vendor_compilers() {
    once vendors "${vendor_packages[*]}" create_vendor_compilers && export VKSERVE_VENDORS=$tools/vendors/root
}

# Only Debian's unstable suite has the shims. Its packages come from the mirror that the system uses, and with all that
# they depend on, since they need a newer C library.
create_vendor_compilers() {
    local mirror keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    have apt-get || return
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$') || return
    mkdir -p "$1" && touch "$1/status" && echo "deb [signed-by=$keyring] $mirror unstable main" >"$1/sources.list" &&
        unpack_debian -o "Dir::Etc::SourceList=$1/sources.list" -o Dir::Etc::SourceParts=- \
            -o "Dir::State::Status=$1/status" -- "${vendor_packages[@]}" "$1"
}

# unpack_debian [OPTION_OF_APT... --] PACKAGE... FOLDER: unpacks into FOLDER/root those packages, and dependencies, that
# the system lacks.
unpack_debian() {
    local folder=${*: -1} package
    local apt=(apt-get -qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    if [[ $1 == -* ]]; then
        while [[ $1 != -- ]]; do apt+=("$1") && shift; done
        shift
    fi
    have apt-get &&
        mkdir -p "$folder"/{lists/partial,cache/archives/partial,root} &&
        "${apt[@]}" update &&
        "${apt[@]}" install --yes --download-only --no-install-recommends --no-upgrade "${@:1:$#-1}" || return
    for package in "$folder"/cache/archives/*.deb; do
        [[ ! -f $package ]] || dpkg-deb --extract "$package" "$folder/root" || return
    done
    rm -rf "$folder"/{lists,cache}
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

# use_peer NAME: puts on PATH the programs that tests or benchmarks run beside vkserve. NAME is chromium, haproxy,
# kubernetes, perf_analyzer, prometheus, ptxas or triton.
use_peer() {
    once "$1" "$(declare -f "create_$1" expose)" "create_$1" &&
        export PATH=$tools/$1/exposed:$PATH
}

create_haproxy() {
    unpack_debian haproxy "$1" && expose "$1" /usr/sbin/haproxy "LD_LIBRARY_PATH=$1/$debian_libraries"
}

create_chromium() {
    # Chromium aborts if it finds no font.
    unpack_debian chromium fonts-dejavu-core "$1" &&
        echo "<fontconfig><dir>$1/root/usr/share/fonts</dir><dir>/usr/share/fonts</dir>
            <cachedir>$1/fonts</cachedir></fontconfig>" >"$1/fonts.conf" &&
        expose "$1" /usr/lib/chromium/chromium "FONTCONFIG_FILE=$1/fonts.conf" \
            "LD_LIBRARY_PATH=$1/$debian_libraries:$1/$debian_libraries/pulseaudio:$1/${debian_libraries/usr\//}"
}

create_kubernetes() {
    have micromamba && conda_create etcd=3.4.16 kubernetes-{client,server}=1.34.3 "$1" &&
        mkdir "$1/exposed" && ln -s "$1"/bin/{etcd,kube-apiserver,kubectl} "$1/exposed"
}

# perf_analyzer comes from the last tritonclient wheel that has it. The program links the CUDA library, but needs no GPU.
create_perf_analyzer() {
    local cuda
    unpack_debian libb64-0d "$1" &&
        create_python_with --no-deps tritonclient==2.51.0 nvidia-cuda-runtime-cu12==12.9.79 "$1/root/wheels" &&
        cuda=$(find "$1/root/wheels/lib" -path '*/cuda_runtime/lib') &&
        expose "$1" /wheels/bin/perf_analyzer "LD_LIBRARY_PATH=$1/$debian_libraries:$cuda"
}

create_prometheus() {
    unpack_debian prometheus "$1" && expose "$1" /usr/bin/prometheus && expose "$1" /usr/bin/promtool
}

create_ptxas() {
    create_python_with --no-deps nvidia-cuda-nvcc==13.0.88 "$1/root" &&
        mkdir "$1/exposed" && ln -s "$1"/root/lib/python*/site-packages/nvidia/cu13/bin/ptxas "$1/exposed"
}

# Triton 2.51 with its Python back end, which is the only one in a package. That links Python as a shared library,
# takes the packages of the first python3 on PATH, and with numpy 2 gives empty outputs.
create_triton() {
    local python=$1/root version=3.11 triton
    triton=/lib/python$version/site-packages/pytriton/tritonserver
    have micromamba && conda_create "python=$version" pip "$python" &&
        "$python/bin/python3" -m pip install --quiet --root-user-action=ignore --no-deps \
            nvidia-pytriton==0.7.0 numpy==1.26.4 &&
        cp "$python$triton/python_backend_stubs/$version"/* "$python$triton/backends/python" &&
        chmod +x "$python$triton"/{bin/tritonserver,backends/python/triton_python_backend_stub} &&
        expose "$1" "$triton/bin/tritonserver" "PYTHONHOME=$python" "LD_LIBRARY_PATH=$python/lib" \
            "PATH=$python/bin:/usr/bin:/bin" &&
        ln -s "$python$triton/backends" "$1/exposed/backends"
}

# expose FOLDER PROGRAM VARIABLE=VALUE...: writes a script that runs PROGRAM, from FOLDER/root or else from the system,
# with these variables. No other program sees its libraries.
expose() {
    local program=$1/root$2 script=$1/exposed/${2##*/}
    [[ -x $program ]] || program=$2
    [[ -x $program ]] && mkdir -p "$1/exposed" &&
        printf '#!/usr/bin/env bash\nexec env %s"$@"\n' "$(printf '%q ' "${@:3}" "$program")" >"$script" &&
        chmod +x "$script"
}
