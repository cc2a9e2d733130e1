//! Keeps the rules, and applies them.

use dormouse_base::throttled;

use super::users::check_user_name;
use super::{AccessError, Operation, Principal, RULE_V1, Resource, ResourceKind, Rule, User, encode, ensure};
use crate::{Error, Node, StateTable};

/// The most rules that a cluster keeps.
pub const MAX_RULES: usize = 4096;
const MAX_NAME_BYTES: usize = 255;
/// What the keys of the rules for [`Rule::ANY`] user begin with.
const EVERYONE: [u8; 3] = [RULE_V1, 1, b'*'];

impl Node {
    /// Whether `principal` may do `operation` to `resource`, by the rules as they are now.
    #[inline]
    pub fn allows(&self, principal: &Principal, operation: Operation, resource: Resource<'_>) -> bool {
        match principal {
            Principal::Stranger => false,
            Principal::User(user) => self.rules_allow(user, operation, resource),
            Principal::Anonymous | Principal::Operator | Principal::Peer => true,
        }
    }

    /// Like [`allows`](Self::allows), for what was asked for by name: a refusal is logged.
    #[inline]
    pub fn permits(&self, principal: &Principal, operation: Operation, resource: Resource<'_>) -> bool {
        let is_allowed = self.allows(principal, operation, resource);
        if !is_allowed {
            throttled!(Warn, "refused {principal}, who lacks the right {operation:?} on {resource}");
        }
        is_allowed
    }

    /// Whether it may change users, rules and keys, and give the gateway orders.
    pub fn may_administer(&self, principal: &Principal) -> bool {
        !matches!(principal, Principal::Anonymous)
            && self.allows(principal, Operation::Alter, Resource::Cluster)
    }

    /// Whether it may do `operation` to at least one topic.
    pub fn allows_on_some_topic(&self, principal: &Principal, operation: Operation) -> bool {
        let Principal::User(user) = principal else { return !matches!(principal, Principal::Stranger) };
        let mut is_allowed = false;
        self.visit_rules_of(user, operation, &mut |rule| {
            is_allowed = is_allowed
                || rule.allows
                    && rule.kind == ResourceKind::Topic
                    && self.rules_allow(user, operation, Resource::Topic(rule.name));
        });
        is_allowed
    }

    /// Rises when a user's rights may have changed, so that what was worked out from them can be kept until then.
    pub fn rights_edition(&self) -> u64 {
        self.0.access.opened().map_or(0, |table| table.edition())
    }

    /// Shows `visit` every rule.
    pub async fn visit_rules(&self, visit: &mut dyn FnMut(Rule<'_>)) -> Result<(), Error> {
        self.access_if_any().await?.inspect(|table| visit_from(table, &[RULE_V1], visit));
        Ok(())
    }

    /// Adds rules, all or none.
    pub async fn add_rules(&self, rules: &[Rule<'_>]) -> Result<(), AccessError> {
        let _turn = self.0.access.turn.lock().await;
        let entries = self.new_rule_entries(rules).await?;
        if !entries.is_empty() {
            self.access().await?.write(entries).await?;
        }
        Ok(())
    }

    /// Removes the rules that are `unwanted`.
    pub async fn remove_rules(&self, unwanted: &mut dyn FnMut(Rule<'_>) -> bool) -> Result<(), Error> {
        let Some(table) = self.access_if_any().await? else { return Ok(()) };
        let mut removals = Vec::new();
        visit_from(&table, &[RULE_V1], &mut |rule| {
            removals.extend(unwanted(rule).then(|| (key(&rule), None)))
        });
        table.write(removals).await
    }

    pub(super) async fn new_rule_entries(
        &self,
        rules: &[Rule<'_>],
    ) -> Result<Vec<(Vec<u8>, Option<Vec<u8>>)>, AccessError> {
        rules.iter().try_for_each(Rule::check)?;
        let mut count = rules.len();
        self.visit_rules(&mut |rule| count += usize::from(!rules.contains(&rule))).await?;
        ensure(count <= MAX_RULES, || format!("there can be at most {MAX_RULES} rules"))?;
        Ok(rules.iter().map(|rule| (key(rule), Some(vec![0]))).collect())
    }

    fn rules_allow(&self, user: &User, operation: Operation, resource: Resource<'_>) -> bool {
        let (mut is_allowed, mut is_denied) = (false, false);
        self.visit_rules_of(user, operation, &mut |rule| {
            if rule.covers(resource) {
                *(if rule.allows { &mut is_allowed } else { &mut is_denied }) = true;
            }
        });
        is_allowed && !is_denied
    }

    /// A user who has been removed has no rules, not even those for everyone.
    fn visit_rules_of(&self, user: &User, operation: Operation, visit: &mut dyn FnMut(Rule<'_>)) {
        let Some(table) = self.0.access.opened().filter(|table| user.is_in(table)) else { return };
        for prefix in [&user.rules_prefix[..], &EVERYONE] {
            visit_from(&table, prefix, &mut |rule| {
                if rule.concerns(operation, user.address) {
                    visit(rule);
                }
            });
        }
    }
}

impl Rule<'_> {
    /// Checks that it could be stored.
    pub fn check(&self) -> Result<(), AccessError> {
        if self.user != Self::ANY {
            check_user_name(self.user)?;
        }
        ensure((1..=MAX_NAME_BYTES).contains(&self.name.len()), || {
            format!("a resource's name is 1 to {MAX_NAME_BYTES} bytes")
        })?;
        ensure(self.kind != ResourceKind::Cluster || self.name == Resource::CLUSTER_NAME, || {
            format!("the cluster's name is {}", Resource::CLUSTER_NAME)
        })
    }
}

pub(super) fn prefix_of(user: &str) -> Vec<u8> {
    encode(&(RULE_V1, user))
}

/// Whether `key` is that of a rule that denies.
pub(super) fn is_denial(key: &[u8]) -> bool {
    matches!(postcard::from_bytes(key), Ok((RULE_V1, Rule { allows: false, .. })))
}

fn key(rule: &Rule<'_>) -> Vec<u8> {
    encode(&(RULE_V1, rule))
}

fn visit_from(table: &StateTable, prefix: &[u8], visit: &mut dyn FnMut(Rule<'_>)) {
    table.visit(prefix, &mut |key, _| postcard::from_bytes(&key[1..]).map_or((), &mut *visit));
}
