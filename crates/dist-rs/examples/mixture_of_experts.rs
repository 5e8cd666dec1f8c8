//! The token shuffle of a mixture of experts, on a mesh of two axes. Each row of the mesh is a replica with one expert
//! on each of its ranks. Tokens travel to their expert and back, and each expert's load is summed over the replicas.
//!
//! `distrun -n 6 mixture_of_experts`

use dist::{Communicator, ReduceOp};

const REPLICAS: usize = 2;
const WIDTH: usize = 4;

type Token = [f32; WIDTH];

/// Ranks have different numbers of tokens, and rank 0 has none.
fn tokens_of(rank: usize) -> Vec<Token> {
    let token = |number| std::array::from_fn(|at| ((31 * rank + number * number + 5 * at) % 13) as f32);
    (0..7 * rank).map(token).collect()
}

fn route(token: &Token, experts: usize) -> usize {
    token[0] as usize % experts
}

fn apply_expert(expert: usize, token: &Token) -> Token {
    token.map(|x| (expert + 2) as f32 * x + 1.0)
}

/// The outputs in the order of `tokens`, and how many tokens this rank's expert got in all replicas.
fn forward(comm: &Communicator, tokens: &[Token]) -> dist::Result<(Vec<Token>, u64)> {
    let mesh = comm.mesh(&[("data", REPLICAS), ("expert", comm.world_size() / REPLICAS)])?;
    let (replicas, experts) = (mesh.axis("data")?, mesh.axis("expert")?);

    let routes: Vec<usize> = tokens.iter().map(|token| route(token, experts.world_size())).collect();
    let mut order: Vec<usize> = (0..tokens.len()).collect();
    order.sort_by_key(|&at| routes[at]);
    let sorted: Vec<f32> = order.iter().flat_map(|&at| tokens[at]).collect();
    let mut counts = vec![0; experts.world_size()];
    routes.iter().for_each(|&expert| counts[expert] += WIDTH);

    let mut inbox = Vec::new();
    let arrived = experts.all_to_all_uneven(&sorted, &counts, &mut inbox)?;
    let results: Vec<Token> = inbox.as_chunks().0.iter().map(|token| apply_expert(experts.rank(), token)).collect();
    // What arrived from each rank is what goes back to it.
    experts.all_to_all_uneven(results.as_flattened(), &arrived, &mut inbox)?;

    let mut outputs = tokens.to_vec();
    order.iter().zip(inbox.as_chunks().0).for_each(|(&at, output)| outputs[at] = *output);
    Ok((outputs, replicas.allreduce_scalar(results.len() as u64, ReduceOp::Sum)?))
}

fn main() -> dist::Result<()> {
    let comm = dist::init()?;
    let (outputs, load) = forward(&comm, &tokens_of(comm.rank()))?;
    println!("{} tokens came back; this rank's expert served {load} in all replicas", outputs.len());
    Ok(())
}

#[test]
fn six_processes_agree_with_one() {
    dist::testing::Processes::new(6).check(|backend| {
        let comm = Communicator::new(backend);
        let tokens = tokens_of(comm.rank());
        let (outputs, load) = forward(&comm, &tokens).unwrap();

        let expected: Vec<_> = tokens.iter().map(|token| apply_expert(route(token, 3), token)).collect();
        assert_eq!(outputs, expected);
        let served = (0..6).flat_map(tokens_of).filter(|token| route(token, 3) == comm.rank() % 3).count();
        assert!(served > 0);
        assert_eq!(load, served as u64);
    });
}
