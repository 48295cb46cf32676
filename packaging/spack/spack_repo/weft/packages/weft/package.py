from pathlib import Path

from spack.package import (
    EnvironmentModifications,
    Executable,
    Prefix,
    Spec,
    depends_on,
    license,
    variant,
    version,
)
from spack_repo.builtin.build_systems.generic import Package


class Weft(Package):
    """A libfabric provider with a bounded cache of connections."""

    # The checkout that holds this recipe.
    git = Path(__file__).resolve().parents[6].as_uri()

    license("BSD-2-Clause AND Linux-OpenIB AND MIT AND Zlib")

    version("main", branch="main")

    variant("pilot", default=False, description="Offer weft only to programs that name it")
    variant("verbs", default=True, description="Depend on rdma-core, which RDMA devices need")

    depends_on("c", type="build")
    depends_on("rust@1.88:", type="build")
    # weft loads both at run time. As link dependencies, their folders are on its run path.
    depends_on("libfabric@1.17:", type=("link", "run"))
    depends_on("rdma-core@28:", type=("link", "run"), when="+verbs")

    sanity_check_is_file = ("bin/weft", "lib/libfabric/libweft_fi.so")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        pilot = "--pilot" if spec.satisfies("+pilot") else "--no-pilot"
        Executable("scripts/install")("--prefix", prefix, pilot)

    def setup_run_environment(self, env: EnvironmentModifications) -> None:
        env.prepend_path("FI_PROVIDER_PATH", self.prefix.lib.libfabric)
