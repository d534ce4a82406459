//! What the environment says about who started this process, and where their MPI is.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Result};

pub const LIBRARY_VARIABLE: &str = "ANETRAIN_MPI_LIB";
pub const TIMEOUT_VARIABLE: &str = "ANETRAIN_MPI_TIMEOUT";

/// Launchers whose ranks we cannot join, by the variable that holds their count.
const FOREIGN_COUNTS: [(&str, &str); 4] = [
    ("PMI_SIZE", "the launcher of MPICH or Intel MPI"),
    ("MV2_COMM_WORLD_SIZE", "the launcher of MVAPICH"),
    ("SLURM_STEP_NUM_TASKS", "srun"),
    ("LOCAL_WORLD_SIZE", "torchrun"),
];
/// And those that give only a rank.
const FOREIGN_RANKS: [(&str, &str); 4] = [
    ("PMI_RANK", "a PMI launcher"),
    ("PMI_ID", "a PMI launcher"),
    ("PMIX_RANK", "a PMIx launcher"),
    ("MLX_RANK", "mlx.launch without `--backend mpi`"),
];

/// The number of ranks that Open MPI started, if it is more than one.
///
/// Under another launcher each copy would train alone into the same folder, so that is an error.
pub fn ranks(variable: impl Fn(&str) -> Option<String>) -> Result<Option<usize>> {
    let refuse = |(name, launcher): (&str, &str)| {
        Err(Error(format!(
            "this process was started by {launcher} ({name} is set), whose ranks it cannot join; start it with \
             Open MPI's mpirun, or alone"
        )))
    };
    if let Some(count) = variable("OMPI_COMM_WORLD_SIZE") {
        let count: usize = count.parse().map_err(|_| Error(format!("OMPI_COMM_WORLD_SIZE is {count:?}")))?;
        return Ok((count > 1).then_some(count));
    }
    let counts: Vec<_> =
        FOREIGN_COUNTS.into_iter().filter_map(|entry| Some((entry, variable(entry.0)?))).collect();
    if let Some((entry, _)) = counts.iter().find(|(_, count)| count != "1") {
        return refuse(*entry);
    }
    let unknown_count =
        FOREIGN_RANKS.into_iter().find(|(name, _)| counts.is_empty() && variable(name).is_some());
    unknown_count.map_or(Ok(None), refuse)
}

/// Where to look for Open MPI, best guess first: the library must be the launcher's own.
pub fn libraries() -> Vec<PathBuf> {
    if let Some(path) = env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return vec![path.into()];
    }
    // Open MPI 3, 4 and 5 share this version of the interface.
    let (name, usual): (_, &[_]) = if cfg!(target_os = "macos") {
        ("libmpi.40.dylib", &["/opt/homebrew/lib", "/opt/local/lib/openmpi-mp", "/usr/local/lib"])
    } else {
        ("libmpi.so.40", &["/usr/lib64/openmpi/lib", "/usr/local/lib"])
    };
    let announced = env::var_os("OMPI_LIBDIR_LOC").map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let mpirun = env::split_paths(&path).find_map(|dir| dir.join("mpirun").canonicalize().ok());
    let beside = mpirun.and_then(|mpirun| Some(mpirun.parent()?.parent()?.join("lib")));
    let existing = |dir: PathBuf| Some(dir.join(name)).filter(|library| library.exists());
    let own = announced.into_iter().chain(beside).filter_map(existing);
    own.chain([name.into()]).chain(usual.iter().map(PathBuf::from).filter_map(existing)).collect()
}

/// How long to wait for the other ranks before giving them up.
pub fn patience() -> Result<Duration> {
    let Ok(seconds) = env::var(TIMEOUT_VARIABLE) else { return Ok(Duration::from_secs(30 * 60)) };
    let parsed = seconds.parse::<u32>().ok().filter(|&seconds| seconds > 0);
    parsed.map(|seconds| Duration::from_secs(seconds.into())).ok_or_else(|| {
        Error(format!("{TIMEOUT_VARIABLE} is {seconds:?}, not a positive whole number of seconds"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under(variables: &[(&str, &str)]) -> Result<Option<usize>, String> {
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string());
        ranks(variable).map_err(|error| error.to_string())
    }

    #[test]
    fn one_process_needs_no_mpi() {
        assert_eq!(under(&[]), Ok(None));
        assert_eq!(under(&[("OMPI_COMM_WORLD_SIZE", "1"), ("PMIX_RANK", "0")]), Ok(None));
        assert_eq!(under(&[("PMI_SIZE", "1"), ("PMI_RANK", "0")]), Ok(None));
    }

    #[test]
    fn only_open_mpi_may_start_several() {
        assert_eq!(under(&[("OMPI_COMM_WORLD_SIZE", "3"), ("SLURM_STEP_NUM_TASKS", "2")]), Ok(Some(3)));
        assert!(under(&[("PMI_SIZE", "2"), ("PMI_RANK", "0")]).unwrap_err().contains("MPICH"));
        assert!(under(&[("SLURM_STEP_NUM_TASKS", "4")]).unwrap_err().contains("srun"));
        assert!(under(&[("PMIX_RANK", "0")]).unwrap_err().contains("PMIX_RANK"));
    }
}
