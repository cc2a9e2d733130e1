//! Access rules: DescribeAcls, CreateAcls and DeleteAcls.

use dormouse_node::{AccessError, Operation, Principal, Resource, ResourceKind, Rule};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter as Filter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use kafka_protocol::protocol::StrBytes;

use super::Call;
use super::results::Results;
use crate::codes::Denial;
use crate::fault::Fault;
use crate::wire::Output;

/// Kafka's numbers: for any value in a filter, for kinds of pattern, and for permissions.
const ANY: i8 = 1;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const DENY: i8 = 2;
const ALLOW: i8 = 3;
/// What a rule costs in a response, beside its names.
const RULE_BYTES: usize = 64;
const FIRST_FLEXIBLE_VERSION: i16 = 2;

pub(super) async fn describe(mut call: Call<'_>) -> Result<(), Fault> {
    let asked: DescribeAclsRequest = call.decode()?;
    let filter = Filter::default()
        .with_resource_type_filter(asked.resource_type_filter)
        .with_resource_name_filter(asked.resource_name_filter)
        .with_pattern_type_filter(asked.pattern_type_filter)
        .with_principal_filter(asked.principal_filter)
        .with_host_filter(asked.host_filter)
        .with_operation(asked.operation)
        .with_permission_type(asked.permission_type);
    let allowed = require(&call, Operation::Describe);
    let mut grant = call.reserve(if allowed.is_ok() { rules_bytes(&call).await } else { 0 } + 256).await;
    let (mut output, throttle_ms) = (begin(&call), 0);
    let found = allowed.and(count(&call, &filter).await);
    let denial = found.as_ref().err();
    output.i32(throttle_ms).i16(denial.map_or(0, |it| it.code)).string(denial.map(|it| &*it.reason));
    output.length(Some(*found.as_ref().unwrap_or(&0)));
    if found.is_ok() {
        // Nothing waits between the count and this, so the rules are the same. Each is given as a resource of its own.
        let mut write = |rule: Rule<'_>| {
            if matches(&filter, &rule) {
                write_access(write_resource(&mut output, &rule).length(Some(1)), &rule).no_tagged_fields();
            }
        };
        call.connection
            .node
            .visit_rules(&mut write)
            .await
            .map_err(|error| Fault::Unencodable(error.to_string()))?;
    }
    output.no_tagged_fields().send(&call.connection.socket, &mut grant).await
}

pub(super) async fn create(mut call: Call<'_>) -> Result<(), Fault> {
    let request: CreateAclsRequest = call.decode()?;
    let is_flexible = call.head.version >= FIRST_FLEXIBLE_VERSION;
    let mut results = Results::begin(&mut call, request.creations.len(), is_flexible).await?;
    let allowed = require(&call, Operation::Alter);
    let rules: Vec<_> =
        request.creations.iter().map(|creation| allowed.clone().and_then(|()| read(creation))).collect();
    let valid: Vec<_> = rules.iter().flatten().copied().collect();
    let failure =
        if valid.is_empty() { None } else { call.connection.node.add_rules(&valid).await.err().map(refusal) };
    for rule in &rules {
        results.outcome(rule.as_ref().err().or(failure.as_ref())).no_tagged_fields();
    }
    results.send(call).await
}

pub(super) async fn delete(mut call: Call<'_>) -> Result<(), Fault> {
    let request: DeleteAclsRequest = call.decode()?;
    let allowed = require(&call, Operation::Alter);
    let rules_bytes = if allowed.is_ok() { rules_bytes(&call).await } else { 0 };
    let mut grant = call.reserve(2 * rules_bytes + 256 * (request.filters.len() + 1)).await;
    let (mut output, throttle_ms) = (begin(&call), 0);
    output.i32(throttle_ms).length(Some(request.filters.len()));
    for filter in &request.filters {
        let mut removed = Vec::new();
        let mut unwanted =
            |rule: Rule<'_>| {
                let is_unwanted = matches(filter, &rule);
                removed.extend(is_unwanted.then(|| {
                    (rule.user.to_owned(), rule.name.to_owned(), Rule { user: "", name: "", ..rule })
                }));
                is_unwanted
            };
        let denial = match &allowed {
            Ok(()) => call.connection.node.remove_rules(&mut unwanted).await.err().map(Denial::from),
            Err(denial) => Some(denial.clone()),
        };
        removed.retain(|_| denial.is_none());
        output.i16(denial.as_ref().map_or(0, |it| it.code)).string(denial.as_ref().map(|it| &*it.reason));
        output.length(Some(removed.len()));
        for (user, name, rest) in &removed {
            let rule = Rule { user, name, ..*rest };
            write_access(write_resource(output.i16(0).string(None), &rule), &rule);
        }
        output.no_tagged_fields();
    }
    output.no_tagged_fields().send(&call.connection.socket, &mut grant).await
}

