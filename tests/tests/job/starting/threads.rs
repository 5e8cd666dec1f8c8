//! The size of a rank's thread pools, as a program finds it before it has called the library.

use super::*;

#[test]
fn a_rank_follows_the_launchers_limit_or_takes_its_share_of_the_host() {
    if std::env::var_os("SHOW").is_some() {
        return println!("threads: {}", std::env::var("RAYON_NUM_THREADS").unwrap_or("unset".into()));
    }
    let threads = |variables: &str| {
        let mut command = Command::new("env");
        command.args(this_test());
        Process::start(command, &format!("SHOW=1 {variables}")).wait_for_line("threads: ")
    };
    let cores = std::thread::available_parallelism().unwrap().get();
    let (all, half) = (&*cores.to_string(), &*(cores / 2).max(1).to_string());
    let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_GTIDS=0,1";
    for (variables, expected) in [
        ("", "unset"),
        ("OMP_NUM_THREADS=3", "unset"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 OMP_NUM_THREADS=3,2", "3"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 OMP_NUM_THREADS=1 RAYON_NUM_THREADS=5", "5"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", half),
        ("JOB_COMPLETION_INDEX=0 WORLD_SIZE=2 MASTER_ADDR=pod-0", all),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", half),
        ("PMI_RANK=0 PMI_SIZE=9999 MPI_LOCALNRANKS=9999", "1"),
        (&format!("{slurm} SLURM_CPUS_ON_NODE=2 SLURM_CPUS_PER_TASK=2"), "1"),
        (&format!("{slurm} SLURM_CPUS_PER_TASK=9999"), all),
    ] {
        assert_eq!(threads(variables), expected, "{variables}");
    }
}
