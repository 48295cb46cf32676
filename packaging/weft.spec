# scripts/package --source makes the archive, which has this file and every crate, so building needs no network:
#
#   rpmbuild -tb [--with pilot] weft-VERSION.tar.gz

# Only programs that name weft get it.
%bcond_with pilot
# Package the binaries in $CARGO_TARGET_DIR/release.
%bcond_with prebuilt

%global debug_package %{nil}
# rustc links one C file, and cannot read gcc's intermediate code.
%global _lto_cflags %{nil}
# Nothing links to the plugin.
%global __provides_exclude_from ^%{_libdir}/libfabric/

Name:           weft
Version:        0.1.0
Release:        1%{?with_pilot:~pilot}%{?dist}
Summary:        libfabric provider with a bounded cache of connections
License:        BSD-2-Clause AND Linux-OpenIB AND MIT AND Zlib
Source0:        %{name}-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

BuildRequires:  cargo >= 1.88
BuildRequires:  gcc
# All three are loaded at run time, so rpm does not find them by itself.
Requires:       libfabric%{?_isa} >= 1.17
Recommends:     libibverbs%{?_isa}
Recommends:     librdmacm%{?_isa}

%description
weft carries MPI and other libfabric traffic over shared memory, RDMA verbs
and TCP, in pinned memory that does not grow with the job. The weft command
checks a host and explains a job's traffic.

%prep
%setup -q

%build
%if %{without prebuilt}
cargo build --frozen --release --package weft --package weft-cli
%endif

%install
scripts/install --no-build --destdir "$RPM_BUILD_ROOT" --prefix %{_prefix} --libdir %{_libdir} %{?with_pilot:--pilot}
# rpm strips only files that can be executed.
%{__strip} --strip-debug "$RPM_BUILD_ROOT%{_libdir}/libfabric/libweft_fi.so"

%files
%license %{_prefix}/share/licenses/weft
%{_prefix}/bin/weft
%dir %{_libdir}/libfabric
%{_libdir}/libfabric/libweft_fi.*
%{_prefix}/share/weft
%{_prefix}/share/modulefiles/weft
%{_prefix}/share/modulefiles/weft.lua
%{_prefix}/share/man/man1/weft.1*
%{_prefix}/share/man/man7/fi_weft.7*
%{_prefix}/share/bash-completion/completions/weft
%{_prefix}/share/zsh/site-functions/_weft
%{_prefix}/share/fish/vendor_completions.d/weft.fish
