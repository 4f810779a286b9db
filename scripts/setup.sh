# shellcheck shell=bash
# Shared by the scripts: moves to the top of the checkout and installs what is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

say() {
    printf '\n== %s\n' "$*" >&2
}

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

need_packages() {
    have dpkg-query || die "this script is for Debian and Ubuntu; elsewhere, install the like of: $*"
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

rust_is_at_least() {
    local found
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) && have cargo &&
        printf '%s\n' "$1" "$found" | sort --version-sort --check=quiet
}

# The distributions' own Rust is too old.
need_rust() {
    local version
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    need_packages build-essential
    rust_is_at_least "$version" && return
    say "Installing Rust $version with rustup"
    if ! have rustup; then
        need_packages curl ca-certificates
        curl --proto '=https' -fsS https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain none
    fi
    rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$version
    PATH=$(dirname "$(rustup which cargo)"):$PATH
}

# What `belay run` needs to run a C program on the distribution's Open MPI.
need_open_mpi() {
    need_packages openmpi-bin libopenmpi-dev libfabric1 libfabric-dev
}

# download_source PACKAGE: the distribution's source of it, into the current directory.
# apt gets lists of its own, so the system's stay as they are and it takes no root.
download_source() {
    mkdir -p lists/partial
    # shellcheck disable=SC2016 # These are apt's fields.
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        "Codename: $(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" 'Created-By: Packages' |
        sort -u >sources.list
    [[ -s sources.list ]] || die "apt knows no archive of this distribution; run apt-get update"
    local apt=(apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" source --download-only "$1"
}

# need_mpich_suite DIRECTORY: MPICH's test suite, from the source of the distribution's package.
need_mpich_suite() {
    local suite=$1 scratch
    [[ -d $suite ]] && return
    need_packages xz-utils python3
    say "Unpacking MPICH's test suite into $suite"
    mkdir -p "$(dirname "$suite")"
    scratch=$(mktemp -d "$suite.XXXXXX")
    (
        cd "$scratch" || exit
        mkdir suite
        download_source mpich
        tar -xf mpich_*.orig.tar.* -C suite --no-same-owner --strip-components 3 \
            --wildcards --no-wildcards-match-slash '*/test/mpi'
        cd suite || exit
        # The lists that its `configure` would generate, with the same defaults.
        maint/gentests_dtp.sh --with-dtpools-datatypes=MPI_INT,MPI_INT:4+MPI_DOUBLE:8 >/dev/null
        python3 maint/gen_coll_cvar.py >/dev/null
    )
    mv "$scratch/suite" "$suite"
    rm -r "$scratch"
}

# need_fabtests DIRECTORY: those of libfabric's test programs that apply to the provider.
need_fabtests() {
    local programs=$1 scratch
    [[ -d $programs ]] && return
    need_packages xz-utils libfabric-dev
    say "Building libfabric's fabtests into $programs"
    mkdir -p "$(dirname "$programs")"
    scratch=$(mktemp -d "$programs.XXXXXX")
    (
        cd "$scratch" || exit
        download_source libfabric
        tar -xf libfabric_*.orig.tar.* --no-same-owner --strip-components 2 \
            --wildcards --no-wildcards-match-slash '*/fabtests'
        mkdir bin
        # What its `configure` would find, which would take longer than the build.
        printf '#define %s\n' 'HAVE_CLOCK_GETTIME 1' 'HAVE___INT128 1' 'PACKAGE_VERSION ""' >config.h
        local source cc=(cc -w -D_GNU_SOURCE -DHAVE_CONFIG_H -I. -Iinclude -Imultinode/include)
        "${cc[@]}" -c common/{shared,hmem*}.c unit/common.c benchmarks/benchmark_shared.c
        ar rc common.a ./*.o
        for source in benchmarks/r*.c unit/{getinfo,dom,eq,cq,mr,cntr}_test.c \
            functional/{rdm,av_xfer,bw,cq_data,multi_*,recv_cancel,unexpected_msg,unmap_mem}.c \
            functional/rdm_{atomic,multi_*,rma_event,tagged_peek}.c; do
            "${cc[@]}" "$source" common.a -lfabric -o "bin/fi_$(basename "$source" .c)"
        done
        "${cc[@]}" multinode/src/{core,harness,pattern,timing}.c common.a -lfabric -o bin/fi_multinode
    )
    mv "$scratch/bin" "$programs"
    rm -r "$scratch"
}
