//! Words for errors, and warnings that a user must see even if the program never set up `tracing`.

/// Sends a warning to the `tracing` subscriber, or to standard error if there is none.
pub fn warn(text: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!(target: "dist", "{text}");
    } else {
        // One write, so that the lines of ranks that share a terminal do not mix. The macro lets a test capture it, but
        // panics if standard error has closed.
        let line = format!("dist: {text}\n");
        let _ = std::panic::catch_unwind(|| eprint!("{line}"));
    }
}

/// Writes sorted ranks as `rank 3`, or `rank 1, rank 4 and rank 5`; a long list ends with a count.
pub fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let mut names: Vec<String> = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
    if ranks.len() > SHOWN {
        names.push(format!("{} more", ranks.len() - SHOWN));
    }
    match names.split_last() {
        None => "no rank".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
    }
}

/// The text of a panic.
pub fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic without a message")
}
