//! What a timer's name says about whether ranks wait for each other in it.
//!
//! `collector-config/rules.yaml` has the same names, as a pattern.

/// These mean a collective wherever they start a word, or follow a library's name.
const COLLECTIVES: [&str; 4] = ["allreduce", "allgather", "reducescatter", "alltoall"];
const LIBRARIES: [&str; 3] = ["nccl", "rccl", "mpi"];
/// These mean one only as the last word, or before what is sent: `broadcast_matmul` is arithmetic.
const SHORT_COLLECTIVES: [&str; 3] = ["broadcast", "barrier", "recv"];
const PAYLOADS: [&str; 7] =
    ["grad", "param", "weight", "buffer", "activation", "forward", "backward"];
/// A word that starts with one of these often means a wait, though not always for another rank.
const WAITS: [&str; 7] = ["sync", "wait", "communic", "nccl", "gather", "exchange", "recv"];
/// These mean a transfer between two ranks as the last word, or before what is sent or to whom.
const TRANSFERS: [&str; 5] = ["send", "recv", "isend", "irecv", "receive"];
const NEIGHBOURS: [&str; 6] = ["next", "prev", "tonext", "toprev", "fromnext", "fromprev"];
const INPUTS: [&str; 4] = ["data", "batch", "load", "input"];

/// How strongly a name suggests a wait for other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitHint {
    None,
    Weak,
    Collective,
}

impl WaitHint {
    pub fn of(name: &str) -> Self {
        let hint = |rest: &str| {
            let rest_of_call = LIBRARIES.iter().find_map(|l| rest.strip_prefix(l)).unwrap_or(rest);
            let sent = SHORT_COLLECTIVES.iter().find_map(|short| rest_of_call.strip_prefix(short));
            if starts_with_any(rest_of_call, &COLLECTIVES)
                || sent.is_some_and(|sent| sent.is_empty() || starts_with_any(sent, &PAYLOADS))
            {
                Self::Collective
            } else if starts_with_any(rest, &WAITS) || ["comm", "comms"].contains(&rest) {
                Self::Weak
            } else {
                Self::None
            }
        };
        let (letters, word_starts) = letters_of(name);
        word_starts.into_iter().map(|start| hint(&letters[start..])).max().unwrap_or(Self::None)
    }
}

/// Whether it is that of a transfer between the stages of a pipeline, such as `forward-send`.
pub fn is_transfer(name: &str) -> bool {
    let is_one = |rest: &str| {
        TRANSFERS.iter().filter_map(|word| rest.strip_prefix(word)).any(|sent| {
            sent.is_empty()
                || starts_with_any(sent, &PAYLOADS)
                || starts_with_any(sent, &NEIGHBOURS)
        })
    };
    let (letters, word_starts) = letters_of(name);
    name.to_ascii_lowercase().contains("p2p")
        || word_starts.into_iter().any(|start| is_one(&letters[start..]))
}

/// Whether it mentions the job's input, as `wait_for_data` does.
pub fn mentions_input(name: &str) -> bool {
    let (letters, word_starts) = letters_of(name);
    word_starts.into_iter().any(|start| starts_with_any(&letters[start..], &INPUTS))
}

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

/// The name's letters in lower case, and where each of its words starts among them.
fn letters_of(name: &str) -> (String, Vec<usize>) {
    let (mut letters, mut word_starts, mut before) = (String::new(), Vec::new(), ' ');
    for c in name.chars() {
        if c.is_ascii_alphabetic() {
            if !before.is_ascii_alphabetic()
                || c.is_ascii_uppercase() && before.is_ascii_lowercase()
            {
                word_starts.push(letters.len());
            }
            letters.push(c.to_ascii_lowercase());
        }
        before = c;
    }
    (letters, word_starts)
}

#[test]
fn a_name_that_only_resembles_a_collectives_is_none() {
    for name in [
        "gradAllReduce",
        "ncclallgather",
        "all-to-all.2",
        "mpi_barrier",
        "broadcast_weights",
        "recv_forward",
    ] {
        assert_eq!(WaitHint::of(name), WaitHint::Collective, "{name}");
    }
    for name in ["optimizer_sync", "wait_for_data", "recv_batch"] {
        assert_eq!(WaitHint::of(name), WaitHint::Weak, "{name}");
    }
    for name in [
        "broadcast_matmul",
        "barrier_option_price",
        "async_load",
        "small_reduce",
        "broadcast_add_backward",
        "commit",
        "forward",
    ] {
        assert_eq!(WaitHint::of(name), WaitHint::None, "{name}");
    }
}

#[test]
fn only_a_send_of_tensors_or_to_a_neighbour_is_a_transfer() {
    for name in ["forward-send", "send_forward_recv_backward", "recvPrev", "pp_isend", "P2P_comm"] {
        assert!(is_transfer(name), "{name}");
    }
    for name in ["send_metrics", "recv_batch", "resend", "all_reduce"] {
        assert!(!is_transfer(name), "{name}");
    }
}
