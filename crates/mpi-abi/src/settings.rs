//! The environment variables that put each MPI on Belay's provider.

use crate::Family::{self, IntelMpi, Mpich, OpenMpi4, OpenMpi5};

/// Why a variable is set, which decides where it applies and whether the user can change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Sends all messages through the provider, under any launcher.
    Provider,
    /// Lets Belay start, image and restore the rank.
    Protection,
    /// Only saves time, so the user's own value stays.
    Speed,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub name: &'static str,
    pub value: &'static str,
    pub purpose: Purpose,
}

const ALL: &[Family] = &[OpenMpi4, OpenMpi5, Mpich, IntelMpi];
const OPEN_MPI: &[Family] = &[OpenMpi4, OpenMpi5];

/// hwloc's plug-ins look for PCI devices, GPUs and displays, and hold on to some that they find.
pub const QUICK_HWLOC: [(&str, &str); 2] =
    [("HWLOC_PLUGINS_PATH", "/dev/null"), ("HWLOC_COMPONENTS", "-linuxio,-pci,-x86")];

/// For the command as a whole, since they are read as libraries load. MPIs link to UCX even when
/// they will not use it, and it can spend 400 ms rewriting glibc's memory functions.
pub const AT_LOAD: [(&str, &str); 2] =
    [("UCX_MEM_EVENTS", "no"), ("UCX_MEM_MMAP_HOOK_MODE", "none")];

/// Open MPI 4's `pt2pt` refuses to make a window under `MPI_THREAD_MULTIPLE`.
pub const THREADED_OPEN_MPI_4: (&str, &str) = ("OMPI_MCA_osc", "^ucx,pt2pt");

type Group = (Purpose, &'static [Family], &'static [(&'static str, &'static str)]);

const TABLE: &[Group] = &[
    (Purpose::Provider, ALL, &[("FI_PROVIDER", "belay")]),
    (
        Purpose::Provider,
        OPEN_MPI,
        &[
            ("OMPI_MCA_pml", "cm"),
            ("OMPI_MCA_mtl", "ofi"),
            ("OMPI_MCA_opal_common_ofi_provider_include", "belay"),
            // Only for windows: Open MPI first polls it when one is made.
            ("OMPI_MCA_btl", "self,ofi"),
            // Debian's configuration excludes `pt2pt`, which makes windows out of messages.
            ("OMPI_MCA_osc", "^ucx"),
            // Below `sm`, which serves the windows that it can more quickly.
            ("OMPI_MCA_osc_rdma_priority", "50"),
        ],
    ),
    (
        Purpose::Provider,
        &[OpenMpi4],
        &[
            ("OMPI_MCA_mtl_ofi_provider_include", "belay"),
            // This puts `pt2pt` before `rdma`, which takes four round trips for an accumulation.
            ("OMPI_MCA_osc_rdma_mtls", "ofi"),
            ("OMPI_MCA_osc_rdma_btls", "ofi"),
            // It would ask the BTL for operators that the BTL lacks, such as `MPI_MAX`, and abort.
            ("OMPI_MCA_osc_rdma_network_max_amo", "0"),
        ],
    ),
    (Purpose::Provider, &[Mpich, IntelMpi], &[("FI_BELAY_CONFIRM_SENDS", "no")]),
    (
        Purpose::Provider,
        &[Mpich],
        &[
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("MPIR_CVAR_NOLOCAL", "1"),
            ("MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS", "0"),
        ],
    ),
    (
        Purpose::Provider,
        &[IntelMpi],
        &[
            ("I_MPI_FABRICS", "ofi"),
            ("I_MPI_OFI_PROVIDER", "belay"),
            ("MPIR_CVAR_CH4_OFI_ENABLE_SCALABLE_ENDPOINTS", "0"),
        ],
    ),
    (
        Purpose::Protection,
        OPEN_MPI,
        &[
            // Learn every peer's address in `MPI_Init`, the only time that PMIx can be asked.
            ("OMPI_MCA_mpi_add_procs_cutoff", "2147483647"),
            ("OMPI_MCA_pmix_base_async_modex", "0"),
            ("OMPI_MCA_pmix_base_collect_data", "1"),
            ("PMIX_MCA_gds", "hash"),
            // These have networks of their own, or map files that are shared between ranks.
            ("OMPI_MCA_coll", "^ucc,hcoll,sm,han,adapt"),
            ("OMPI_MCA_sharedfp", "^sm"),
            // The `posix` component leaves a descriptor on a file in /dev/shm.
            ("OMPI_MCA_shmem", "mmap"),
            // It rewrites glibc's `mmap` and `brk` for the sake of registered memory.
            ("OMPI_MCA_memory", "^patcher"),
        ],
    ),
    (
        Purpose::Protection,
        &[OpenMpi4],
        &[
            // The other `schizo` components take an unknown launcher for none at all.
            ("OMPI_MCA_schizo", "ompi"),
            ("OMPI_MCA_ess", "pmi"),
            ("OMPI_MCA_pmix", "ext3x"),
            ("OMPI_MCA_orte_create_session_dirs", "0"),
            ("OMPI_MCA_orte_bound_at_launch", "1"),
        ],
    ),
    (Purpose::Protection, &[Mpich], &[("MPIR_CVAR_PMI_VERSION", "1")]),
    // Its support for GPUs opens their devices.
    (Purpose::Protection, &[IntelMpi], &[("I_MPI_OFFLOAD", "0")]),
    (Purpose::Speed, ALL, &QUICK_HWLOC),
];

/// The settings of one MPI.
pub fn settings(family: Family) -> impl Iterator<Item = Setting> {
    TABLE.iter().filter(move |(_, families, _)| families.contains(&family)).flat_map(expand)
}

/// What puts the provider alone under any of the MPIs.
pub fn provider_settings() -> impl Iterator<Item = Setting> {
    TABLE.iter().flat_map(expand).filter(|setting| setting.purpose == Purpose::Provider)
}

fn expand(&(purpose, _, variables): &Group) -> impl Iterator<Item = Setting> {
    variables.iter().map(move |&(name, value)| Setting { name, value, purpose })
}

/// Variables that show a process to be the child of Open MPI 4's, 5's, MPICH's or Intel's launcher.
pub const LAUNCHER_MARKS: [&str; 4] =
    ["OMPI_MCA_orte_hnp_uri", "PRTE_LAUNCHED", "HYDI_CONTROL_FD", "HYDRA_BSTRAP_PGID"];

/// Whether an inherited variable would lead the MPI to Slurm's PMI, or around a setting.
pub fn misleads(name: &str) -> bool {
    const NAMES: [&str; 5] = [
        "I_MPI_PMI",
        "I_MPI_PMI_LIBRARY",
        "OMPI_MCA_mtl_ofi_provider_exclude",
        "OMPI_MCA_opal_common_ofi_provider_exclude",
        "MPIR_CVAR_OFI_USE_PROVIDER",
    ];
    let is_pmi = name.starts_with("PMI_") || name.starts_with("PMIX_");
    let only_locates_pmix = name.starts_with("PMIX_INSTALL_") || name == "PMIX_PREFIX";
    NAMES.contains(&name) || (is_pmi && !only_locates_pmix)
}
