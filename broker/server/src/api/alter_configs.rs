//! IncrementalAlterConfigs, and the older AlterConfigs, which also resets whatever it does not name.

use dormouse_node::{Operation, Setting, SettingChanges, TopicSettings, Values};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{AlterConfigsRequest, IncrementalAlterConfigsRequest};

use super::Call;
use super::configs::Owner;
use super::results::Results;
use crate::codes::Denial;
use crate::fault::Fault;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;
/// More than Kafka has for a topic.
const MAX_CHANGES: usize = 128;

pub(super) async fn change(mut call: Call<'_>) -> Result<(), Fault> {
    let (request, is_flexible) = (call.decode()?, call.head.version >= 1);
    answer(call, request, false, is_flexible).await
}

pub(super) async fn replace(mut call: Call<'_>) -> Result<(), Fault> {
    let (old, is_flexible) = (call.decode::<AlterConfigsRequest>()?, call.head.version >= 2);
    let resources = old.resources.into_iter().map(|resource| {
        let configs = resource.configs.into_iter();
        AlterConfigsResource::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_configs(
                configs
                    .map(|it| AlterableConfig::default().with_name(it.name).with_value(it.value))
                    .collect(),
            )
    });
    let request = IncrementalAlterConfigsRequest::default().with_validate_only(old.validate_only);
    answer(call, request.with_resources(resources.collect()), true, is_flexible).await
}

async fn answer(
    mut call: Call<'_>,
    request: IncrementalAlterConfigsRequest,
    resets_others: bool,
    is_flexible: bool,
) -> Result<(), Fault> {
    let mut results = Results::begin(&mut call, request.resources.len(), is_flexible).await?;
    for wanted in &request.resources {
        let is_same = |other: &&AlterConfigsResource| {
            (other.resource_type, &other.resource_name) == (wanted.resource_type, &wanted.resource_name)
        };
        let altered = match request.resources.iter().filter(is_same).count() {
            1 => alter(&call, wanted, resets_others, request.validate_only).await,
            _ => Err(Denial::invalid("the request names the resource twice")),
        };
        let output = results.outcome(altered.as_ref().err());
        output.i8(wanted.resource_type).string(Some(&wanted.resource_name)).end_item();
    }
    results.send(call).await
}

async fn alter(
    call: &Call<'_>,
    wanted: &AlterConfigsResource,
    resets_others: bool,
    validate_only: bool,
) -> Result<(), Denial> {
    check_form(&wanted.configs)?;
    let Owner::Topic(topic) =
        Owner::find(call, Operation::AlterConfigs, wanted.resource_type, &wanted.resource_name)?
    else {
        // Kafka's reassignment tool deletes throttles that it may never have set.
        return wanted.configs.iter().find(|config| config.config_operation != DELETE).map_or(
            Ok(()),
            |config| {
                let name: String = config.name.chars().take(64).collect();
                let reason =
                    format!("{name:?} cannot be set on a running gateway; see `dormouse serve --help`");
                Err(Denial::new(Code::InvalidRequest, reason))
            },
        );
    };
    let resets = topic.settings().all().filter(|_| resets_others);
    let mut changes: SettingChanges = resets.map(|(setting, _)| (setting.name.to_owned(), None)).collect();
    // A setting that topics do not have is as good as deleted.
    for config in
        wanted.configs.iter().filter(|it| it.config_operation != DELETE || Setting::named(&it.name).is_ok())
    {
        changes.push((config.name.to_string(), new_value(topic.settings(), config)?));
    }
    // Tools that reconcile send the same settings over and over, which must not wear the card.
    call.connection.node.check_changes(&topic, &changes)?;
    if topic.settings().with(&changes)? != *topic.settings() && !validate_only {
        call.connection.node.alter_topic(&topic, changes).await.map_err(Denial::of_change)?;
    }
    Ok(())
}

fn check_form(configs: &[AlterableConfig]) -> Result<(), Denial> {
    for (at, config) in configs.iter().enumerate() {
        if at >= MAX_CHANGES || configs[..at].iter().any(|earlier| earlier.name == config.name) {
            return Err(Denial::invalid("the request names a setting twice, or more than 128"));
        }
        if config.value.is_none() && config.config_operation != DELETE {
            return Err(Denial::invalid("each setting needs a value"));
        }
    }
    Ok(())
}

/// What a setting becomes, or `None` for its default.
fn new_value(settings: &TopicSettings, config: &AlterableConfig) -> Result<Option<String>, Denial> {
    let (setting, given) = (Setting::named(&config.name)?, config.value.as_deref().unwrap_or_default());
    let present = settings.get(setting.name).split_terminator(',');
    let items: Vec<_> = match (config.config_operation, setting.values) {
        (DELETE, _) => return Ok(None),
        (SET, _) => vec![given],
        (APPEND, Values::SomeOf(_)) => present.chain([given]).collect(),
        (SUBTRACT, Values::SomeOf(_)) => {
            present.filter(|item| !given.split(',').any(|it| it.trim() == *item)).collect()
        }
        (APPEND | SUBTRACT, _) => {
            return Err(Denial::new(Code::InvalidConfig, format!("{:?} is not a list", setting.name)));
        }
        _ => return Err(Denial::invalid("there is no such operation on a setting")),
    };
    // In its plain form, since a number can be padded to any length and the change is stored.
    let mut checked = TopicSettings::default();
    checked.set(setting.name, &items.join(","))?;
    Ok(Some(checked.get(setting.name).to_owned()))
}
