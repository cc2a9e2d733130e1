//! What `dormouse users` asks a running gateway. Requests and answers are postcard.

use serde::{Deserialize, Serialize};

use super::{AccessError, Credential, Rule, encode};
use crate::{Answer, Answering, Node, Question};

/// A question about users.
#[derive(Serialize, Deserialize)]
pub enum UsersRequest<'a> {
    /// Answered with a `Vec<ListedUser>`.
    List,
    /// Adds a user with these rules. The asker hashes any password, so that never crosses the network.
    Add(&'a str, Credential, Vec<Rule<'a>>),
    /// Removes a user and its rules.
    Remove(&'a str),
}

/// A user, without its credential.
#[derive(Serialize, Deserialize)]
pub struct ListedUser {
    /// Its name. [`Rule::ANY`] stands for the rules that hold for everyone.
    pub name: String,
    /// How it logs in.
    pub login: String,
    /// Each of its rules, in words.
    pub rights: Vec<String>,
}

impl UsersRequest<'_> {
    /// The subject of these questions.
    pub const SUBJECT: &'static str = "users";

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }
}

impl ListedUser {
    /// The answer to [`UsersRequest::List`].
    pub fn decode_all(answer: &[u8]) -> Option<Vec<Self>> {
        postcard::from_bytes(answer).ok()
    }
}

impl Node {
    /// Answers `dormouse users`.
    pub fn answer_for_users(&self) -> Answering {
        let node = self.clone();
        self.answer(UsersRequest::SUBJECT, async move |question: Question| -> Answer {
            if !question.may_change {
                return Err(Question::NOT_AN_ADMINISTRATOR.into());
            }
            let request = postcard::from_bytes(&question.body);
            let request = request.map_err(|_| "the command and the gateway are of different releases")?;
            node.act_on(request).await.map_err(|error| error.to_string())
        })
    }

    async fn act_on(&self, request: UsersRequest<'_>) -> Result<Vec<u8>, AccessError> {
        match request {
            UsersRequest::List => return Ok(encode(&self.list_users().await?)),
            UsersRequest::Add(name, credential, rules) => {
                self.add_user(name, credential, &rules).await?;
                log::info!("added user {name:?}");
            }
            UsersRequest::Remove(name) => {
                self.remove_user(name).await?;
                log::info!("removed user {name:?}");
            }
        }
        Ok(Vec::new())
    }

    async fn list_users(&self) -> Result<Vec<ListedUser>, AccessError> {
        let listed = |name: &str, login: &str| ListedUser {
            name: name.into(),
            login: login.into(),
            rights: Vec::new(),
        };
        let mut users = Vec::new();
        self.visit_accounts(&mut |account| {
            let login = match account.credential {
                Credential::Password(_) => "password",
                Credential::PlainMqtt(_) => "plain-mqtt",
                Credential::Certificate => "certificate",
            };
            users.push(listed(&account.name, login));
        })
        .await?;
        self.visit_rules(&mut |rule| {
            let at = users.iter().position(|user| user.name == rule.user).unwrap_or_else(|| {
                users.push(listed(rule.user, "none"));
                users.len() - 1
            });
            users[at].rights.push(rule.to_string());
        })
        .await?;
        Ok(users)
    }
}
