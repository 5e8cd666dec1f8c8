use proptest::prelude::*;

use super::*;

/// Reads an environment written as `NAME=value NAME=value`.
fn read(environment: &str) -> Result<Config> {
    let pairs: Vec<_> = environment.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    let lookup = |name: &str| pairs.iter().rfind(|(key, _)| *key == name).map(|(_, value)| value.into());
    Config::from_variables(&Variables::new(&lookup))
}

fn place(environment: &str) -> (usize, usize, String, Option<u16>) {
    let config = read(environment).unwrap();
    (config.rank, config.world_size, config.master_addr, config.master_port)
}

const PLAIN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=1234";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=prterun-a-7@1";
const SLURM: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=41 SLURM_STEP_ID=0 \
                     SLURM_STEP_NODELIST=gpu[08-09]";

#[test]
fn no_launcher_is_a_world_of_one() {
    for environment in ["", "WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=8", "JOB_COMPLETION_INDEX=3", "DIST_TIMEOUT="]
    {
        assert_eq!(read(environment).unwrap(), Config::default(), "{environment}");
    }
}

#[test]
fn each_launcher_gives_rank_size_and_master() {
    assert_eq!(place(PLAIN), (1, 4, "node0".into(), Some(1234)));
    assert_eq!(
        place("JOB_COMPLETION_INDEX=2 WORLD_SIZE=3 MASTER_ADDR=job-0.svc"),
        (2, 3, "job-0.svc".into(), Some(29500))
    );
    assert_eq!(place(&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3")), (2, 3, "localhost".into(), None));
    assert_eq!(place(&format!("{OPEN_MPI} MASTER_ADDR=[::1]")), (2, 3, "[::1]".into(), Some(29500)));
    assert_eq!(place("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2"), (1, 2, "localhost".into(), None));
    assert_eq!(place(SLURM), (9, 16, "gpu08".into(), Some(23977)));
    assert_eq!(place(&format!("{SLURM} SLURM_STEP_ID=1")).3, Some(23978));
    assert_eq!(place(&format!("{SLURM} SLURM_STEP_NUM_NODES=1")), (9, 16, "localhost".into(), None));
    assert_eq!(place(&format!("{SLURM} MASTER_ADDR=gpu08-ib MASTER_PORT=7")), (9, 16, "gpu08-ib".into(), Some(7)));
}

#[test]
fn the_innermost_launcher_wins() {
    assert_eq!(read(&format!("{SLURM} {OPEN_MPI} {PLAIN}")).unwrap(), read(PLAIN).unwrap());
    assert_eq!(place(&format!("{SLURM} {OPEN_MPI} MASTER_ADDR=a")), (2, 3, "a".into(), Some(29500)));
    assert_eq!(place(&format!("{SLURM} PMI_RANK=9 PMI_SIZE=16 WORLD_SIZE=16")), place(SLURM));
}

#[test]
fn a_requeued_slurm_job_is_another_run() {
    assert_ne!(read(SLURM).unwrap().run_id, read(&format!("{SLURM} SLURM_RESTART_COUNT=1")).unwrap().run_id);
}

#[test]
fn settings_are_read() {
    let config = read(
        "DIST_TRANSPORT=TCP DIST_TIMEOUT=0.5 DIST_HEARTBEAT_TIMEOUT=7 DIST_SECRET=hunter2 DIST_INTERFACE=ib0 \
         DIST_TIMELINE=t.json DIST_REPRODUCIBLE=1 DIST_SINGLE_COPY=off",
    )
    .unwrap();
    let expected = Config {
        transport: Transport::Tcp,
        timeout: Duration::from_millis(500),
        heartbeat_timeout: Duration::from_secs(7),
        secret: Some("hunter2".into()),
        interface: Some("ib0".into()),
        timeline: Some("t.json".into()),
        reproducible: true,
        single_copy: Some(false),
        ..Config::default()
    };
    assert_eq!(config, expected);
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn a_setting_means_the_same_however_it_was_typed_or_saved() {
    let clean = format!("{PLAIN} DIST_TIMELINE=t.json DIST_SECRET=hunter2 DIST_RUN_ID=7 DIST_TIMEOUT=9 DIST_ELASTIC=1");
    for form in ["\t$\r", "$\r\n", "\u{feff}$", "\u{a0}$\u{a0}", "\"$\"\r", "'$'"] {
        let pairs = clean.split(' ').filter_map(|pair| pair.split_once('='));
        let typed = Vec::from_iter(pairs.map(|(name, value)| format!("{name}={}", form.replace('$', value))));
        assert_eq!(read(&typed.join(" ")).unwrap(), read(&clean).unwrap(), "{form:?}");
    }
    for off in ["0", "False", "off", "\r"] {
        assert_eq!(read(&format!("DIST_TIMELINE={off}")).unwrap().timeline, None);
    }
    assert_eq!(read("DIST_JOIN=a:1,\t[::1]:2,").unwrap().join, ["a:1", "[::1]:2"]);
}

#[test]
fn every_name_of_loopback_is_known_as_that() {
    for host in ["LOCALHOST", "localhost.", "localhost.localdomain", "a.localhost", "127.0.1.1", "[::ffff:127.0.0.1]"] {
        assert!(is_loopback(host), "{host}");
    }
    assert!(!is_loopback("localhost.example") && !is_loopback("0.0.0.0"));
}

#[test]
fn a_heterogeneous_step_meets_at_its_first_component() {
    // As Slurm 22.05 sets them for `srun -w gpu09 : -w gpu08`, and for the same without a component on gpu07.
    let components = "SLURM_HET_SIZE=2 SLURM_JOB_NODELIST_PACK_GROUP_0=gpu09 SLURM_JOB_NODELIST_PACK_GROUP_1=gpu08";
    let of_three = "SLURM_HET_SIZE=3 SLURM_JOB_NODELIST_HET_GROUP_0=gpu07 SLURM_JOB_NODELIST_HET_GROUP_1=gpu09";
    for components in [components, of_three] {
        assert_eq!(place(&format!("{SLURM} {components} SLURMD_NODENAME=gpu08 SLURM_GTIDS=8,9")).2, "gpu09");
    }
    let unknown = read(&format!("{SLURM} SLURMD_NODENAME=gpu08 SLURM_NODEID=1 SLURM_GTIDS=8,9")).unwrap_err();
    assert!(unknown.to_string().contains("rank 0 is not on the step's first node"), "{unknown}");
}

#[test]
fn a_malformed_variable_is_named() {
    let cases = "RANK=x RANK=-1 RANK=4 RANK= WORLD_SIZE=0 WORLD_SIZE=65537 WORLD_SIZE= LOCAL_WORLD_SIZE=two \
                 MASTER_PORT=0 MASTER_PORT=65536 MASTER_ADDR=node0:1234 MASTER_ADDR=tcp://node0 MASTER_ADDR= \
                 DIST_TRANSPORT=nccl DIST_TIMEOUT=0 DIST_TIMEOUT=-1 DIST_TIMEOUT=nan DIST_TIMEOUT=inf DIST_TIMEOUT=1e18 \
                 DIST_HEARTBEAT_TIMEOUT=5s DIST_SECRET= DIST_REPRODUCIBLE=maybe DIST_TIMELINE=1 \
                 MASTER_ADDR=127.1 MASTER_ADDR=10.0.0.256";
    for case in cases.split(' ') {
        match read(&format!("{PLAIN} {case}")) {
            Err(TransportError::InvalidSetting { name, .. }) => {
                assert!(case.starts_with(&format!("{name}=")), "{case}")
            }
            other => panic!("{case}: {other:?}"),
        }
    }
}

#[test]
fn a_missing_variable_says_what_to_set() {
    let cases = [
        ("WORLD_SIZE=2", "RANK: is not set"),
        ("RANK=0", "WORLD_SIZE: has no value"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR: is not set"),
        (&format!("{SLURM} SLURM_NODEID=1 SLURM_GTIDS=0,9"), "rank 0 is not on the step's first node"),
        (&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_ADDR=localhost"), "other hosts cannot reach"),
        (&format!("{SLURM} MASTER_ADDR=127.0.0.1"), "other hosts cannot reach"),
        (OPEN_MPI, "-x MASTER_ADDR=HOST"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1", "-genv MASTER_ADDR HOST"),
    ];
    for (environment, advice) in cases {
        let error = read(environment).unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn a_garbled_variable_never_panics(which in 0..6usize, value in "[-\\[\\],+.0-9a-cé]{0,14}") {
        let names = ["SLURM_STEP_NODELIST", "SLURM_JOB_ID", "SLURM_PROCID", "MASTER_ADDR", "MASTER_PORT", "DIST_TIMEOUT"];
        match read(&format!("{SLURM} {}={value}", names[which])) {
            Ok(config) => prop_assert!(config.rank < config.world_size),
            Err(error) => prop_assert!(matches!(error, TransportError::InvalidSetting { .. }), "{error}"),
        }
    }
}
