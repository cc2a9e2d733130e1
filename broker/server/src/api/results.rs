//! The shape that most administrative responses share: a throttle time, then a result for each thing named.

use dormouse_base::Grant;
use dormouse_node::MAX_TOPICS;

use super::Call;
use crate::codes::Denial;
use crate::fault::Fault;
use crate::wire::Output;

/// What one result costs, with a topic's settings or a reason.
const RESULT_BYTES: usize = 2048;

/// A response that is encoded as its results come, since they are several times larger as structures.
pub(super) struct Results {
    pub(super) output: Output,
    grant: Grant,
}

impl Results {
    /// Waits for room for `count` results, and for the names that they repeat from the request.
    pub(super) async fn begin(call: &mut Call<'_>, count: usize, is_flexible: bool) -> Result<Self, Fault> {
        let grant = call.reserve(results_bytes(count)? + call.grant.bytes()).await;
        let (mut output, throttle_ms) = (Output::new(call.head.correlation_id, is_flexible), 0);
        output.i32(throttle_ms).length(Some(count));
        Ok(Self { output, grant })
    }

    /// Writes an error code and its message.
    pub(super) fn outcome(&mut self, denial: Option<&Denial>) -> &mut Output {
        self.output.i16(denial.map_or(0, |denial| denial.code)).string(denial.map(|denial| &*denial.reason))
    }

    pub(super) async fn send(mut self, call: Call<'_>) -> Result<(), Fault> {
        drop(call.grant);
        self.output.no_tagged_fields().send(&call.connection.socket, &mut self.grant).await
    }
}

fn results_bytes(count: usize) -> Result<usize, Fault> {
    if count > MAX_TOPICS {
        Err(Fault::Malformed("it names more than 1,024 topics"))
    } else {
        Ok(count * RESULT_BYTES)
    }
}

/// The first item with each key, and whether another has that key too.
pub(super) fn once_each<'a, T, K: PartialEq>(
    items: &'a [T],
    key: impl Fn(&'a T) -> K,
) -> Result<Vec<(&'a T, bool)>, Fault> {
    results_bytes(items.len())?;
    let mut firsts: Vec<(&T, bool)> = Vec::new();
    for item in items {
        match firsts.iter_mut().find(|(first, _)| key(first) == key(item)) {
            Some((_, is_repeated)) => *is_repeated = true,
            None => firsts.push((item, false)),
        }
    }
    Ok(firsts)
}
