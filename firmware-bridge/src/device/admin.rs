//! What `dormouse devices` asks a running gateway. Requests and answers are postcard.

use std::collections::BTreeMap;
use std::rc::Rc;

use dormouse_client::Refusal;
use dormouse_node::{Answer, Answering, Error, Question};
use serde::{Deserialize, Serialize};

use super::Bridge;
pub use super::keys::KeyBytes;
use super::keys::{Entry, random};
use super::link::is_device_name;

/// The subject of these questions.
pub const SUBJECT: &str = "devices";

const MAX_TOPICS: usize = 16;
const MAX_TOPIC_BYTES: usize = 249;

/// A question. It has no `Debug`, since it may hold a key.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a `Vec<Listed>`, in the order of the names.
    List,
    /// Gives a device a key, or a random one, for these topics. A final `*` stands for any ending. Answered with the key.
    Add(String, Option<KeyBytes>, Vec<String>),
    /// Takes a device's key away. Answered with `()`.
    Remove(String),
}

/// A device that has a key, or has been heard.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    /// Its name.
    pub name: String,
    /// The topics that its key is for, if it has a key.
    pub topics: Option<Vec<String>>,
    /// How long ago a new reading last came from it, if one has since the gateway started.
    pub silent_ms: Option<u64>,
}

/// The bytes of a request or an answer.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).expect("plain data can be written to memory")
}

/// The reverse of [`encode`].
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, &'static str> {
    postcard::from_bytes(bytes).map_err(|_| "the command and the gateway are of different releases")
}

pub(super) fn answer(bridge: &Rc<Bridge>) -> Answering {
    let shared = bridge.clone();
    // Two requests to add one name must not both be told that their key is the one.
    let turn = smol::lock::Mutex::new(());
    bridge.node.answer(SUBJECT, async move |question| {
        let _turn = turn.lock().await;
        act(&shared, question).await
    })
}

async fn act(bridge: &Bridge, question: Question) -> Answer {
    let text = |error: Error| error.to_string();
    match decode(&question.body)? {
        Request::List => Ok(encode(&list(bridge).await.map_err(text)?)),
        _ if !question.may_change => Err(Question::NOT_AN_ADMINISTRATOR.into()),
        Request::Add(_, _, topics)
            if topics.len() > MAX_TOPICS || !topics.iter().all(|it| is_pattern(it)) =>
        {
            Err(format!(
                "a key is for up to {MAX_TOPICS} topics, each a legal name or the start of one followed by *"
            ))
        }
        Request::Add(device, ..) if !is_device_name(&device) => Err(Refusal::DeviceName.to_string()),
        Request::Add(device, key, topics) => {
            if bridge.keys.get(&device).await.map_err(text)?.is_some() {
                return Err(format!("device {device:?} has a key already; remove it first to replace it"));
            }
            let key = key.map_or_else(random, Ok).map_err(|error| format!("cannot make a key: {error}"))?;
            bridge.keys.set(&device, Some(Entry { key, topics })).await.map_err(text)?;
            log::info!("device {device:?} now has a key");
            Ok(encode(&key))
        }
        Request::Remove(device) => {
            if bridge.keys.get(&device).await.map_err(text)?.is_none() {
                return Err(format!("device {device:?} has no key"));
            }
            bridge.keys.set(&device, None).await.map_err(text)?;
            bridge.roster.borrow_mut().forget(&device);
            log::info!("device {device:?} no longer has a key");
            Ok(encode(&()))
        }
    }
}

fn is_pattern(text: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=MAX_TOPIC_BYTES).contains(&text.len())
        && text.strip_suffix('*').unwrap_or(text).bytes().all(is_legal)
}

async fn list(bridge: &Bridge) -> Result<Vec<Listed>, Error> {
    let mut devices = BTreeMap::new();
    for name in bridge.keys.devices().await? {
        let topics = bridge.keys.get(&name).await?.map(|entry| entry.topics);
        devices.insert(name, (topics, None));
    }
    let now_ms = bridge.node.clock().uptime_ms();
    for (name, heard_ms) in bridge.roster.borrow().iter() {
        devices.entry(name.to_owned()).or_default().1 = Some(now_ms.abs_diff(heard_ms));
    }
    Ok(devices.into_iter().map(|(name, (topics, silent_ms))| Listed { name, topics, silent_ms }).collect())
}
