#!/bin/sh
# Runs a program, from the project's root, with Debian 13's Rusticl on llvmpipe as a further device.
# It is unpacked into .venv-rusticl with its own C library, so this needs no root and installs nothing.
set -eu
folder=$PWD/.venv-rusticl
keys=/usr/share/keyrings/debian-archive-keyring.gpg
if [ ! -e $keys ] || ! command -v apt-get >/dev/null; then
    echo "Rusticl is not tested: unpacking it needs apt and Debian's keyring" >&2
    [ -z "${CI:-}" ]
    exit
fi

apart() {
    apt-get -qq -oDir::Etc::SourceList="$folder/apt/sources.list" -oDir::Etc::SourceParts=/dev/null \
        -oDir::State::Lists="$folder/apt/lists" -oDir::State::Status=/dev/null \
        -oDir::Cache="$folder/apt" \
        -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)" "$@"
}

if [ ! -e "$folder/rusticl.icd" ]; then
    mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    echo "deb [signed-by=$keys] ${mirror:?apt knows no mirror of Debian} trixie main" \
        >"$folder/apt/sources.list"
    apart update
    apart install -y --download-only --no-install-recommends mesa-opencl-icd
    for package in "$folder"/apt/archives/*.deb; do dpkg -x "$package" "$folder"; done
    mv "$folder/usr/lib/clc/spirv64-mesa3d-.spv" "$folder/spirv64-mesa3d.spv"
    rm -r "$folder/apt" "$folder/usr/lib/clc"
    # Clang looks for its headers here, from where its library lies.
    ln -sfn llvm-19/lib "$folder/usr/lib/lib"
    # The path of its built-in functions is compiled in, so one of the same length takes its place.
    rusticl=$(find "$folder/usr/lib" -type f -name 'libRusticlOpenCL.so*')
    sed -i 's,/usr/lib/clc/spirv64-mesa3d-.spv,.venv-rusticl/spirv64-mesa3d.spv,' "$rusticl"
    echo "$rusticl" >"$folder/rusticl.icd"
fi

# The system's drivers keep their numbers, since llvmpipe is listed last.
find /etc/OpenCL/vendors -name '*.icd' ! -name rusticl.icd -exec cp {} "$folder" \; || true
libraries=$(dirname "$(cat "$folder/rusticl.icd")")
export OCL_ICD_VENDORS="$folder" RUSTICL_ENABLE=llvmpipe
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" "$@"
