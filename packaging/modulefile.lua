-- scripts/install makes the modulefile from this text, with the two folders set above it. Lmod takes it in place
-- of modulefile.tcl, which says the same, but whose paths Lmod would translate without escaping their quotes.

whatis("weft: a libfabric provider with a bounded cache of connections")
help([[
Makes weft the only provider that libfabric offers. An MPI library must also be
told to use libfabric: weft doctor prints the line. See man 7 fi_weft.]])

setenv("FI_PROVIDER", "weft")
prepend_path("FI_PROVIDER_PATH", plugins)

if prefix ~= "/usr" and prefix ~= "/usr/local" then
    prepend_path("PATH", prefix .. "/bin")
    prepend_path("MANPATH", prefix .. "/share/man")
    append_path("MANPATH", ":")
end
