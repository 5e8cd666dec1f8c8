//! The parameter server really trains.

use dist_transport::testing::Processes;

#[expect(dead_code, reason = "`main` only connects and prints")]
#[path = "../../examples/parameter_server.rs"]
mod parameter_server;

#[test]
fn three_workers_teach_the_server_a_circle() {
    let ranks = Processes::new(4).run(|backend| match parameter_server::train(backend).unwrap() {
        Some([before, after]) => {
            assert!(before < 0.6 && after > 0.93, "from {before} to {after}");
            "trained".to_owned()
        }
        None => "worked".to_owned(),
    });
    assert!(ranks.into_iter().map(Result::unwrap).eq(["trained", "worked", "worked", "worked"]));
}
