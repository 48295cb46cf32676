# scripts/install makes the modulefile from this text, with the two folders set above it.

module-whatis "weft: a libfabric provider with a bounded cache of connections"

proc ModulesHelp {} {
    puts stderr "Makes weft the only provider that libfabric offers. An MPI library must also be"
    puts stderr "told to use libfabric: weft doctor prints the line. See man 7 fi_weft."
}

setenv FI_PROVIDER weft
prepend-path FI_PROVIDER_PATH $plugins

# Moving /usr/bin to the front would hide the programs of other modules.
if {$prefix ne "/usr" && $prefix ne "/usr/local"} {
    prepend-path PATH $prefix/bin
    prepend-path MANPATH $prefix/share/man
    # The empty entry stands for the system's pages.
    append-path MANPATH ""
}
