//! Reinforcement learning with actors that may die. Ranks 0 and 1 learn which arm of a bandit pays best, from episodes
//! that they ask the other ranks to play. Kill an actor: the learners train on, and then use its replacement.
//!
//! `distrun -n 4 --min-ranks 3 --elastic actor_learner`

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use dist::{Change, Communicator, Function, ReduceOp, RpcAgent, RpcOptions, TransportError};

/// The job ranks below this learn. All others act, so a replacement does too.
const LEARNERS: usize = 2;
const PAYS: [f32; ARMS] = [0.2, 0.5, 0.1, 0.8, 0.6, 0.3];
const ARMS: usize = 6;
const EPISODES: usize = 32;
const STEPS: u64 = 2000;
const RATE: f32 = 1.0;

/// The chance of pulling each arm.
type Policy = [f32; ARMS];
/// From a policy and a seed to the arm and the reward of each episode.
const PLAY: Function<(Policy, u64), Vec<(usize, f32)>> = Function::new("play");

fn main() -> dist::Result<()> {
    run(&dist::init()?, |step| step >= STEPS)
}

/// Runs one rank, until `is_done` says so on any learner.
pub(crate) fn run(world: &Communicator, is_done: impl Fn(u64) -> bool) -> dist::Result<()> {
    assert!(world.job_rank() >= LEARNERS || world.world_size() > LEARNERS, "start more than {LEARNERS} ranks");
    let agent = RpcAgent::with_options(world.backend().clone(), RpcOptions::default().elastic(true));
    agent.register_typed(PLAY, |(policy, seed)| Ok(play(policy, seed)));
    let members = Mutex::new(world.membership().ranks.clone());
    if world.job_rank() >= LEARNERS {
        println!("acting, as process {}", std::process::id());
        return keep_up(world.clone(), &members);
    }
    // It has no actor, so it outlives every generation.
    let learners = world.sub_group((0..LEARNERS).collect())?;
    thread::scope(|scope| {
        scope.spawn(|| keep_up(world.clone(), &members));
        let outcome = learn(&learners, &agent, &members, is_done);
        // This ends the other thread, and tells the actors.
        world.leave();
        outcome
    })
}

/// Regroups whenever a rank has gone or wants to join, until a learner goes.
fn keep_up(mut world: Communicator, members: &Mutex<Vec<usize>>) -> dist::Result<()> {
    let mut changes = world.changes();
    while world.membership().ranks[0] < LEARNERS {
        let is_due = world.regroup_due(Duration::from_millis(100));
        while let Some(change) = changes.next_timeout(Duration::ZERO) {
            match change {
                Change::Left { rank: ..LEARNERS, cause: TransportError::ChannelClosed { .. } } => return Ok(()),
                Change::Left { rank: ..LEARNERS, cause } => return Err(cause.into()),
                _ => {}
            }
        }
        if is_due {
            world = world.regroup()?;
            members.lock().unwrap().clone_from(&world.membership().ranks);
        }
    }
    Ok(())
}

/// REINFORCE, on the episodes of whichever actors answer.
fn learn(
    learners: &Communicator,
    agent: &RpcAgent,
    members: &Mutex<Vec<usize>>,
    is_done: impl Fn(u64) -> bool,
) -> dist::Result<()> {
    let (mut preferences, mut known) = ([0.0f32; ARMS], BTreeSet::new());
    for step in 0.. {
        let total: f32 = preferences.iter().map(|preference| preference.exp()).sum();
        let policy = preferences.map(|preference| preference.exp() / total);

        let ranks = members.lock().unwrap().clone();
        let ask = |actor: usize| {
            let seed = step << 24 | (actor * LEARNERS + learners.rank()) as u64;
            (actor, agent.to(actor).start(PLAY, &(policy, seed)))
        };
        let calls = Vec::from_iter(ranks.into_iter().filter(|&actor| actor >= LEARNERS).map(ask));
        // An actor that has died is left out of this step.
        let answers = Vec::from_iter(calls.into_iter().filter_map(|(actor, call)| Some((actor, call.wait().ok()?))));

        let mut sums = [0.0; ARMS + 2];
        let [gradient @ .., episodes, done] = &mut sums;
        *done = f32::from(is_done(step));
        for &(pulled, reward) in answers.iter().flat_map(|(_, episodes)| episodes) {
            (0..ARMS).for_each(|arm| gradient[arm] += reward * (f32::from(arm == pulled) - policy[arm]));
            *episodes += 1.0;
        }
        learners.allreduce(&mut sums, ReduceOp::Sum)?;
        let [gradient @ .., episodes, done] = sums;
        (0..ARMS).for_each(|arm| preferences[arm] += RATE * gradient[arm] / episodes.max(1.0));

        let actors = BTreeSet::from_iter(answers.iter().map(|(actor, _)| *actor));
        if learners.rank() == 0 && (actors != known || step % 100 == 0 || done > 0.0) {
            let reward: f32 = policy.iter().zip(PAYS).map(|(chance, pays)| chance * pays).sum();
            println!("step {step}: expected reward {reward:.3}, actors {actors:?}");
        }
        if done > 0.0 {
            break;
        } else if actors.is_empty() {
            thread::sleep(Duration::from_millis(5));
        }
        known = actors;
    }
    Ok(())
}

fn play(policy: Policy, mut seed: u64) -> Vec<(usize, f32)> {
    // A real environment takes time.
    thread::sleep(Duration::from_millis(5));
    let mut random = || {
        seed = (seed ^ seed >> 29).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 40) as f32 / (1 << 24) as f32
    };
    let episode = |_| {
        let mut left = random();
        let is_chosen = |&chance: &f32| {
            left -= chance;
            left < 0.0
        };
        let arm = policy.iter().position(is_chosen).unwrap_or(ARMS - 1);
        (arm, f32::from(random() < PAYS[arm]))
    };
    (0..EPISODES).map(episode).collect()
}
