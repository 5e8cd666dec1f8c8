//! One suite of rules, run over every backend.

mod blame;
mod failures;
mod helpers;
mod jobs;
mod joining;
mod messages;
#[path = "../../examples/own_transport.rs"]
#[allow(unreachable_pub)]
mod own_transport;
mod quorum;
mod regrouping;
mod sequences;

/// Makes a test of each rule for each kind of job.
macro_rules! conformance {
    (mod $name:ident [$($job:ident)*] $rules:tt) => {
        mod $name {
            $(conformance!(@job $job $rules);)*
        }
    };
    (@job $job:ident { $($module:ident::$rule:ident on $ranks:literal,)* }) => {
        mod $job {
            $(#[test]
            fn $rule() {
                crate::jobs::$job($ranks, crate::$module::$rule);
            })*
        }
    };
}

conformance! { mod over [simulated shm_processes tcp_processes tcp_threads nested_sub_group own_transport own_pipes] {
    messages::a_world_of_one_works on 1,
    messages::bad_ranks_are_refused on 2,
    messages::every_length_arrives_whole_and_in_order on 2,
    messages::every_rank_reaches_every_other on 5,
    messages::a_wrong_length_consumes_nothing on 2,
    messages::a_timed_out_receive_consumes_nothing on 2,
    messages::small_sends_do_not_wait_for_the_receiver on 2,
    messages::a_large_send_waits_for_the_receiver on 2,
    messages::one_thread_receives_while_another_sends on 2,
    messages::messages_of_many_threads_do_not_mix on 2,
    messages::a_batch_moves_together on 3,
    messages::a_mismatch_in_a_large_swap_does_not_hang on 2,
    messages::sub_groups_have_channels_of_their_own on 3,
    messages::counters_count on 2,
    messages::mailboxes_pass_pieces_beside_a_blocked_send on 2,
    sequences::a_barrier_waits_for_the_last_rank on 3,
    sequences::pieces_in_flight_never_wait_for_the_receiver on 2,
    sequences::calls_that_differ_fail_on_every_rank on 3,
    sequences::calls_that_never_meet_fail_too on 2,
    sequences::an_unseen_difference_fails_the_next_barrier on 3,
    sequences::a_dropped_sequence_fails_its_peers on 2,
    sequences::a_late_rank_is_named_by_all on 4,
    failures::an_abort_wakes_every_call on 3,
    failures::a_panic_reaches_every_rank on 3,
    failures::what_was_sent_before_an_exit_arrives on 2,
    failures::an_exit_fails_only_the_calls_that_it_missed on 3,
    failures::a_sub_group_outlives_an_outsider on 3,
    failures::a_closed_mailbox_fails_after_its_pieces on 2,
}}

conformance! { mod regrouping_over [simulated shm_processes tcp_processes tcp_threads own_transport own_pipes] {
    regrouping::survivors_go_on_without_rank_zero on 4,
    regrouping::nothing_old_reaches_a_new_generation on 3,
    regrouping::a_wait_for_a_rank_that_regroups_fails_too on 4,
    regrouping::a_sub_group_on_another_thread_goes_on on 3,
    regrouping::goodbyes_never_cost_the_quorum on 4,
    regrouping::only_the_latest_whole_group_regroups on 2,
}}

#[test]
fn the_example_runs() {
    own_transport::main().unwrap();
}

#[test]
fn two_ranks_swap_a_gibibyte_over_shared_memory() {
    jobs::shm_processes(2, |backend| messages::swap(&*backend, 1 << 30));
}

#[test]
fn two_ranks_swap_a_gibibyte_over_tcp() {
    jobs::tcp_processes(2, |backend| messages::swap(&*backend, 1 << 30));
}