/// An open listener on the network does not make its clients administrators.
fn require(call: &Call<'_>, operation: Operation) -> Result<(), Denial> {
    if matches!(*call.connection.principal.borrow(), Principal::Anonymous) {
        return Err(Denial::new(Code::ClusterAuthorizationFailed, "rules are not for anonymous clients"));
    }
    call.require(operation, Resource::Cluster)
}

fn begin(call: &Call<'_>) -> Output {
    Output::new(call.head.correlation_id, call.head.version >= FIRST_FLEXIBLE_VERSION)
}

async fn rules_bytes(call: &Call<'_>) -> usize {
    let mut bytes = 0;
    // A failure shows again when the rules are used.
    _ = call
        .connection
        .node
        .visit_rules(&mut |rule| bytes += RULE_BYTES + rule.user.len() + rule.name.len())
        .await;
    bytes
}

async fn count(call: &Call<'_>, filter: &Filter) -> Result<usize, Denial> {
    let mut count = 0;
    call.connection.node.visit_rules(&mut |rule| count += usize::from(matches(filter, &rule))).await?;
    Ok(count)
}

fn read(creation: &AclCreation) -> Result<Rule<'_>, Denial> {
    let invalid = |reason| Denial::new(Code::InvalidRequest, reason);
    if !matches!(
        (creation.resource_pattern_type, creation.permission_type),
        (LITERAL | PREFIXED, ALLOW | DENY)
    ) {
        return Err(invalid("a rule is literal or prefixed, and allows or denies"));
    }
    let host = (&*creation.host != Rule::ANY).then(|| creation.host.parse()).transpose();
    let rule = Rule {
        user: creation.principal.strip_prefix("User:").ok_or(invalid("a principal is User:NAME"))?,
        kind: ResourceKind::from_code(creation.resource_type)
            .ok_or(invalid("rules are for topics, groups, transactional ids and the cluster"))?,
        name: &creation.resource_name,
        is_prefix: creation.resource_pattern_type == PREFIXED,
        host: host.map_err(|_| invalid("a host is one IP address, or *"))?,
        operation: Operation::from_code(creation.operation)
            .ok_or(invalid("that operation is not supported"))?,
        allows: creation.permission_type == ALLOW,
    };
    rule.check().map(|()| rule).map_err(refusal)
}

fn refusal(error: AccessError) -> Denial {
    match error {
        AccessError::Invalid(reason) => Denial::new(Code::InvalidRequest, reason),
        AccessError::Node(error) => error.into(),
    }
}

fn matches(filter: &Filter, rule: &Rule<'_>) -> bool {
    let is = |wanted: i8, actual: i8| wanted == ANY || wanted == actual;
    let passes = |wanted: &Option<StrBytes>, test: &dyn Fn(&str) -> bool| wanted.as_deref().is_none_or(test);
    let has_resource = match filter.pattern_type_filter {
        MATCH => passes(&filter.resource_name_filter, &|name| rule.covers_name(name)),
        wanted => {
            is(wanted, pattern(rule)) && passes(&filter.resource_name_filter, &|name| name == rule.name)
        }
    };
    has_resource
        && is(filter.resource_type_filter, rule.kind as i8)
        && is(filter.operation, rule.operation as i8)
        && is(filter.permission_type, permission(rule))
        && passes(&filter.principal_filter, &|principal| principal.strip_prefix("User:") == Some(rule.user))
        && passes(&filter.host_filter, &|host| {
            rule.host.map_or(host == Rule::ANY, |own| host.parse() == Ok(own))
        })
}

fn pattern(rule: &Rule<'_>) -> i8 {
    if rule.is_prefix { PREFIXED } else { LITERAL }
}

fn permission(rule: &Rule<'_>) -> i8 {
    if rule.allows { ALLOW } else { DENY }
}

fn write_resource<'a>(output: &'a mut Output, rule: &Rule<'_>) -> &'a mut Output {
    output.i8(rule.kind as i8).string(Some(rule.name)).i8(pattern(rule))
}

fn write_access<'a>(output: &'a mut Output, rule: &Rule<'_>) -> &'a mut Output {
    let host = rule.host.map_or(Rule::ANY.into(), |host| host.to_string());
    output.string(Some(&format!("User:{}", rule.user))).string(Some(&host));
    output.i8(rule.operation as i8).i8(permission(rule)).no_tagged_fields()
}
