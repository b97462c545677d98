//! What a timer's name says about whether ranks wait for each other in it.
//!
//! `collector-config/rules.yaml` has the same names, as a pattern.

/// These mean a collective wherever they stand in a name.
const COLLECTIVES: [&str; 4] = ["allreduce", "allgather", "reducescatter", "alltoall"];
/// These mean one only as the last word, or with what is sent: `broadcast_matmul` is arithmetic.
const SHORT_COLLECTIVES: [&str; 3] = ["broadcast", "barrier", "recv"];
const PAYLOADS: [&str; 7] =
    ["grad", "param", "weight", "buffer", "activation", "forward", "backward"];
/// A word that starts with one of these often means a wait, though not always for another rank.
const WAITS: [&str; 6] = ["sync", "wait", "comm", "nccl", "gather", "exchange"];

/// How strongly a name suggests a wait for other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitHint {
    None,
    Weak,
    Collective,
}

impl WaitHint {
    pub fn of(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
        let has_any = |parts: &[&str]| parts.iter().any(|part| letters.contains(part));
        let mut words = name.split(|c: char| !c.is_ascii_alphabetic());
        if has_any(&COLLECTIVES)
            || SHORT_COLLECTIVES.iter().any(|last| letters.ends_with(last))
            || has_any(&SHORT_COLLECTIVES) && has_any(&PAYLOADS)
        {
            Self::Collective
        } else if words
            .any(|word| WAITS.iter().any(|wait| word.starts_with(wait)) || word == "recv")
        {
            Self::Weak
        } else {
            Self::None
        }
    }
}

#[test]
fn a_name_that_only_resembles_a_collectives_is_none() {
    for name in
        ["grad AllReduce", "all-to-all.2", "mpi_barrier", "broadcast_weights", "recv_forward"]
    {
        assert_eq!(WaitHint::of(name), WaitHint::Collective, "{name}");
    }
    for name in ["optimizer_sync", "wait_for_data", "recv_batch"] {
        assert_eq!(WaitHint::of(name), WaitHint::Weak, "{name}");
    }
    for name in ["broadcast_matmul", "barrier_option_price", "async_load", "forward"] {
        assert_eq!(WaitHint::of(name), WaitHint::None, "{name}");
    }
}
